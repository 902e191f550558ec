"""The callback endpoint: authentication, cancellation, and its effect on the host process."""

import asyncio
import signal

import pytest
from starlette.responses import Response
from starlette.routing import Route

from patchloop import PatchloopError
from patchloop.agent.proxy.endpoint import CallbackEndpoint

OK_ROUTE = Route("/", Response("ok"))


class BlockingHandler:
    def __init__(self):
        self.started = asyncio.Event()
        self.cancelled = asyncio.Event()
        self.route = Route("/", self.handle_request)

    async def handle_request(self, request):
        self.started.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()


@pytest.mark.parametrize(
    ("header_name", "value_template", "expected_status"),
    [
        ("authorization", "Bearer {token}", 200),
        ("x-api-key", "{token}", 200),
        ("authorization", "Bearer wrong", 401),
        ("accept", "{token}", 401),
    ],
)
async def test_token_is_required(serve_routes, header_name, value_template, expected_status):
    endpoint, client = serve_routes(OK_ROUTE)
    client.headers = {header_name: value_template.format(token=endpoint.token)}
    assert (await client.get("/")).status_code == expected_status


async def test_client_disconnect_cancels_the_handler(serve_routes):
    handler = BlockingHandler()
    _, client = serve_routes(handler.route)
    request = asyncio.create_task(client.get("/"))
    await handler.started.wait()
    request.cancel()
    await asyncio.wait_for(handler.cancelled.wait(), 60)


async def test_closing_cancels_the_handler_and_logs_nothing(serve_routes, caplog):
    handler = BlockingHandler()
    endpoint, client = serve_routes(handler.route)
    request = asyncio.create_task(client.get("/"))
    await handler.started.wait()
    await endpoint.aclose()
    assert handler.cancelled.is_set()
    assert (await request).status_code == 503
    assert not caplog.records


async def test_signal_handlers_are_not_replaced(serve_routes):
    signals = (signal.SIGINT, signal.SIGTERM)
    expected_handlers = list(map(signal.getsignal, signals))
    _, client = serve_routes(OK_ROUTE)
    await client.get("/")
    assert list(map(signal.getsignal, signals)) == expected_handlers


async def test_port_in_use_raises(serve_routes):
    endpoint, _ = serve_routes(OK_ROUTE)
    with pytest.raises(PatchloopError, match=f"Cannot listen on port {endpoint.port}"):
        CallbackEndpoint([]).start_listening(port=endpoint.port)
