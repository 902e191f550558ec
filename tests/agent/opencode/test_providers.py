"""A started server uses the Anthropic Messages and OpenAI Responses APIs through the proxy."""

import json
from dataclasses import replace

import pytest
from starlette.responses import Response
from starlette.routing import Route

from patchloop import Agent, OpenCode
from patchloop.agent.proxy.endpoint import CallbackEndpoint
from patchloop.models import names
from tests.support.opencode import find_opencode_executable

pytestmark = pytest.mark.slow

USAGE = {"input_tokens": 1000, "output_tokens": 100}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "content": []}
RESPONSE = {"id": "r", "created_at": 1, "model": "gpt-4o"}
STREAMS = {
    "messages": [
        {"type": "message_start", "message": MESSAGE | {"usage": USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.created", "response": RESPONSE},
        {"type": "response.output_item.added", "output_index": 0, "item": MESSAGE},
        {"type": "response.output_text.delta", "item_id": "m", "output_index": 0, "delta": "Hi"},
        {"type": "response.output_item.done", "output_index": 0, "item": MESSAGE},
        {"type": "response.completed", "response": RESPONSE | {"usage": USAGE}},
    ],
}


@pytest.mark.parametrize("major_version", [1, 2])
async def test_each_provider_receives_its_own_protocol(settings, repo, monkeypatch, major_version):
    request_bodies = {}

    async def send_stream(request):
        api = request.path_params["api"]
        request_bodies[api] = await request.json()
        events = (
            f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in STREAMS[api]
        )
        return Response("".join(events), media_type="text/event-stream")

    # The fake provider accepts only its token as the API key.
    provider = CallbackEndpoint([Route("/v1/{api}", send_stream, methods=["POST"])])
    provider.start_listening()
    url = f"{provider.loopback_url}/v1"
    monkeypatch.setattr(names, "OPENAI_URL", url)
    api_keys = {"anthropic_api_key": provider.token, "openai_api_key": provider.token}
    settings = replace(settings, anthropic_base_url=url, **api_keys)
    models = {"model": "anthropic/claude-sonnet-4-5", "fast_model": "openai/gpt-4o"}
    backend = OpenCode(command=find_opencode_executable(major_version))
    try:
        async with Agent(**models, backend=backend, settings=settings) as agent:
            agent.validate_models()
            replies = [
                await agent.ask("Hi", repo, model=model, max_tokens=77) for model in models.values()
            ]
    finally:
        await provider.aclose()

    assert [(reply.text, reply.cost_usd) for reply in replies] == [("Hi", 0.0045), ("Hi", 0.0035)]
    assert request_bodies["messages"]["max_tokens"] == 77
    assert "cache_control" in json.dumps(request_bodies["messages"])
    assert request_bodies["responses"]["max_output_tokens"] == 77
    assert request_bodies["responses"]["store"] is False
