"""The steps that every run goes through, whatever its work: prepare, open the lease, finish.

::

    async with new_run(store, config, stop_signal, listener) as run:
        with stop_signal.cancelling():
            await run.prepare()
            await run.open(request)
        run.ending = await work(run)
    return run.record
"""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tideover.budgets import FINISH_BY, STOP_BOOKING
from tideover.config import Config
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.leases import unbooked
from tideover.ledger import deferred, owners, secrets
from tideover.process.awake import stay_awake
from tideover.process.crash_cleanup import CrashCleanup
from tideover.process.guard import Guard
from tideover.process.supervised import SupervisedProcess
from tideover.records import Ending, RunRecord, Stop, Work
from tideover.run import output, swap
from tideover.run.connection import ProxyConnection, connect, inside_a_run
from tideover.run.events import Checkpointed
from tideover.run.finish import MAX_SAVE, Closing, Finisher, discard, files_so_far, finish, with_dialogue
from tideover.run.lease_client import LeaseClient, unexpected
from tideover.run.listener import ProgressListener
from tideover.run.spec import make_folder
from tideover.run.stop_signal import StoppedError, StopSignal
from tideover.run.store import Store, dump
from tideover.verdicts import WRONG_USAGE, Cause, Outcome
from tideover.workspace.workspace import GitError, Workspace

log = logging.getLogger("tideover")

CANCELLED = Stop(Outcome.STOPPED, Cause.STOPPED, "Stopped by its caller.")


class Run:
    """One run under one lease. The work sets ``ending``, and finds ``record`` after the run has finished."""

    connection: ProxyConnection
    lease: LeaseClient
    record: RunRecord
    workspace: Workspace
    scratch: Path
    """A private folder that lasts as long as the run."""

    def __init__(
        self,
        store: Store,
        config: Config,
        stop_signal: StopSignal,
        listener: ProgressListener,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.store = store
        self.config = config
        self.stop_signal = stop_signal
        self.listener = listener
        self.ending: Ending | None = None
        self.has_foreign_files = False
        """Another machine's patch is applied. If the lease never opens, that is taken back."""
        self.end_work: Callable[[Ending], Awaitable[None]] | None = None
        """Ends the work's processes in its own way, and adds to the ending what is known only then."""
        self._closing = Closing(run_id=store.state.id, secrets=config.secrets())
        self._stack = stack
        self._cleanup: CrashCleanup | None = None
        self._processes: list[SupervisedProcess] = []
        self._files: Work = Work()
        self._noted: set[str] = set()

    @property
    def directory(self) -> Path:
        """Where the work is done."""
        return self.workspace.directory

    @property
    def request(self) -> LeaseRequest:
        """Once the lease is open."""
        assert self._closing.request is not None
        return self._closing.request

    async def take(self, amend: Callable[[Store], None] | None = None) -> None:
        """Lock a stored run, and load it anew: a clean-up may have had it until now."""
        await self._lock()
        self.store, self._closing.is_new = Store.load(self.store.state.id), False
        if amend is not None:
            amend(self.store)

    async def connect(self, connection: ProxyConnection | None = None) -> None:
        """Check what was asked for, and reach the proxy."""
        spec = self.store.spec
        spec.check()
        if spec.output:
            make_folder(Path(spec.output), "give another --output")
        own = connect(self.config, spec.proxy, self._proxy_failed)
        self.connection = connection or await self._stack.enter_async_context(own)

    async def prepare(self) -> None:
        """Make or find the folder to work in, and take its checkpoint. A batch has no such folder."""
        store, closing = self.store, self._closing
        if closing.lock is None:
            await self._lock()
        if store.state.scratch:  # after a power cut
            shutil.rmtree(store.state.scratch, ignore_errors=True)
        self.scratch = Path(
            self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tideover-", ignore_cleanup_errors=True))
        )
        store.state.scratch = str(self.scratch)
        if store.spec.directory is not None:
            store.state.place, self.workspace = store.place, Workspace(store.place)
        if closing.is_new:
            self._save_or_refuse()
        # The config file's command is for the runs that the user starts, and not for each of their children.
        default = None if inside_a_run() else self.config.on_end
        closing.proxy, closing.on_end = store.spec.proxy, default if store.spec.on_end is None else store.spec.on_end
        self._cleanup = await CrashCleanup.start("tideover.run.after_crash", dump(closing), lock=closing.lock)
        await self._stack.enter_async_context(stay_awake())
        if store.spec.directory is None:
            return
        for note in swap.restore(store.set_aside):
            self.listener.warn(note)
        await self.workspace.prepare()

    async def open(self, request: LeaseRequest, about: Callable[[float], str] = lambda seconds: "") -> None:
        """Open the lease. From here on, the run is finished however the block is left."""
        closing, store, has_files = self._closing, self.store, self.store.spec.directory is not None
        request = replace(request, id=store.state.id if closing.is_new else None, owner=owners.this_process())
        if has_files:
            request.directory, request.branch = printable(str(self.directory)), self.workspace.branch
            request.origin = request.branch and printable(store.place.origin)
        asked_at, control = time.time(), self.connection.control
        grant = await control.open(request)
        closing.request, closing.grant = request, grant
        self.lease = LeaseClient(control, grant, self.stop_signal, self.listener, took=time.time() - asked_at)
        self.lease.on_extended.append(self._move_reapers)
        self.add_secrets([grant.token])
        self.listener.began(grant, about(grant.lease_seconds))
        await self._stack.enter_async_context(self.lease.following())
        with contextlib.suppress(OSError):
            deferred.reserve(grant.harness_key)
        if not has_files:
            return
        if not closing.is_new:
            self._save_or_refuse()
        if store.spec.output and not store.transcript.exists():
            output.clear(Path(store.spec.output))
        if self.workspace.checkpoints:
            self.report(Work(checkpoints=self.workspace.checkpoints, changes=[] if closing.is_new else None))
        for note in self.workspace.notes:
            self.listener.warn(note)
        if grant.others:
            others = f"run {grant.others[0]} is" if len(grant.others) == 1 else f"runs {', '.join(grant.others)} are"
            self.listener.warn(
                f"warning: {others} working in the same folder, so the changes get mixed. "
                "--worktree gives each run a folder and a branch of its own."
            )

    def add_secrets(self, found: list[str]) -> None:
        """These are blanked in all that the run keeps."""
        self._closing.secrets = sorted({*self._closing.secrets, *found}, key=len, reverse=True)
        if self._cleanup is not None:
            self._cleanup.update(dump(self._closing))

    def outlast(self, children: list[str]) -> None:
        """After a crash, this run is finished once these are."""
        self._closing.children = children
        self.add_secrets([])

    def blank(self, text: str) -> str:
        return secrets.storable(text, self._closing.secrets)

    def report(self, work: Work) -> None:
        self.lease.report(secrets.storable_struct(work, self._closing.secrets))

    def save(self) -> None:
        try:
            self.store.save()
        except OSError as error:
            self._note(f"The run's state could not be saved ({error.strerror}), so a resume may repeat a prompt.")
        self.report(with_dialogue(Work(), self.store))

    async def checkpoint(self, reason: str | None, by: Literal["agent", "check", "setup"] = "agent") -> Checkpointed:
        """Take one, and bring the record and ``--output`` up to date. With no ``reason``, the latest stands."""
        workspace = self.workspace
        try:
            files = await (workspace.checkpoint(reason, by=by) if reason else workspace.fingerprint())
            self._files = await files_so_far(workspace)
        except (GitError, OSError) as error:
            if workspace.checkpoints:
                self._note(f"A checkpoint could not be taken: {error}.")
            return Checkpointed(None, None)
        with contextlib.suppress(OSError):
            self.store.save()  # for the last commands, which a hand-off after a kill must name
        self.report(self._files)
        if self.store.spec.output:
            await self._write_output()
        return Checkpointed(files, self._files.changes)

    async def start(
        self, command: list[str], env: dict[str, str], *, piped: bool = True, guard: Guard | None = None
    ) -> SupervisedProcess:
        """Start a command in the run's folder. It cannot outlive the lease."""
        assert self._cleanup is not None
        ends_at, env = time.time() + self.lease.deadline.left(), env | {"PWD": str(self.directory)}
        process = await SupervisedProcess.start(
            command, env, self.directory, ends_at, piped=piped, held=self._cleanup.pipe, guard=guard
        )
        self._processes = [*(each for each in self._processes if not each.ended), process]
        self._move_reapers()  # the lease may have been extended while it started
        return process

    def has_child_run(self) -> bool:
        return any(process.has_child_run() for process in self._processes)

    async def close(self, error: BaseException | None) -> None:
        closing, is_stored = self._closing, hasattr(self, "scratch")
        if closing.grant is None:
            if self.has_foreign_files:
                with contextlib.suppress(GitError, OSError):
                    await self.workspace.undo()
            if is_stored:
                await discard(self.store, is_new=closing.is_new)
            await self._let_go(True)
            return
        ending = self.ending or Ending.of(self._stop_for(error))
        closing.ending = Ending(outcome=ending.outcome, error=ending.error)
        self.add_secrets([])
        # After a mistake that showed only once the lease was open, the error is all that the user needs to see.
        began = not isinstance(error, TideoverError | StoppedError)
        if isinstance(error, TideoverError):
            ending.exit_status = WRONG_USAGE
        finisher = Finisher(
            deadline=self.lease.deadline,
            stop_signal=self.stop_signal,
            listener=self.listener if began else ProgressListener(),
            end_processes=self._end_processes,
            book=lambda ending: self.lease.finish(ending, min(STOP_BOOKING, finisher.left(FINISH_BY))),
            let_go=self._let_go,
        )
        self.record = await finish(closing, self.store if is_stored else None, ending, finisher)

    async def _lock(self) -> None:
        self._closing.lock = await self.store.lock(self.listener.say)

    async def _let_go(self, all_saved: bool) -> None:
        closing, cleanup = self._closing, self._cleanup
        if cleanup is not None and not all_saved:
            cleanup.update(dump(replace(closing, on_end=None)))
            cleanup.hand_over()
            os.close(cleanup.pipe)  # a Python program may live on for long
        elif cleanup is not None:
            await cleanup.dismiss()
        if closing.lock is not None:
            os.close(closing.lock)
            closing.lock = None

    async def _write_output(self) -> None:
        closing, lease = self._closing, self.lease
        work = with_dialogue(self._files, self.store)
        so_far = Ending(
            outcome=Outcome.RUNNING, answer=self.store.dialogue.answer, work=work, reported=lease.own_usage()
        )
        patch = await output.gather(self.store, self.workspace, so_far, closing.secrets, MAX_SAVE)
        record = unbooked.record(self.request, lease.grant, secrets.storable_struct(so_far, closing.secrets))
        record.turns += lease.status.calls
        if record.max_cost is not None and lease.status.cost_left is not None:
            record.total_cost_usd = record.max_cost - lease.status.cost_left + (record.cost_usd or 0)
        output.write(self.store, self.workspace, record, patch, closing.secrets)

    async def _end_processes(self, ending: Ending) -> None:
        if self.end_work is not None:
            try:
                await self.end_work(ending)
            except Exception:
                log.exception("This is a fault in tideover.")  # the work must be saved all the same
        await asyncio.gather(*(process.end(signal.SIGTERM) for process in self._processes))
        self.lease.timeline.end_all()

    def _save_or_refuse(self) -> None:
        try:
            self.store.save()
        except OSError as error:
            raise TideoverError(f"cannot write to {self.store.folder}: {error.strerror}; make room there") from None

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.lease.note(text)

    def _proxy_failed(self, reason: str) -> None:
        self.stop_signal.request(Stop(Outcome.FAILED, Cause.AGENT_FAILED, reason))

    def _move_reapers(self) -> None:
        for process in self._processes:
            process.move_deadline(self.lease.deadline.left())

    def _stop_for(self, error: BaseException | None) -> Stop:
        if self.stop_signal.reason is not None:
            return self.stop_signal.reason
        if isinstance(error, TideoverError):
            return Stop(Outcome.FAILED, Cause.AGENT_FAILED, str(error))
        return unexpected(error) if isinstance(error, Exception) else CANCELLED


@contextlib.asynccontextmanager
async def new_run(
    store: Store, config: Config, stop_signal: StopSignal, listener: ProgressListener
) -> AsyncIterator[Run]:
    """An exception that leaves the block is raised again, after the run has finished."""
    async with contextlib.AsyncExitStack() as stack:
        run = Run(store, config, stop_signal, listener, stack)
        try:
            yield run
        except BaseException as error:
            await run.close(error)
            raise
        await run.close(None)


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, and the ledger cannot."""
    return name.encode(errors="replace").decode()
