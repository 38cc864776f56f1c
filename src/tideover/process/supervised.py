"""Starts a command under a keeper, and ends it."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys
import time
from pathlib import Path

from tideover.budgets import KEEPER_LAG, KILL_WAIT, TERM_GRACE
from tideover.process import descendants, reaper, spawn


class SupervisedProcess:
    """``process`` is the keeper. It has the command's standard streams, and exits with the command's status."""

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
    ) -> "SupervisedProcess":
        """``deadline`` is in Unix time. The keeper holds the descriptor ``held`` open for as long as it lives.

        A ``piped`` command gets a session of its own, where the terminal's signals do not reach it.
        Any other shares our standard streams, unless it is given a ``stdin``.
        """
        far, near = os.pipe()
        mark, stream = secrets.token_hex(16), spawn.PIPE if piped else None
        arguments = [far, -1 if held is None else held, deadline - time.time(), KEEPER_LAG, *command]
        try:
            process = await spawn.start(
                [sys.executable, "-P", reaper.__file__, *map(str, arguments)],
                env={**env, reaper.MARK: mark},
                directory=directory,
                stdin=stream if stdin is None else stdin,
                stdout=stream,
                stderr=stream,
                pass_fds=[far] if held is None else [far, held],
                own_session=piped,
            )
        except BaseException:
            os.close(near)
            raise
        finally:
            os.close(far)
        return cls(process, near, mark)

    def move_deadline(self, seconds_left: float) -> None:
        self._tell(f"deadline {seconds_left}")

    def stop(self, first: int = signal.SIGTERM) -> None:
        """Have the keeper send ``first`` to the command and all its descendants, and soon after SIGKILL."""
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
        if status is None or status < 0:  # somebody stopped or killed the keeper itself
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
