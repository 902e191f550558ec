"""Replaces `bash` or `rg` in an external agent, and forwards the invocation to patchloop.

It runs as a script, once per command and without site-packages, so it uses only the standard
library.
"""

import json
import os
import sys
from http.client import HTTPConnection, HTTPException

_EXIT_INTERRUPTED = 130


def forward_command(config_path: str, program: str, *arguments: str) -> int:
    with open(config_path) as config_file:  # noqa: PTH123
        config = json.load(config_file)
    command = {
        "cwd": os.getcwd(),  # noqa: PTH109
        "arguments": arguments,
        "session_id": os.environ.get(config["session_variable"]),
    }
    connection = HTTPConnection("127.0.0.1", config["port"])
    try:
        connection.request(
            "POST", f"/{program}", json.dumps(command), {"x-api-key": config["token"]}
        )
        response = connection.getresponse()
        if response.status != 200:
            return _EXIT_INTERRUPTED
        result = json.load(response)
    except OSError, HTTPException:
        return _EXIT_INTERRUPTED
    # `patchloop.text` cannot be imported here.
    sys.stdout.buffer.write(result["stdout"].encode(errors="replace"))
    sys.stderr.buffer.write(result["stderr"].encode(errors="replace"))
    return int(result["exit_code"])


if __name__ == "__main__":
    sys.exit(forward_command(*sys.argv[1:]))
