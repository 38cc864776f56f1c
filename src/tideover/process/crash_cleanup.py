"""Runs a module after tideover has been killed.

A shell waits on a pipe that tideover and its reapers hold open. The pipe ends when tideover is gone and the reapers
have ended the agent's processes. Nothing changes the files any more, so the shell then starts the module.
"""

import contextlib
import os
import re
import subprocess
import sys

from tideover import config
from tideover.process import spawn

# The details hold secrets. They stay off every command line, as read and printf are part of the shell, and out of the
# environment, as the variables are unset first. A line that was cut short makes read fail, so it does not count.
_WAIT_THEN_RUN = """
unset line details
while IFS= read -r line; do details=$line; done
[ "${details+given}" ] && printf %b "$details" | "$0" -P -m "$1"
"""
_NEEDS_ESCAPE = re.compile(rb"[^ -~]|\\")
_PATH_VARIABLES = ("TIDEOVER_HOME", "TIDEOVER_CONFIG")


class CrashCleanup:
    def __init__(self, shell: subprocess.Popen[bytes], pipe: int) -> None:
        self.pipe = pipe
        """The end that must stay open in every reaper."""
        self._shell: subprocess.Popen[bytes] | None = shell

    @classmethod
    async def start(cls, module: str, details: bytes, *, lock: int | None = None) -> "CrashCleanup":
        """``module`` gets the details on its standard input. The descriptor ``lock`` stays open until it ends."""
        paths = {name: str(config.absolute(path)) for name in _PATH_VARIABLES if (path := os.environ.get(name))}
        command = ["/bin/sh", "-c", _WAIT_THEN_RUN, sys.executable, module]
        cleanup = cls(*spawn.on_a_pipe(command, env=os.environ | paths, pass_fds=[] if lock is None else [lock]))
        cleanup.update(details)
        return cleanup

    def update(self, details: bytes) -> None:
        """Replace the details. Beyond what a pipe holds, some 64 KiB, this waits for the shell to read them."""
        if self._shell is not None:
            line = _NEEDS_ESCAPE.sub(lambda found: b"\\0%03o" % found[0][0], details)
            with contextlib.suppress(BrokenPipeError), open(self.pipe, "wb", closefd=False) as pipe:
                pipe.write(line + b"\n")

    async def dismiss(self) -> None:
        """The module will not run. After ``hand_over``, this does nothing."""
        shell, self._shell = self._shell, None
        if shell is not None:
            shell.kill()
            os.close(self.pipe)
            await spawn.end(shell)

    def hand_over(self) -> None:
        """Leave the module to run once we have exited."""
        self._shell = None
