"""The steps that every run goes through, whatever its work: prepare, open the lease, close, report.

::

    async with new_run(job, config, halt, listener) as run:
        with halt.cancelling():
            await run.prepare()
            await run.open(request)
        run.ending = await work(run)
    return run.record
"""

import asyncio
import contextlib
import logging
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property
from pathlib import Path

import msgspec

from tideover.config import Config
from tideover.errors import TideoverError
from tideover.ledger import owners
from tideover.process.supervised import SupervisedProcess
from tideover.records import Ending, LeaseRequest, RunRecord, Stop, new_run_id
from tideover.run import on_end, output
from tideover.run.closing import Closing
from tideover.run.connection import ProxyConnection, connect, inside_a_run
from tideover.run.crash_cleanup import Details, Standby
from tideover.run.files import RunFiles
from tideover.run.job import Job, folder_of, writable
from tideover.run.lease_client import LeaseClient, unexpected
from tideover.run.listener import ProgressListener
from tideover.run.stop_signal import StoppedError, StopSignal
from tideover.verdicts import Cause, Outcome

log = logging.getLogger("tideover")

CANCELLED = Stop(Outcome.STOPPED, Cause.STOPPED, "Stopped by its caller.")


class Run:
    """One run under one lease. The work sets ``ending``, and finds ``record`` after the run has closed."""

    link: ProxyConnection
    lease: LeaseClient
    record: RunRecord

    def __init__(
        self, job: Job, config: Config, halt: StopSignal, listener: ProgressListener, stack: contextlib.AsyncExitStack
    ):
        self.config = config
        self.halt = halt
        self.listener = listener
        self.files: RunFiles | None = None
        self.ending: Ending | None = None
        self.end_work: Callable[[Ending], Awaitable[None]] | None = None
        """Ends the work's processes in its own way, and adds to the ending what is known only then."""
        self._job = job
        self._stack = stack
        self._new_id: str | None = None
        self._request: LeaseRequest | None = None
        self._transcript: Path | None = None
        self._standby: Standby | None = None
        self._processes: list[SupervisedProcess] = []

    @property
    def directory(self) -> Path:
        """Where the work is done."""
        assert self.files is not None
        return self.files.directory

    @cached_property
    def scratch(self) -> Path:
        """A private folder that lasts as long as the run."""
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tideover-")))

    async def prepare(self, *, resume: str | None = None, link: ProxyConnection | None = None) -> None:
        """Check the job, reach the proxy, and make or find the folder to work in."""
        job = self._job
        job.check()
        if job.output:
            writable(Path(job.output), "give another --output")
        self.link = link or await self._stack.enter_async_context(connect(self.config, job.proxy, self._proxy_failed))
        if resume is not None:
            self.files = await RunFiles.reopen(job, resume)
        elif job.directory is not None:
            self._new_id = new_run_id()
            self.files = await RunFiles.create(job, self._new_id)

    async def open(self, request: LeaseRequest, *, about: str = "", transcript: str | None = None) -> None:
        """Open the lease. From here on, the run is closed however the block is left."""
        request = msgspec.structs.replace(request, id=self._new_id, owner=owners.this_process())
        if self.files is not None:
            request.directory = printable(str(self.files.directory))
            if (tree := self.files.worktree) is not None:
                request.branch, request.origin = tree.branch, printable(str(tree.origin))
        asked_at = time.time()
        grant = await self.link.control.open(request)
        self._request = request
        self.lease = LeaseClient(self.link.control, grant, self.halt, self.listener, took=time.time() - asked_at)
        self.lease.on_extended.append(self._move_keepers)
        self.listener.began(grant, about)
        await self._stack.enter_async_context(self.lease.following())
        if self.files is not None:
            self._transcript = None if transcript is None else folder_of(grant.id) / transcript
            details = Details(self._job.without_agent(), request, grant, str(self._transcript or ""), self._on_end())
            self._standby = await Standby.start(details)
        for note in self.files.worktree.notes if self.files and self.files.worktree else ():
            self.listener.warn(note)
        if grant.others:
            others = f"run {grant.others[0]} is" if len(grant.others) == 1 else f"runs {', '.join(grant.others)} are"
            self.listener.warn(
                f"warning: {others} working in the same folder, so the changes get mixed. "
                "--worktree gives each run a folder and a branch of its own."
            )

    async def start(self, command: list[str], env: dict[str, str], *, piped: bool = True) -> SupervisedProcess:
        """Start a command in the run's folder. It cannot outlive the lease."""
        process = await SupervisedProcess.start(
            command,
            env | {"PWD": str(self.directory)},
            self.directory,
            time.time() + self.lease.deadline.left(),
            piped=piped,
            held=None if self._standby is None else self._standby.pipe,
        )
        self._processes = [*(each for each in self._processes if not each.ended), process]
        self._move_keepers()  # the lease may have been extended while it started
        return process

    async def close(self, error: BaseException | None) -> None:
        if self._request is None:
            if self._new_id is not None and self.files is not None and self.files.worktree is not None:
                await self.files.worktree.discard()
            return
        ending = self.ending or Ending.of(self._stop_for(error))
        # After a mistake that showed only once the lease was open, there is no work to save or report.
        began = not isinstance(error, TideoverError | StoppedError) or bool(self._processes)
        closing = Closing(self.lease, self.halt, self._request, self.files if began else None, self.config.secrets())
        self.record = await closing.close(ending, lambda: self._end_processes(ending))
        if self._standby is not None:
            await self._standby.dismiss()
        if self.files is None:
            return
        if self._job.output:
            output.write(Path(self._job.output), self.record, self._transcript, self.files.patch)
        if began:
            self.listener.ended(self.record)
        if command := self._on_end():
            await on_end.notify(command, self.record, self.directory, self.halt, self.listener.warn)

    async def _end_processes(self, ending: Ending) -> None:
        if self.end_work is not None:
            try:
                await self.end_work(ending)
            except Exception:
                log.exception("This is a fault in tideover.")  # the work must be saved all the same
        await asyncio.gather(*(process.end(signal.SIGTERM) for process in self._processes))

    def _proxy_failed(self, reason: str) -> None:
        self.halt.request(Stop(Outcome.FAILED, Cause.AGENT_FAILED, reason))

    def _move_keepers(self) -> None:
        for process in self._processes:
            process.move_deadline(self.lease.deadline.left())

    def _on_end(self) -> str | None:
        """The config file's command is for the runs that the user starts, and not for each of their children."""
        if self._job.on_end is not None or inside_a_run():
            return self._job.on_end
        return self.config.on_end

    def _stop_for(self, error: BaseException | None) -> Stop:
        if self.halt.stop is not None:
            return self.halt.stop
        if isinstance(error, TideoverError):
            return Stop(Outcome.FAILED, Cause.AGENT_FAILED, str(error))
        return unexpected(error) if isinstance(error, Exception) else CANCELLED


@contextlib.asynccontextmanager
async def new_run(job: Job, config: Config, halt: StopSignal, listener: ProgressListener) -> AsyncIterator[Run]:
    """An exception that leaves the block is raised again, after the run has closed."""
    async with contextlib.AsyncExitStack() as stack:
        run = Run(job, config, halt, listener, stack)
        try:
            yield run
        except BaseException as error:
            await run.close(error)
            raise
        await run.close(None)


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, and the ledger cannot."""
    return name.encode(errors="replace").decode()
