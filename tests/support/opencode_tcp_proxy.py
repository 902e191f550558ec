"""A TCP proxy in front of an OpenCode server, with which a test counts and drops connections."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


class TcpProxy:
    """A route is a method and a path, such as "POST /session". Patterns are regular expressions."""

    def __init__(self, upstream_url):
        self.url = None
        self.blocked_pattern = None  # A request with a matching route closes its connection.
        self._upstream_port = urlsplit(upstream_url).port
        self._routes = []
        self._last_route_by_client = {}
        self._tasks = set()

    def drop_connections(self, pattern):
        """Reset each connection whose last request matches `pattern`."""
        for client_writer, route in self._last_route_by_client.items():
            if re.search(pattern, route):
                client_writer.transport.abort()

    def count_requests(self, pattern):
        return sum(bool(re.search(pattern, route)) for route in self._routes)

    async def handle_connection(self, client_reader, client_writer):
        self._tasks.add(asyncio.current_task())
        upstream_reader, upstream_writer = await asyncio.open_connection(
            "127.0.0.1", self._upstream_port
        )

        async def forward_data(reader, writer):
            with suppress(OSError):
                while data := await reader.read(65_536):
                    if reader is client_reader and (match := re.match(rb"[A-Z]+ /[^ ?]*", data)):
                        self._last_route_by_client[client_writer] = route = match[0].decode()
                        self._routes.append(route)
                        if self.blocked_pattern and re.search(self.blocked_pattern, route):
                            break
                    writer.write(data)
            client_writer.close()
            upstream_writer.close()

        await asyncio.gather(
            forward_data(client_reader, upstream_writer),
            forward_data(upstream_reader, client_writer),
        )

    async def aclose(self):
        self.drop_connections("")
        await asyncio.gather(*self._tasks)


@asynccontextmanager
async def open_tcp_proxy(upstream_url):
    proxy = TcpProxy(upstream_url)
    async with await asyncio.start_server(proxy.handle_connection, "127.0.0.1", 0) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            await proxy.aclose()
