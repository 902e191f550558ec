import socket
from dataclasses import replace

import pytest

from patchloop import Agent, ModelError, PatchloopError, Settings
from patchloop.models.names import choose_model
from tests.support.model_server import Reply, Usage
from tests.support.script import make_tool_reply


async def ask_hello(model=None, settings=None, events=None):
    async with Agent(
        model, settings=settings, on_event=[] if events is None else events.append
    ) as agent:
        return await agent.ask("Hello")


@pytest.mark.slow
async def test_short_retry_after_is_reported_and_retried(model):
    model.add(Reply("slow down", status=429, headers={"Retry-After": "1"}), "Hi")
    events = []
    assert (await ask_hello(events=events)).text == "Hi"
    assert "Trying again in 1 s" in events[0].text


@pytest.mark.parametrize(
    ("reply", "request_count", "expected_message"),
    [
        (Reply(status=429, headers={"Retry-After": "86400"}), 1, "1,440 minutes"),
        (Reply(status=429, error_code="insufficient_quota"), 1, "credit"),
        (Reply("Please try again in 1h2m0.5s.", status=429), 1, "62 minutes"),
        (Reply("Request too large on tokens per min", status=429), 1, "CONTEXT_MAX_CHARS"),
        (Reply(status=500), 4, "Gave up after 4"),
        (Reply("bad key sk-test-0123456789abcdef", status=401), 1, r"\[secret\].*OPENAI_API_KEY"),
        (Reply(status=404), 1, "PATCHLOOP_MODEL"),
        (Reply("a long reply that is cut", drop_after=2), 4, "Gave up"),
    ],
)
async def test_only_transient_errors_are_retried(model, reply, request_count, expected_message):
    model.default = reply
    with pytest.raises(ModelError, match=expected_message):
        await ask_hello()
    assert len(model.requests) == request_count


async def test_partial_tool_call_is_billed_but_not_executed(model, tmp_path):
    model.add(replace(make_tool_reply("write", path="a.txt", content="x" * 99), drop_after=4), "Hi")
    events = []
    reply = await ask_hello(events=events)
    assert "tool_start" not in [event.kind for event in events]
    assert reply.tokens > 1100


async def test_cached_tokens_cost_less(model):
    model.add(Reply("Hi", usage=Usage(prompt=1000, cached=800, completion=100)))
    assert (await ask_hello()).cost_usd == pytest.approx((200 * 2.5 + 800 * 1.25 + 100 * 10) / 1e6)


async def test_ollama_is_unpriced_and_gets_no_openai_key(model):
    model.add("Hi")
    settings = replace(Settings.load(), ollama_base_url=model.base_url.removesuffix("/v1"))
    assert (await ask_hello("ollama/qwen2.5-coder:3b", settings)).cost_usd is None
    assert model.requests[0].body["model"] == "qwen2.5-coder:3b"
    assert settings.openai_api_key not in str(model.requests[0].headers)


async def test_running_server_is_available(model):
    async with Agent() as agent:
        assert await agent.availability()


async def test_unreachable_server_is_unavailable(model):
    with socket.socket() as reserved_socket:  # bound but not listening, so connections are refused
        reserved_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}/v1"
        async with Agent(settings=replace(Settings.load(), openai_base_url=url)) as agent:
            availability = await agent.availability()
    assert not availability
    assert url in availability.reason


def test_default_model_follows_the_api_key():
    assert choose_model(Settings(anthropic_api_key="k"), "fast").startswith("anthropic/")


@pytest.mark.parametrize(("tier", "expected_model"), [("fast", "c/d"), ("strong", "a/b")])
def test_tier_setting_overrides_the_general_model(tier, expected_model):
    assert choose_model(Settings(model="a/b", model_fast="c/d"), tier) == expected_model


def test_missing_model_and_key_is_reported():
    with pytest.raises(PatchloopError, match="OPENAI_API_KEY"):
        choose_model(Settings(), "strong")


async def test_retry_delay_is_read_from_the_error_message(model):
    model.add(Reply("Rate limit reached. Please try again in 0.02s.", status=429), "Hi")
    events = []
    await ask_hello(events=events)
    assert "Trying again in 0.02 s" in events[0].text


async def test_rejected_output_limit_is_omitted_on_retry(model):
    model.add(Reply("max_tokens is too large: 16000", status=400), "Hi")
    assert (await ask_hello()).text == "Hi"
    assert [request.body.get("max_completion_tokens") for request in model.requests] == [
        16_000,
        None,
    ]


async def test_filtered_reply_is_billed_but_not_executed(model, tmp_path):
    model.add(
        replace(make_tool_reply("write", path="a.txt", content="x"), finish_reason="content_filter")
    )
    async with Agent() as agent, agent.session(tmp_path) as session:
        with pytest.raises(ModelError, match="content filter"):
            await session.ask("Go")
    assert session.usage.tokens == 1100
    assert not (tmp_path / "a.txt").exists()


@pytest.mark.parametrize(
    ("model_name", "expected_stop"), [("openai/gpt-4o", ["END"]), ("openai/gpt-5.5", None)]
)
async def test_stop_sequences_apply_with_or_without_model_support(model, model_name, expected_stop):
    model.add("one END two")
    async with Agent(model_name) as agent:
        assert (await agent.ask("Go", stop=["END"])).text == "one "
    assert model.requests[0].body.get("stop") == expected_stop
