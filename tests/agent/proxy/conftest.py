from contextlib import AsyncExitStack

import httpx2
import pytest

from patchloop.agent.proxy.endpoint import CallbackEndpoint


@pytest.fixture
async def serve_routes():
    """Return a function that starts an endpoint, and returns it with an authenticated client."""
    async with AsyncExitStack() as stack:

        def start_endpoint(*routes):
            endpoint = CallbackEndpoint(routes)
            endpoint.start_listening()
            client = httpx2.AsyncClient(
                base_url=endpoint.loopback_url,
                headers={"authorization": f"Bearer {endpoint.token}"},
                timeout=60,
                trust_env=False,
            )
            stack.push_async_callback(endpoint.aclose)
            stack.push_async_callback(client.aclose)
            return endpoint, client

        yield start_endpoint
