"""Run test code on a small, real tmpfs. Bubblewrap mounts it, so root is not required."""

import asyncio
import errno
import inspect
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).parents[2]
TMPFS_BYTES = 16 * 2**20


def build_tmpfs_command(mount_point):
    """Return a command prefix that mounts a private tmpfs at `mount_point`.

    The process has no capabilities, so file permissions apply to it even if it runs as root.
    """
    if not shutil.which("bwrap"):
        pytest.skip("Mounting a tmpfs requires bubblewrap")
    mount_point.mkdir(parents=True, exist_ok=True)
    return [
        *("bwrap", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"),
        *("--dev-bind", "/", "/", "--size", str(TMPFS_BYTES), "--tmpfs", str(mount_point), "--"),
    ]


def run_on_tmpfs(mount_point, function, *args):
    """Return `function(mount_point, *args)`, called in a child process that sees the tmpfs.

    `function` is a module-level function, sync or async. `args` and the result are pickled.
    """
    import_path = filter(None, [str(PROJECT_ROOT), os.environ.get("PYTHONPATH")])
    process = subprocess.run(
        [*build_tmpfs_command(mount_point), sys.executable, "-m", __name__],
        input=pickle.dumps((function, mount_point, *args)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(import_path)},
    )
    assert process.returncode == 0, os.fsdecode(process.stderr)
    return pickle.loads(process.stdout)


@contextmanager
def fill_disk(mount_point, free_bytes=0):
    """Leave only `free_bytes` of the tmpfs free for the duration of the block."""
    assert shutil.disk_usage(mount_point).total == TMPFS_BYTES, "Call this inside run_on_tmpfs"
    filler = mount_point / "filler"
    with filler.open("wb", buffering=0) as file:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
            while True:
                file.write(bytes(2**20))
        file.truncate(file.tell() - free_bytes)
    try:
        yield
    finally:
        filler.unlink()


def call_pickled_function():
    function, *args = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as result_stream:
        os.dup2(2, 1)  # keeps the function's own output out of the pickled result
        result = function(*args)
        pickle.dump(asyncio.run(result) if inspect.iscoroutine(result) else result, result_stream)


if __name__ == "__main__":
    call_pickled_function()
