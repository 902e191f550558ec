"""A scriptable stdio MCP server that can violate the protocol. It starts in milliseconds.

Its only argument is the script, a JSON object with these optional keys:

    tools            a list of names or of complete definitions, or a number of tools
    page_size        the number of tools per page
    cursor           "same" or "endless": a tool list whose pagination never ends
    no_tools         have no tools capability
    legacy_only      exit on a request for the newer protocol
    unresponsive     respond to no request
    ignore_shutdown  ignore SIGTERM and the end of stdin
    spawn_child      start a child process that inherits the pipes
    pid_file         a path to which the process ids are written
    banner           a line to print on stdout at startup
    barrier_files    two paths: create the first, then wait until the second exists

`FakeMcpServer.call_tool` has the behaviour of each tool. Any other tool echoes its call.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

DEFAULT_TOOLS = ["echo", "reply", "raw", "die", "flood", "wait", "seen", "change", "meet", "env"]


def make_fake_server(name="fake", *, script=None, **options):
    from patchloop.mcp import McpServer  # the server process runs without site-packages

    command = [sys.executable, "-S", __file__, json.dumps(script or {})]
    return McpServer(name, command=command, **options)


class FakeMcpServer:
    def __init__(self, script):
        self.script = script
        self.received_messages = []
        self.write_lock = threading.Lock()
        self.barrier = threading.Barrier(2)

    def write_line(self, line):
        with self.write_lock:
            sys.stdout.write(line + "\n")
            sys.stdout.flush()

    def send_message(self, **fields):
        self.write_line(json.dumps({"jsonrpc": "2.0", **fields}))

    def serve_requests(self):
        script, pids = self.script, [os.getpid()]
        if script.get("ignore_shutdown"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if script.get("spawn_child"):
            pids.append(subprocess.Popen(["sleep", "600"]).pid)
        if "pid_file" in script:
            temporary_file = Path(script["pid_file"] + ".new")
            temporary_file.write_text(json.dumps(pids))
            temporary_file.rename(script["pid_file"])
        if "banner" in script:
            self.write_line(script["banner"])
        print("warming up", file=sys.stderr, flush=True)
        if "barrier_files" in script:
            own_file, other_file = map(Path, script["barrier_files"])
            own_file.touch()
            while not other_file.exists():
                time.sleep(0.01)
        for line in sys.stdin:
            message = json.loads(line)
            self.received_messages.append(message)
            if "id" in message and not script.get("unresponsive"):
                self.handle_request(message["id"], message["method"], message.get("params", {}))
        if script.get("ignore_shutdown"):
            time.sleep(600)

    def handle_request(self, request_id, method, params):
        has_tools = not self.script.get("no_tools")
        if method == "initialize":
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {"listChanged": True}} if has_tools else {},
                "serverInfo": {"name": "fake", "version": "1"},
            }
            self.send_message(id=request_id, result=result)
        elif method == "tools/list" and has_tools:
            self.send_message(id=request_id, result=self.build_page(params.get("cursor")))
        elif method == "tools/call":
            threading.Thread(target=self.call_tool, args=(request_id, params), daemon=True).start()
        elif self.script.get("legacy_only"):
            sys.exit("expected an initialize request")
        else:
            self.send_message(id=request_id, error={"code": -32601, "message": "Method not found"})

    def build_page(self, cursor):
        if cursor_mode := self.script.get("cursor"):
            return {"tools": [], "nextCursor": "again" if cursor_mode == "same" else f"{cursor}+"}
        tools = self.script.get("tools", DEFAULT_TOOLS)
        if isinstance(tools, int):
            tools = [f"tool_{index}" for index in range(tools)]
        start = int(cursor or 0)
        end = start + self.script.get("page_size", len(tools))
        defaults = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
        definitions = [
            {"name": tool, **defaults} if isinstance(tool, str) else tool
            for tool in tools[start:end]
        ]
        return {"tools": definitions, **({"nextCursor": str(end)} if end < len(tools) else {})}

    def call_tool(self, request_id, params):
        name, arguments = params["name"], params.get("arguments", {})
        value = {"name": name, "arguments": arguments}
        match name:
            case "reply":  # the arguments are the result
                self.send_message(id=request_id, result=arguments)
                return
            case "raw":  # write `line`, with the request's id in place of ID
                self.write_line(arguments["line"].replace("ID", str(request_id)))
                return
            case "die":
                print("out of memory", os.environ.get("API_KEY", ""), file=sys.stderr, flush=True)
                os._exit(7)
            case "flood":  # the id comes last, after `bytes` bytes of text
                content = [{"type": "text", "text": "x" * arguments["bytes"]}]
                self.send_message(result={"content": content}, id=request_id)
                return
            case "wait":  # report progress, also for an unknown token, and never respond
                for token in ("unknown", params.get("_meta", {}).get("progressToken", "none")):
                    progress = {"progressToken": token, "progress": 1, **arguments}
                    self.send_message(method="notifications/progress", params=progress)
                return
            case "steps":  # report progress, then respond
                progress = {"progressToken": params["_meta"]["progressToken"], "progress": 1}
                self.send_message(method="notifications/progress", params={**progress, "total": 2})
            case "change":  # update the script, and notify three times
                self.script |= arguments
                for _ in range(3):
                    self.send_message(method="notifications/tools/list_changed")
            case "meet":  # report whether a concurrent call arrives within `seconds`
                try:
                    self.barrier.wait(arguments["seconds"])
                    value = "together"
                except threading.BrokenBarrierError:
                    value = "alone"
            case "seen":
                value = self.received_messages
            case "env":
                value = dict(os.environ)
        content = [{"type": "text", "text": json.dumps(value)}]
        self.send_message(id=request_id, result={"content": content})


if __name__ == "__main__":
    FakeMcpServer(json.loads(sys.argv[1])).serve_requests()
