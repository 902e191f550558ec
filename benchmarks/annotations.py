"""Measure the annotation server, and optionally a peer that implements the same protocol.

    python benchmarks/annotations.py [--peer http://127.0.0.1:4800 --peer-pid 123]

Start the peer with an empty, disposable store: the benchmark does not delete its annotations.
CPU time and memory are read from /proc.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import httpx2
import uvloop
from mcp import Client

sys.path.insert(0, str(Path(__file__).parents[1]))

from patchloop.annotations.origins import is_trusted
from tests.support.polling import wait_until
from tests.support.server import find_free_port

CLIENT_IDS = count()
ANNOTATION = {
    "comment": "This looks disabled. Make it stand out, and give it more room.",
    "element": 'button "Order a wheelset"',
    "elementPath": "#root > main > button",
    "fullPath": "body > div#root > main > button",
    "url": "http://localhost:3000/",
    "x": 12.5,
    "y": 290,
    "boundingBox": {"x": 56, "y": 273.5, "width": 171.25, "height": 45},
    "nearbyText": "Laced, trued and tensioned in our workshop. Order a wheelset",
    "cssClasses": "button, primary",
    "computedStyles": "background-color: rgb(181, 176, 165); " * 12,
    "reactComponents": "<Shop> <OrderButton>",
    "sourceFile": "src/OrderButton.jsx:4",
}


def build_request(method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Content-Type: application/json\r\n\r\n".encode() + body


class MeasuredServer:
    """Measured requests use plain sockets, so that the client takes little CPU from the server."""

    def __init__(self, url, pid):
        self.url = url
        self.pid = pid
        self.annotation_count = 0
        self.address = urlsplit(url).hostname, urlsplit(url).port
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=120)

    def create_session(self, page_url=ANNOTATION["url"]):
        return self.http.post("/sessions", json={"url": page_url}).raise_for_status().json()["id"]

    async def create_annotation(self, reader, writer, session_id):
        fields = {"id": str(next(CLIENT_IDS)), "timestamp": time.time_ns() // 10**6, **ANNOTATION}
        path = f"/sessions/{session_id}/annotations"
        writer.write(build_request("POST", path, json.dumps(fields).encode()))
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 201"), head
        if content_length := re.search(rb"content-length: (\d+)", head):
            await reader.readexactly(int(content_length[1]))
        else:
            await reader.readuntil(b"0\r\n\r\n")  # the last chunk
        self.annotation_count += 1

    def read_cpu_ms(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        user_ticks, system_ticks = int(fields[11]), int(fields[12])
        return (user_ticks + system_ticks) * 1000 / os.sysconf("SC_CLK_TCK")

    def read_peak_memory_mib(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


async def measure_create_cpu(server, total_count):
    """Create annotations until the server has `total_count`. Return the CPU ms for each."""
    session_id = server.create_session()
    initial_cpu_ms, initial_count = server.read_cpu_ms(), server.annotation_count

    async def run_client():
        reader, writer = await asyncio.open_connection(*server.address)
        while server.annotation_count < total_count:
            await server.create_annotation(reader, writer, session_id)
        writer.close()

    await asyncio.gather(*(run_client() for _ in range(32)))
    return (server.read_cpu_ms() - initial_cpu_ms) / (server.annotation_count - initial_count)


async def measure_fan_out(server, listener_count):
    """Measure the latency from a POST to its event at the last listener, and the CPU time."""
    session_id, arrival_times, all_arrived = server.create_session(), [], asyncio.Event()

    class ListenerProtocol(asyncio.Protocol):
        def data_received(self, data):
            if b"event: annotation.created" in data or data.startswith(b"HTTP/1.1 200"):
                arrival_times.append(time.perf_counter())
                if len(arrival_times) == listener_count:
                    all_arrived.set()

    loop, transports, latencies = asyncio.get_running_loop(), [], []
    for _ in range(listener_count):
        transport, _ = await loop.create_connection(ListenerProtocol, *server.address)
        transport.write(build_request("GET", f"/sessions/{session_id}/events"))
        transports.append(transport)
    await all_arrived.wait()
    reader, writer = await asyncio.open_connection(*server.address)
    initial_cpu_ms = server.read_cpu_ms()
    for _ in range(100):
        arrival_times.clear()
        all_arrived.clear()
        start_time = time.perf_counter()
        await server.create_annotation(reader, writer, session_id)
        await all_arrived.wait()
        latencies.append(arrival_times[-1] - start_time)
    cpu_ms = (server.read_cpu_ms() - initial_cpu_ms) / len(latencies)
    for transport in [*transports, writer]:
        transport.close()
    label = f"An event to {listener_count:,} listeners"
    return {f"{label}, ms": median(latencies) * 1000, f"{label}, CPU ms": cpu_ms}


async def measure_watch_latency(server):
    """Return the ms from a POST to the result of an MCP watch with the shortest batch window."""
    reader, writer = await asyncio.open_connection(*server.address)
    latencies = []
    async with Client(f"{server.url}/mcp") as client:
        for _ in range(9):
            session_id = server.create_session()
            arguments = {"sessionId": session_id, "batchWindowSeconds": 0.001}
            watch = asyncio.create_task(client.call_tool("agentation_watch_annotations", arguments))
            await asyncio.sleep(0.3)
            start_time = time.perf_counter()
            await server.create_annotation(reader, writer, session_id)
            assert json.loads((await watch).content[0].text)["count"] == 1
            latencies.append(time.perf_counter() - start_time)
    writer.close()
    return median(latencies) * 1000


def measure_listing(server):
    request = b"GET /pending HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    buffer, durations, initial_cpu_ms = bytearray(2**20), [], server.read_cpu_ms()
    for _ in range(3):
        with socket.create_connection(server.address) as connection:
            start_time, response_size = time.perf_counter(), 0
            connection.sendall(request)
            while chunk_size := connection.recv_into(buffer):
                response_size += chunk_size
            durations.append(time.perf_counter() - start_time)
        assert response_size > server.annotation_count * len(json.dumps(ANNOTATION)) * 0.9
    cpu_seconds = (server.read_cpu_ms() - initial_cpu_ms) / 1000 / len(durations)
    return median(durations), cpu_seconds


async def measure_pin_latency(server):
    """Return the ms from the POST of an agent's message to the pin's update in Chromium."""
    from playwright.async_api import async_playwright

    wait_for_pin_update = """() => new Promise((resolve) => {
      const pin = document.querySelector("patchloop-toolbar").shadowRoot.querySelector(".pin");
      new MutationObserver(() => resolve(Date.now())).observe(pin, { attributeFilter: ["class"] });
    })"""
    page_url, latencies = f"{server.url}/health", []
    path = f"/sessions/{server.create_session(page_url)}/annotations"
    annotation = server.http.post(path, json={**ANNOTATION, "timestamp": 1}).json()
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(page_url)
        await page.add_script_tag(url=f"{server.url}/toolbar.js")
        await page.wait_for_selector(".pin")
        for content in ["Which one?", "Never mind."] * 8:
            update_time_ms = asyncio.create_task(page.evaluate(wait_for_pin_update))
            await asyncio.sleep(0.2)
            start_time_ms = time.time() * 1000
            message = {"role": "agent", "content": content}
            server.http.post(f"/annotations/{annotation['id']}/thread", json=message)
            latencies.append(await update_time_ms - start_time_ms)
    return median(latencies)


async def measure_server(server, total_count):
    await measure_create_cpu(server, 1000)  # warm-up
    results = {
        "Note to agent over MCP, ms": await measure_watch_latency(server),
        **await measure_fan_out(server, 200),
        **await measure_fan_out(server, 1000),
        "CPU per create at 32 connections, ms": await measure_create_cpu(server, total_count),
    }
    label = f"List {total_count:,} pending notes"
    results[f"{label}, s"], results[f"{label}, CPU s"] = measure_listing(server)
    return results | {"Peak memory, MiB": server.read_peak_memory_mib()}


def create_temporary_home():
    """Use the home directory's disk, because /tmp may be a tmpfs, where a sync costs nothing."""
    return tempfile.TemporaryDirectory(dir=Path.home(), prefix=".patchloop-")


@contextmanager
def run_patchloop_server():
    command = [sys.executable, "-m", "patchloop", "serve", "--port", "0"]
    with create_temporary_home() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "PATCHLOOP_HOME": home}
        with subprocess.Popen(
            command, env=env, cwd=home, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                url = re.search(r"http://\S+", process.stderr.readline())[0]
                yield MeasuredServer(url, process.pid)
            finally:
                process.terminate()


@contextmanager
def run_agentation_server(executable):
    port = find_free_port()
    command = [executable, "server", "--host", "127.0.0.1", "--port", str(port)]
    with create_temporary_home() as home, (log_path := Path(home, "log")).open("w") as log_file:
        env = {"PATH": os.environ["PATH"], "HOME": home}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stderr=log_file) as process:
            try:
                wait_until(lambda: "listening on" in log_path.read_text())
                server = MeasuredServer(f"http://127.0.0.1:{port}", process.pid)
                server.create_session()
                # If its SQLite module failed to build, it falls back to an in-memory store.
                assert "Using SQLite store" in log_path.read_text(), log_path.read_text()
                yield server
            finally:
                process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", metavar="URL")
    parser.add_argument("--peer-pid", type=int)
    parser.add_argument("--rows", type=int, default=100_000, help="the annotations to create")
    args = parser.parse_args()
    if args.peer and not (args.peer_pid and is_trusted(args.peer)):
        parser.error("--peer takes a loopback URL, and needs --peer-pid")
    with run_patchloop_server() as server:
        results = uvloop.run(measure_server(server, args.rows))
        results["Reply to pin, ms"] = asyncio.run(measure_pin_latency(server))
        results["Toolbar, gzipped, kB"] = server.http.get("/toolbar.js").num_bytes_downloaded / 1000
    peer_results = {}
    if args.peer:
        peer = MeasuredServer(args.peer, args.peer_pid)
        peer_results = uvloop.run(measure_server(peer, args.rows))
    print(f"{'':40}{'patchloop':>10}{'peer':>10}{'ratio':>8}")
    for label, value in results.items():
        peer_value = peer_results.get(label)
        peer_columns = f"{peer_value:10.4g}{value / peer_value:8.2f}" if peer_value else ""
        print(f"{label:40}{value:10.3g}{peer_columns}")


if __name__ == "__main__":
    main()
