"""Serve a page with a change applied, without modifying the user's checkout."""

import asyncio
import json
import mimetypes
import re
import shlex
import socket
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import httpx2

from patchloop.annotations.autofix.browser import RouteHandler
from patchloop.annotations.options import AutofixOptions
from patchloop.annotations.store.changes import CheckoutChange
from patchloop.errors import PatchloopError
from patchloop.settings import Settings
from patchloop.workspace.sandbox import Sandbox
from patchloop.workspace.tree import WorkTree

if TYPE_CHECKING:  # Playwright is an optional dependency
    from playwright.async_api import Route

_DEV_SERVER_PATTERN = re.compile(r"\b(vite|next|nuxt|nuxi|astro|parcel|webpack serve|ng serve)\b")
_RELAY_SCRIPT = Path(__file__).with_name("relay.py")
_STARTUP_TIMEOUT_SECONDS = 90
_STARTUP_POLL_SECONDS = 0.05
_SERVER_TIMEOUT_SECONDS = 900


class PreviewError(PatchloopError):
    """The preview server did not start."""


@asynccontextmanager
async def open_preview(
    work_tree: WorkTree,
    tree_id: str,
    change: CheckoutChange,
    settings: Settings,
    options: AutofixOptions,
) -> AsyncIterator[RouteHandler | None]:
    """Yield a handler that serves `tree_id`, which is either the base or the base with `change`.

    Yield None if the user's own server already serves that tree.
    """
    project_directory = Path(change.directory)
    package_path, detected_command = _detect_dev_server(project_directory, change.files)
    command = options.preview_command or detected_command
    if not command:
        yield None if tree_id == work_tree.base else partial(_substitute_changed_file, change)
        return
    with tempfile.TemporaryDirectory(prefix="patchloop-", ignore_cleanup_errors=True) as name:
        temporary_directory = Path(name).resolve()
        clone = await work_tree.clone_base(temporary_directory / "repo")
        await clone.checkout_tree(tree_id)
        sandbox = Sandbox.create_for_checkout(clone.root, settings, isolated=options.sandbox)
        linked_directories = _link_node_modules(project_directory, clone.root, package_path)
        sandbox = replace(sandbox, readable=(*sandbox.readable, *linked_directories))
        async with _run_preview_server(sandbox, command, temporary_directory) as client:
            yield partial(_forward_request, client)


def _detect_dev_server(
    project_directory: Path, changed_paths: Iterable[str]
) -> tuple[Path, str | None]:
    """Return the nearest package whose dev server accepts `--port`, and the command to start it."""
    package_paths = dict.fromkeys(parent for path in changed_paths for parent in Path(path).parents)
    for package_path in package_paths:
        manifest = project_directory / package_path / "package.json"
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            scripts = json.loads(manifest.read_bytes())["scripts"]
            for name in ("dev", "start"):
                if _DEV_SERVER_PATTERN.search(scripts.get(name, "")):
                    directory = shlex.quote(str(package_path))
                    return package_path, f"cd ./{directory} && npm run {name} -- --port $PORT"
    return Path(), None


def _link_node_modules(project_directory: Path, clone_root: Path, package_path: Path) -> list[Path]:
    """Link the user's installed packages into the clone, and return their `node_modules`.

    Each package is linked separately, so that the clone's `node_modules` is writable for caches.
    """
    source_directories = []
    for relative_path in (package_path, *package_path.parents):
        source = (project_directory / relative_path / "node_modules").resolve()
        target = clone_root / relative_path / "node_modules"
        can_create = target.resolve() == target and target.parent.is_dir() and not target.exists()
        if source.is_dir() and can_create:
            target.mkdir()
            for package in source.iterdir():
                if package.name == ".bin" or not package.name.startswith("."):
                    (target / package.name).symlink_to(package)
            source_directories.append(source)
    return source_directories


async def _substitute_changed_file(change: CheckoutChange, route: Route) -> None:
    """For a static site: if the response equals a file before `change`, send the file after it."""
    from playwright.async_api import Error

    if route.request.resource_type == "eventsource":
        return await route.continue_()
    try:
        response = await route.fetch(max_redirects=0)
    except Error:
        return await route.abort()
    body, url_path = await response.body(), unquote(urlsplit(route.request.url).path)
    for path, (before, after) in change.files.items():
        if before and before == body:
            return await route.fulfill(response=response, body=after, status=200 if after else 404)
        if not before and after and f"/{path}".endswith(url_path):
            return await route.fulfill(body=after, content_type=mimetypes.guess_file_type(path)[0])
    return await route.fulfill(response=response)


@asynccontextmanager
async def _run_preview_server(
    sandbox: Sandbox, command: str, temporary_directory: Path
) -> AsyncIterator[httpx2.AsyncClient]:
    """Yield a client that reaches the server through a Unix socket; the sandbox has no network."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = str(probe_socket.getsockname()[1])
    sandbox_socket = temporary_directory / "relay" / "socket"
    private_socket = temporary_directory / "socket"
    sandbox_socket.parent.mkdir()
    sandbox = replace(
        sandbox,
        env={**sandbox.env, "PORT": port, "BROWSER": "none"},
        readable=(*sandbox.readable, Path(sys.base_prefix), _RELAY_SCRIPT),
        writable=(*sandbox.writable, sandbox_socket.parent),
    )
    python = Path(sys.executable).resolve()
    arguments = [str(python), "-I", str(_RELAY_SCRIPT), str(sandbox_socket), port, command]
    server_task = asyncio.create_task(
        sandbox.run_command(arguments, timeout=_SERVER_TIMEOUT_SECONDS, output_limit=3000)
    )
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_STARTUP_TIMEOUT_SECONDS):
                while not sandbox_socket.exists():
                    await asyncio.wait([server_task], timeout=_STARTUP_POLL_SECONDS)
                    if server_task.done():
                        raise PreviewError(f"`{command}` stopped:\n{server_task.result().output}")
        with suppress(OSError):
            sandbox_socket.rename(private_socket)  # so the sandbox cannot swap in a symlink
        if not (private_socket.exists() and stat.S_ISSOCK(private_socket.lstat().st_mode)):
            raise PreviewError(f"`{command}` did not listen on $PORT.")
        transport = httpx2.AsyncHTTPTransport(uds=str(private_socket))
        async with httpx2.AsyncClient(
            transport=transport, timeout=_STARTUP_TIMEOUT_SECONDS
        ) as client:
            yield client
    finally:
        server_task.cancel()
        await asyncio.wait([server_task])


async def _forward_request(client: httpx2.AsyncClient, route: Route) -> None:
    request = route.request
    if request.method != "GET" or request.resource_type in ("fetch", "xhr", "eventsource"):
        return await route.continue_()  # API requests go to the user's own back end
    url = httpx2.URL(request.url).copy_with(scheme="http")
    try:
        response = await client.get(url, headers={"Accept": request.headers.get("accept", "*/*")})
    except httpx2.HTTPError:
        return await route.abort()
    headers = {
        name: response.headers[name]
        for name in ("content-type", "location")
        if name in response.headers
    }
    return await route.fulfill(status=response.status_code, headers=headers, body=response.content)
