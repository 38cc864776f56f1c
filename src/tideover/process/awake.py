"""Keeps the machine from going to sleep."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator

from tideover.process import spawn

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
            inhibitor, pipe = spawn.on_a_pipe(["/bin/sh", "-c", _MACOS if sys.platform == "darwin" else _LINUX])
            stack.push_async_callback(spawn.end, inhibitor)
            stack.callback(os.close, pipe)
        yield
