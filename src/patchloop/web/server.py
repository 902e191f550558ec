"""Run the server's app on uvicorn, together with the annotation store's maintenance."""

import asyncio
import errno
import resource
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import override
from urllib.parse import urlsplit

import uvicorn
from starlette.types import ASGIApp

from patchloop.annotations.http.routes import AnnotationApi
from patchloop.annotations.origins import is_loopback
from patchloop.annotations.store.annotation_store import AnnotationStore
from patchloop.annotations.store.maintenance import run_maintenance
from patchloop.errors import PatchloopError
from patchloop.settings import Settings
from patchloop.web.app import ServerApp
from patchloop.web.guard import AccessControlMiddleware
from patchloop.workspace.discovery import find_repository

_OPEN_FILE_LIMIT = 10_240
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class PortInUseError(PatchloopError):
    """Another process listens on the port."""


@dataclass(frozen=True)
class RunningServer:
    url: str
    store: AnnotationStore


class _EmbeddedServer(uvicorn.Server):
    """Installs no signal handlers. The caller stops it by leaving `start_server`."""

    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def start_server(
    settings: Settings,
    *,
    host: str = "127.0.0.1",
    port: int = 4747,
    project_directory: Path | None = None,
    mode: str = "manual",
) -> AsyncIterator[RunningServer]:
    """Serve the annotations of `project_directory`, or all if it is None. Port 0 picks a port."""
    if not is_loopback(host) and not settings.server_token:
        raise PatchloopError(
            f"{host} is not a loopback address. Set PATCHLOOP_SERVER_TOKEN to listen on it."
        )
    _raise_open_file_limit()
    with _create_listening_socket(host, port) as listening_socket:
        store = AnnotationStore(
            settings.home / "annotations",
            project_directory=project_directory,
            lease_seconds=settings.annotation_lease,
        )
        url = _format_server_url(host, listening_socket.getsockname()[1])
        annotation_api = AnnotationApi(store, url, mode)
        app = ServerApp(settings, annotation_api)
        guarded_app = AccessControlMiddleware(app, settings, annotation_api.matches_path)
        server = _EmbeddedServer(_build_uvicorn_config(guarded_app))
        server_task = asyncio.create_task(server.serve([listening_socket]))
        maintenance_task = asyncio.create_task(run_maintenance(store))
        try:
            yield RunningServer(url, store)
        finally:
            maintenance_task.cancel()
            store.listeners.close_listeners()
            server.should_exit = True
            await app.close()
            await server_task
            await store.database.close()


def get_local_port(settings: Settings) -> int | None:
    """Return the port of PATCHLOOP_SERVER_URL if it is an HTTP URL on loopback."""
    try:
        url = urlsplit(settings.server_url)
        return url.port if url.scheme == "http" and is_loopback(url.hostname or "") else None
    except ValueError as error:
        raise PatchloopError(f"PATCHLOOP_SERVER_URL is not a URL: {error}.") from error


def find_checkout_root(directory: Path) -> Path | None:
    """Return the root of the git checkout that contains `directory`, if there is one."""
    try:
        repository = find_repository(directory)
    except PatchloopError:  # manual mode needs neither a repository nor git
        return None
    return None if repository.is_bare else repository.root


def _build_uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )


def _format_server_url(host: str, port: int) -> str:
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create_listening_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening_socket = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUseError(
                f"Port {port} is in use, possibly by another `patchloop serve` or by an agent's "
                "`patchloop mcp`. Stop that process, or pass --port."
            ) from error
        raise PatchloopError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error
    listening_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening_socket


def _raise_open_file_limit() -> None:
    """Each event listener needs a socket, and the default soft limit is 256 or 1,024 files."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = _OPEN_FILE_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        target_limit = min(target_limit, hard_limit)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, target_limit), hard_limit))
