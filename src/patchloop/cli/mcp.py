"""`patchloop mcp`: serve the MCP tools over stdio, backed by an annotation server."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

import click

from patchloop.annotations import Client
from patchloop.cli import logs
from patchloop.settings import Settings


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), help="The server's port.  [default: 4747]")
@click.option("--project", help="Only the notes of this project id, or of this host:port.")
def command(port: int | None, project: str | None) -> None:
    """Serve the annotation tools, `locate` and `verify` to another agent over stdio.

    It connects to a running `patchloop serve`, or else serves the toolbar itself until it exits.
    """
    settings = Settings.load()
    is_server_explicit = bool(port or project) or settings.server_url != Settings.server_url
    if port:
        settings = replace(settings, server_url=f"http://127.0.0.1:{port}")
    logs.configure_logging(settings, "web")
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve_stdio(settings, project, is_server_explicit))


async def _serve_stdio(settings: Settings, project: str | None, is_server_explicit: bool) -> None:
    """Unless `is_server_explicit`, refuse the annotations of a server for another project."""
    from patchloop.annotations.mcp_tools import AnnotationTools
    from patchloop.web.server import (
        PortInUseError,
        find_checkout_root,
        get_local_port,
        start_server,
    )
    from patchloop.web.tools import build_mcp_server

    checkout_root = find_checkout_root(Path.cwd())
    async with AsyncExitStack() as stack:

        async def ensure_server() -> None:
            if port := get_local_port(settings):
                with suppress(PortInUseError):
                    await stack.enter_async_context(
                        start_server(settings, port=port, project_directory=checkout_root)
                    )

        await ensure_server()
        token = settings.server_token
        async with Client(
            settings.server_url, token=token, project=project, revive=ensure_server
        ) as client:
            tools = AnnotationTools(
                client, required_project=None if is_server_explicit else checkout_root
            )
            await build_mcp_server(tools, settings, checkout_root or Path.cwd()).run_stdio_async()
