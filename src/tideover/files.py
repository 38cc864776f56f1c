"""The one way to write a file that must survive a crash, and to wait for a lock on the event loop."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from filelock import lock_descriptor

from tideover.budgets import LOCK_POLL


def write_atomic(path: Path, data: bytes, mode: int = 0o600) -> None:
    """After a kill or a power cut, ``path`` holds its old content or all of ``data``. Raises ``OSError``."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # the new name is on disk only once its folder is
    finally:
        os.close(folder)


async def take_lock(path: Path, while_busy: Callable[[], object] = lambda: None) -> int:
    """Return a descriptor that holds the lock until it is closed, also in a child that inherits it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not lock_descriptor(descriptor, blocking=False):
            while_busy()
            await asyncio.sleep(LOCK_POLL)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.asynccontextmanager
async def locked(path: Path, while_busy: Callable[[], object] = lambda: None) -> AsyncIterator[None]:
    descriptor = await take_lock(path, while_busy)
    try:
        yield
    finally:
        os.close(descriptor)
