"""Starts a command under a reaper, and ends it."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
import time
from pathlib import Path

from tideover.budgets import KEEPER_LAG, KILL_WAIT, TERM_GRACE
from tideover.process import descendants, landlock, reaper, seatbelt, spawn
from tideover.process.guard import Guard


class SupervisedProcess:
    """``process`` is the reaper. It has the command's standard streams, and exits with the command's status."""

    def __init__(self, process: spawn.Child, lifeline: int, mark: str) -> None:
        self.process = process
        self._lifeline: int | None = lifeline
        self._mark = mark

    @classmethod
    async def start(
        cls,
        command: list[str],
        env: dict[str, str],
        directory: Path,
        deadline: float,
        *,
        piped: bool,
        stdin: int | None = None,
        held: int | None = None,
        guard: Guard | None = None,
    ) -> "SupervisedProcess":
        """``deadline`` is in Unix time. The reaper holds the descriptor ``held`` open for as long as it lives.

        A ``piped`` command gets a session of its own, where the terminal's signals do not reach it.
        Any other shares our standard streams, unless it is given a ``stdin``.
        The ``guard`` binds the command and not the reaper, and its variables are set.
        """
        mark, stream = secrets.token_hex(16), spawn.PIPE if piped else None
        with contextlib.ExitStack() as for_the_reaper:
            ruleset = None
            if guard is not None and guard.kind == "landlock":
                ruleset = for_the_reaper.enter_context(landlock.ruleset(guard.allowed))
            elif guard is not None:
                command = [*seatbelt.prefix(guard.allowed, guard.denied), *command]
            far, near = os.pipe()
            for_the_reaper.callback(os.close, far)
            passed = [far, held, ruleset]
            arguments = [*(-1 if each is None else each for each in passed), deadline - time.time(), KEEPER_LAG]
            try:
                process = await spawn.start(
                    [sys.executable, "-P", reaper.__file__, *map(str, arguments), *command],
                    env={**env, **(guard.variables if guard else {}), reaper.MARK: mark},
                    directory=directory,
                    stdin=stream if stdin is None else stdin,
                    stdout=stream,
                    stderr=stream,
                    pass_fds=[each for each in passed if each is not None],
                    own_session=piped,
                )
            except BaseException:
                os.close(near)
                raise
        return cls(process, near, mark)

    def has_child_run(self) -> bool:
        """Whether a live descendant is a tideover with a lease of its own."""
        return self.process.returncode is None and descendants.has_run_below(self.process.pid)

    def move_deadline(self, seconds_left: float) -> None:
        self._tell(f"deadline {seconds_left}")

    def stop(self, first: int = signal.SIGTERM) -> None:
        """Have the reaper send ``first`` to the command and all its descendants, and soon after SIGKILL."""
        self._tell(f"signal {first:d}")
        if self._lifeline is not None:
            os.close(self._lifeline)
            self._lifeline = None

    async def end(self, first: int = signal.SIGTERM) -> int:
        """Stop the command, wait until all its descendants are gone, and return its exit status."""
        self.stop(first)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TERM_GRACE + KILL_WAIT):
                await self.process.wait()
        status = self.process.returncode
        if status is None or status < 0:  # somebody stopped or killed the reaper itself
            await asyncio.to_thread(descendants.kill_marked, self._mark)
            status = await self.process.wait()
        return reaper.shell_status(status)

    @property
    def ended(self) -> bool:
        return self._lifeline is None and self.process.returncode is not None

    def _tell(self, line: str) -> None:
        if self._lifeline is not None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._lifeline, f"{line}\n".encode())
