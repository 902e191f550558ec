"""Exclusive file locks. The kernel releases a lock when the process that holds it exits.

Each function creates the lock file and its parent directories, and never deletes the file.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from filelock import AsyncFileLock, FileLock, Timeout


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Block the thread until the lock is acquired."""
    with FileLock(path):
        yield


@asynccontextmanager
async def hold_lock_async(path: Path) -> AsyncIterator[None]:
    """Wait for the lock without blocking the event loop."""
    async with AsyncFileLock(path):
        yield


@asynccontextmanager
async def hold_cache_lock(path: Path) -> AsyncIterator[None]:
    """`hold_lock_async`, and set the file's mtime, which `prune` reads as the cache's last use."""
    async with hold_lock_async(path):
        path.touch()
        yield


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired, without waiting for it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=False, thread_local=False))
        except Timeout:
            is_acquired = False
        else:
            is_acquired = True
        yield is_acquired
