"""Keeps the machine from going to sleep."""

import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from tideover.process.spawn import PIPE, spawn

# Each holds for as long as cat does, which reads a pipe from us. Only a systemd that can ask for a password knows the
# option against it.
_MACOS = "exec caffeinate -i cat"
_LINUX = """
systemd-inhibit --no-ask-password --version && set -- --no-ask-password
exec systemd-inhibit "$@" --what=idle:sleep --who=tideover --why="A run is at work" cat
"""


@contextlib.asynccontextmanager
async def stay_awake() -> AsyncIterator[None]:
    """Hold for the length of the block, or until we are killed. A missing or refusing inhibitor is no error."""
    async with contextlib.AsyncExitStack() as stack:
        with contextlib.suppress(OSError):
            script = _MACOS if sys.platform == "darwin" else _LINUX
            await stack.enter_async_context(spawn(["/bin/sh", "-c", script], directory=Path("/"), stdin=PIPE))
        yield
