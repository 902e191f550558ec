"""Start a preview server and forward a Unix socket to it. Usage: `relay.py SOCKET PORT COMMAND`.

This script runs inside the sandbox, whose network is unreachable from outside.
"""

import asyncio
import sys
from contextlib import closing, suppress


async def _copy_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def _run_relay(socket_path: str, port: str, command: str) -> None:
    async def forward_connection(
        client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        server_reader, server_writer = await asyncio.open_connection("localhost", port)
        await asyncio.gather(
            _copy_stream(client_reader, server_writer), _copy_stream(server_reader, client_writer)
        )

    async def listen_when_server_is_ready() -> None:
        while True:
            with suppress(OSError):
                _, probe_writer = await asyncio.open_connection("localhost", port)
                probe_writer.close()
                listener = await asyncio.start_unix_server(forward_connection, socket_path)
                await listener.serve_forever()
            await asyncio.sleep(0.05)

    # Some dev servers exit when their stdin is closed.
    server_process = await asyncio.create_subprocess_shell(command, stdin=asyncio.subprocess.PIPE)
    listener_task = asyncio.create_task(listen_when_server_is_ready())
    await server_process.wait()
    listener_task.cancel()


if __name__ == "__main__":
    asyncio.run(_run_relay(*sys.argv[1:]))
