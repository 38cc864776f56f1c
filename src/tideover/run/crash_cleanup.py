"""Closes a run whose tideover was killed.

For the length of a run, a shell waits on a pipe that tideover and its keepers hold open. A run that closes itself
dismisses the shell. Otherwise the pipe ends when tideover is gone and the keepers have ended the agent's processes.
Nothing changes the files any more, so the shell starts this module, which saves them and books the run as ``lost``.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from tideover import config
from tideover.budgets import CONTROL_WAIT
from tideover.errors import TideoverError, UnavailableError
from tideover.records import LOST, Ending, Grant, LeaseRequest, RunRecord
from tideover.run import on_end, output
from tideover.run.closing import book_later
from tideover.run.connection import control_only
from tideover.run.files import MAX_SAVE, RunFiles
from tideover.run.job import Job
from tideover.run.stop_signal import StopSignal

# The details hold the lease's secrets. They stay off every command line, as read and printf are part of the shell.
_WAIT_THEN_CLOSE = 'read -r details && ! read -r _ && printf "%s" "$details" | exec "$0" -P -m "$1"'


class Details(msgspec.Struct):
    """All that the standby needs to know of a run."""

    job: Job
    request: LeaseRequest
    grant: Grant
    transcript: str
    on_end: str | None


class Standby:
    def __init__(self, shell: asyncio.subprocess.Process, pipe: int) -> None:
        self.pipe = pipe
        """The end that must stay open in every keeper."""
        self._shell = shell

    @classmethod
    async def start(cls, details: Details) -> "Standby":
        far, near = os.pipe()
        try:
            shell = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WAIT_THEN_CLOSE, sys.executable, __name__),
                stdin=far,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            os.close(near)
            raise
        finally:
            os.close(far)
        # Unlike msgspec, json can write a path that is not UTF-8.
        with contextlib.suppress(BrokenPipeError), os.fdopen(near, "w", closefd=False) as pipe:
            print(json.dumps(msgspec.to_builtins(details)), file=pipe)
        return cls(shell, near)

    async def dismiss(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._shell.kill()
        await self._shell.wait()
        os.close(self.pipe)


async def _close(details: Details) -> None:
    job, ending = details.job, Ending.of(LOST)
    files = await RunFiles.reopen(job, details.grant.id)
    ending.notes += await files.save(ending, details.request.title, MAX_SAVE)
    record = await _book(details, ending)
    if job.output:
        output.write(Path(job.output), record, Path(details.transcript) if details.transcript else None, files.patch)
    if details.on_end:
        await on_end.notify(details.on_end, record, files.directory, StopSignal(), lambda warning: None)


async def _book(details: Details, ending: Ending) -> RunRecord:
    """Raises ``TideoverError`` if the run has been resumed meanwhile."""
    try:
        async with (
            asyncio.timeout(CONTROL_WAIT),
            control_only(config.load(details.job.config), details.job.proxy) as control,
        ):
            return await control.finish(details.grant.harness_key, ending)
    except (UnavailableError, TimeoutError):
        return book_later(details.request, details.grant, ending, secrets=[])


if __name__ == "__main__":
    with contextlib.suppress(TideoverError):
        asyncio.run(_close(msgspec.convert(json.load(sys.stdin), Details)))
