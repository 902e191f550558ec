"""Each provider's protocol, against a fake server that sends the documented events."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import BaseModel

from patchloop import Agent, ModelError
from patchloop.models import names

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture
def server(settings, monkeypatch):
    """Serves JSON from `routes`, or else the next of `streams`, whose last item repeats."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            if self.path in server.routes:
                self.end_headers()
                self.wfile.write(json.dumps(server.routes[self.path]).encode())
                return
            server.requests.append((self.path.partition("?")[0], self.headers, json.loads(body)))
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in server.streams.pop(0) if server.streams[1:] else server.streams[0]:
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

        do_GET = do_POST

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.routes = [], {}
        url = f"http://127.0.0.1:{server.server_port}/v1"
        monkeypatch.setattr(names, "OPENAI_URL", url)
        server.settings = replace(settings, anthropic_base_url=url, ollama_base_url=url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Count(BaseModel):
    count: int


def make_anthropic_stream(*blocks, stop="end_turn"):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 900, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": message | {"model": "claude-sonnet-5-5"}}]
    for index, (block, delta) in enumerate(blocks):
        events += [
            {"type": "content_block_start", "index": index, "content_block": block},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    end = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
    return [*events, end, {"type": "message_stop"}]


def make_text_block(text):
    return {"type": "text", "text": ""}, {"type": "text_delta", "text": text}


def make_tool_use_block(name, **arguments):
    block = {"type": "tool_use", "id": f"toolu_{name}", "name": name, "input": {}}
    return block, {"type": "input_json_delta", "partial_json": json.dumps(arguments)}


THINKING_BLOCK = (
    {"type": "thinking", "thinking": "", "signature": ""},
    {"type": "signature_delta", "signature": "signed"},
)


async def test_anthropic_request_has_cache_control_and_returns_thinking_blocks(server):
    server.streams = [
        make_anthropic_stream(
            THINKING_BLOCK,
            make_text_block("\n\n"),
            make_tool_use_block("read", path="."),
            stop="tool_use",
        ),
        make_anthropic_stream(make_tool_use_block("answer", count=3), stop="tool_use"),
    ]
    async with Agent(settings=replace(server.settings, anthropic_api_key="key")) as agent:
        reply = await agent.ask("Count", output=Count, temperature=0.5)

    assert (reply.output.count, reply.tokens) == (3, 2 * 915)
    assert reply.cost_usd == pytest.approx(2 * (10 * 2 + 900 * 0.1 + 5 * 10) / 1e6)
    path, headers, body = server.requests[1]
    assert (path, headers["Authorization"]) == ("/v1/messages", "Bearer key")
    assert "cache_control" in json.dumps(body["system"]) and "temperature" not in body
    assert body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    assert "thinking-binding" in headers["anthropic-beta"]
    thinking, tool_call = body["messages"][1]["content"]
    assert (thinking["signature"], tool_call["input"]) == ("signed", {"path": "."})
    assert body["messages"][2]["content"][0]["tool_use_id"] == tool_call["id"]


def make_responses_stream(*items, status="completed", **extra_fields):
    response = {"id": "r", "created_at": 1, "model": "gpt-5.4", "output": []}
    events = [{"type": "response.created", "response": response}]
    for index, item in enumerate(items):
        for phase in "added", "done":
            kind = f"response.output_item.{phase}"
            events.append({"type": kind, "output_index": index, "item": item})
    details = {"input_tokens_details": {}, "output_tokens_details": {}}
    usage = {"input_tokens": 1000, "output_tokens": 100, **details}
    final_response = response | {"status": status, "usage": usage, **extra_fields}
    return [*events, {"type": f"response.{status}", "response": final_response}]


def make_function_call_item(name, **arguments):
    ids = {"id": f"fc_{name}", "call_id": f"call_{name}"}
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), **ids}


REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}


async def test_openai_request_returns_reasoning_unless_it_had_no_output(server):
    truncated_status = {
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
    }
    server.streams = [
        make_responses_stream(REASONING_ITEM | {"id": "rs_0"}, **truncated_status),
        make_responses_stream(REASONING_ITEM, make_function_call_item("read", path=".")),
        make_responses_stream(make_function_call_item("answer", count=3)),
    ]
    settings = replace(server.settings, openai_api_key="key", openai_base_url=names.OPENAI_URL)
    async with Agent(settings=settings) as agent:
        reply = await agent.ask("Count", output=Count)

    assert reply.output.count == 3
    assert reply.cost_usd == pytest.approx(3 * (1000 * 2.5 + 100 * 15) / 1e6)
    path, _, body = server.requests[1]
    assert path == "/v1/responses" and "rs_0" not in str(body)
    reasoning, tool_call, result = server.requests[2][2]["input"][-3:]
    assert reasoning["encrypted_content"] == "sealed"
    assert tool_call["call_id"] == result["call_id"] == "call_read"


def make_chat_stream(delta, finish_reason):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return [{"type": "chunk", "id": "c", "model": "m", "created": 1, "choices": [choice]}]


FILTERED_STATUS = {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}
FAILED_STATUS = {"status": "failed", "error": {"code": "server_error", "message": "It broke"}}
OVERLOADED_EVENT = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


@pytest.mark.parametrize(
    ("model", "stream", "request_count", "expected_message"),
    [
        (
            "anthropic/claude-haiku-5-5",
            make_anthropic_stream(make_text_block("Hi"), stop="refusal"),
            1,
            "refused",
        ),
        (
            "anthropic/claude-haiku-5-5",
            make_anthropic_stream(make_text_block("Hi"))[:3],
            4,
            "ended early",
        ),
        (
            "anthropic/claude-haiku-5-5",
            [*make_anthropic_stream(make_text_block("Hi"))[:3], OVERLOADED_EVENT],
            4,
            "Overloaded",
        ),
        ("anthropic/claude-haiku-5-5", [], 4, "Gave up"),
        ("openai/gpt-5.4-mini", make_responses_stream(**FILTERED_STATUS), 1, "refused"),
        ("openai/gpt-5.4-mini", make_responses_stream(**FAILED_STATUS), 4, "It broke"),
        (
            "openai/gpt-5.4-mini",
            make_responses_stream(make_function_call_item("read"))[:-1],
            4,
            "ended early",
        ),
        ("ollama/small", make_chat_stream({"refusal": "I will not"}, "stop"), 1, "I will not"),
        ("ollama/small", make_chat_stream({"content": "\ud83d"}, "stop"), 4, "malformed"),
        ("ollama/small", make_chat_stream({"tool_calls": True}, "stop"), 4, "malformed"),
        ("ollama/small", make_chat_stream({"content": "Hal"}, None), 4, "ended early"),
    ],
)
async def test_unusable_stream_raises_model_error(
    server, model, stream, request_count, expected_message
):
    server.streams = [stream]
    server.routes = {"/api/generate": {}, "/api/ps": {}}
    settings = replace(server.settings, anthropic_api_key="key", openai_api_key="key")
    async with Agent(model, settings=settings) as agent:
        with pytest.raises(ModelError, match=expected_message):
            await agent.ask("Go")
    assert len(server.requests) == request_count


async def test_ollama_request_fits_the_loaded_context_length(server):
    server.streams = [make_chat_stream({"content": "Hi"}, "stop")]  # reports no usage
    loaded = {"name": "small:latest", "context_length": 4096}
    server.routes = {"/api/generate": {}, "/api/ps": {"models": [loaded]}}
    events = []
    async with Agent("ollama/small", settings=server.settings, on_event=events.append) as agent:
        assert (await agent.ask(f"The task. {'Context. ' * 5000} The end.")).tokens > 0
        with pytest.raises(ModelError, match="OLLAMA_CONTEXT_LENGTH"):
            await agent.session(system="Rules. " * 5000).ask("Go")

    [(_, _, body)] = server.requests
    sent = body["messages"][1]["content"]
    assert sent.startswith("The task.") and sent.endswith("The end.") and len(str(body)) < 3 * 4096
    assert "only 4,096 tokens" in events[0].text and "was cut" in events[1].text
