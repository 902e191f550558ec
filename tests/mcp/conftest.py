import sys

import pytest

from patchloop.mcp import connect
from tests.support import mcp_modern
from tests.support.mcp_fake import make_fake_server
from tests.support.mcp_real import run_http_server

HTTP_SERVER_COMMAND = (sys.executable, mcp_modern.__file__, "http")


async def get_tools_by_name(client):
    return {tool.name: tool for tool in await client.tools()}


@pytest.fixture
async def tools():
    """The fake server's tools, by name."""
    async with connect(make_fake_server(env={"API_KEY": "hunter2-hunter2"})) as client:
        yield await get_tools_by_name(client)


@pytest.fixture(scope="session")
def base_url():
    """The URL of a running `mcp_modern.create_web_app`."""
    with run_http_server(*HTTP_SERVER_COMMAND) as (url, _):
        yield url
