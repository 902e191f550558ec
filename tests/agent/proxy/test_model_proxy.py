"""The model proxy, between an HTTP client and the scripted model."""

from dataclasses import replace

import httpx2
import pytest

from patchloop import Settings
from patchloop.agent.proxy.model_proxy import ModelProxy, ProxiedModelCall
from tests.support.model_server import Reply
from tests.support.opencode import find_free_port


@pytest.fixture
def start_sizes():
    return []


@pytest.fixture
def send_request(model, serve_routes, start_sizes):
    async def send_through_proxy(text="Hi", settings=None, **call_options):
        async def authorize_call(headers):
            return ProxiedModelCall(
                model="openai/gpt-4o",
                on_start=start_sizes.append,
                on_chunk=lambda: None,
                **call_options,
            )

        proxy = ModelProxy(settings or Settings.load(), authorize_call)
        _, client = serve_routes(proxy.route)
        body = {"model": "alias", "stream": True, "messages": [{"role": "user", "content": text}]}
        try:
            return await client.post("/model/openai/chat/completions", json=body)
        finally:
            await proxy.aclose()

    return send_through_proxy


async def test_request_gets_the_api_key_and_the_options_of_the_call(send_request, model):
    model.add("Hello.")
    response = await send_request(model_aliases={"alias": "gpt-4o"}, temperature=0, max_tokens=7)
    [request] = model.requests
    assert "Hello." in response.text
    assert request.headers["authorization"] == f"Bearer {Settings.load().openai_api_key}"
    assert [request.body[key] for key in ("model", "temperature", "max_tokens")] == ["gpt-4o", 0, 7]


async def test_secrets_are_redacted_from_the_request(send_request, model):
    model.add("Hello.")
    api_key = Settings.load().openai_api_key
    await send_request(f"The key is {api_key}")
    assert model.requests[0].last_text.startswith("The key is ")
    assert api_key not in model.requests[0].last_text


async def test_truncated_upstream_response_aborts_the_connection(send_request, model, caplog):
    model.add(Reply("word " * 100, drop_after=2))
    with pytest.raises(httpx2.TransportError):
        await send_request()
    assert not caplog.records


async def test_error_response_has_a_backoff_and_is_not_metered(send_request, model, start_sizes):
    model.add(Reply("Overloaded", status=503))
    settings = replace(Settings.load(), llm_retry_base_delay=1)
    response = await send_request(settings=settings, retry_count=2)
    assert (response.status_code, response.headers["retry-after-ms"]) == (503, "4000")
    assert start_sizes == [0]


async def test_unreachable_provider_gives_status_502(send_request):
    settings = replace(Settings.load(), openai_base_url=f"http://127.0.0.1:{find_free_port()}/v1")
    response = await send_request(settings=settings)
    assert response.status_code == 502
    assert "no response from 127.0.0.1" in response.json()["error"]["message"]
