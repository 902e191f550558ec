"""The client that the official conformance suite runs. Its argument is the server's URL."""

import asyncio
import json
import os
import sys
import time
import uuid

import httpx2
import jwt
from mcp import types
from mcp.client import oauth

from patchloop.mcp import McpServer, connect


async def accept_defaults(context, params):
    fields = params.requested_schema["properties"]
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    return types.ElicitResult(action="accept", content=defaults)


async def assert_loopback_url(request):
    assert request.url.host in ("localhost", "127.0.0.1"), request.url


async def open_url(url):
    async with httpx2.AsyncClient(event_hooks={"request": [assert_loopback_url]}) as browser:
        await browser.get(url, follow_redirects=True)


async def create_auth(url, scenario, scenario_context):
    if not scenario.startswith("auth/"):
        return None
    if "client_id" not in scenario_context:
        metadata_url = "https://conformance-test.local/client-metadata.json"  # an id, never fetched
        return oauth.BrowserAuth("patchloop", client_metadata_url=metadata_url, open_url=open_url)

    # A preregistered client needs its issuer, which the suite's context does not include.
    async with httpx2.AsyncClient() as http:
        metadata = await http.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
    client = {
        "issuer": metadata.json()["authorization_servers"][0],
        "client_id": scenario_context["client_id"],
    }

    async def sign_assertion(audience):
        claims = {
            "iss": scenario_context["client_id"],
            "sub": scenario_context["client_id"],
            "aud": audience,
        }
        claims |= {"exp": int(time.time()) + 300, "jti": str(uuid.uuid4())}
        return jwt.encode(
            claims, scenario_context["private_key_pem"], scenario_context["signing_algorithm"]
        )

    if "client_secret" in scenario_context:
        client["client_secret"] = scenario_context["client_secret"]
    else:
        client["assertion_provider"] = sign_assertion
    if "client-credentials" in scenario:
        return oauth.ClientCredentialsAuth(url, scopes=[], **client)
    settings = oauth.ServerSettings(client=oauth.RegisteredClient(**client))
    return oauth.BrowserAuth("patchloop", server_settings={url: settings}, open_url=open_url)


async def main(url):
    scenario_context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    auth = await create_auth(url, os.environ["MCP_CONFORMANCE_SCENARIO"], scenario_context)
    server = McpServer("suite", url=url)
    async with connect(server, auth=auth, elicitation_callback=accept_defaults) as client:
        for tool in await client.tools():
            await tool.call({"a": 1, "b": 2} if tool.name == "add_numbers" else {})


if __name__ == "__main__":
    asyncio.run(main(sys.argv[-1]))
