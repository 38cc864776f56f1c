"""The one way in which a run ends: end every process, save the work, book the ending, report it.

Every step can be repeated. The run calls ``finish`` on every path, and so does ``after_crash`` if tideover was killed,
even in the middle of finishing. What could not be done is in the record's notes.
"""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tideover.budgets import CONTROL_WAIT, FINISH_BY, KIB, MINUTE, SAVE_BY, SAVE_FIRST_BY
from tideover.deadline import Deadline, race
from tideover.errors import TideoverError
from tideover.lease_messages import Grant, LeaseRequest
from tideover.leases import unbooked
from tideover.ledger import deferred, secrets
from tideover.records import Ending, RunError, RunRecord, Work
from tideover.run import on_end, output, swap
from tideover.run.lease_client import unexpected
from tideover.run.listener import ProgressListener
from tideover.run.state import Phase
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.verdicts import Cause, Outcome, exit_status
from tideover.workspace.workspace import GitError, Saved, Workspace

log = logging.getLogger("tideover")

T = TypeVar("T")
MAX_SAVE = 5 * MINUTE
_DIFF_KEPT = 256 * KIB


class Closing(msgspec.Struct, kw_only=True):
    """What ``finish`` needs besides the saved state. It holds secrets, so it is never written to disk."""

    run_id: str
    proxy: str | None = None
    on_end: str | None = None
    lock: int | None = None
    request: LeaseRequest | None = None
    grant: Grant | None = None
    """With ``request``, from when the lease is open."""
    secrets: list[str] = []
    is_new: bool = True
    children: list[str] = []
    """A batch's tasks that may be at work."""
    ending: Ending | None = None
    """The bare ending, in case the state could not be saved."""


@dataclass(kw_only=True)
class Finisher:
    """The process that finishes a run. Each step has its share of 5 s, from the deadline or from a stop."""

    deadline: Deadline
    stop_signal: StopSignal
    listener: ProgressListener
    end_processes: Callable[[Ending], Awaitable[object]]
    book: Callable[[Ending], Awaitable[RunRecord]]
    """It may keep trying for ever."""
    let_go: Callable[[bool], Awaitable[None]]
    """Called when nothing more will touch the run's files. It is told whether they are all saved."""
    grace: float = 0

    def left(self, share: float) -> float:
        starts = [self.deadline, *filter(None, [self.stop_signal.at])]
        return min(start.left() for start in starts) + self.grace + share

    async def within(self, share: float, step: Callable[[float], Awaitable[T]]) -> T:
        """Give a step the seconds that are left of its share. If a stop shortens them, the step begins again."""
        signal = self.stop_signal
        if signal.reason is None and (result := await race(step(self.left(share)), signal.wait())) is not None:
            return result
        return await step(self.left(share))


async def finish(closing: Closing, store: Store | None, ending: Ending, by: Finisher) -> RunRecord:
    """``store`` is ``None`` for a run that keeps nothing on disk."""
    if (late := -by.left(0)) > SAVE_FIRST_BY:  # we were suspended or asleep, and the work is worth a few seconds more
        by.grace = late
    workspace = Workspace(store.place) if store and store.spec.directory is not None else None
    _remember(store, Phase.FINISHING, ending)
    save = partial(_save, closing, store, workspace, ending)
    if by.stop_signal.signal is not None and store and not store.set_aside.exists():
        await save(by.left(SAVE_FIRST_BY))  # SIGKILL may be on its way. What is written meanwhile is saved below.
    await by.end_processes(ending)
    saved, work, is_listed = await by.within(SAVE_BY, save)
    ending = _complete(ending, store, saved, work)
    patch = await by.within(SAVE_BY, partial(output.gather, store, workspace, ending, closing.secrets))
    record = await by.within(FINISH_BY, partial(_book, closing, ending, by))
    if store is None:
        return record
    output.write(store, workspace, record, patch if workspace else None, closing.secrets)
    if store.state.scratch:
        shutil.rmtree(store.state.scratch, ignore_errors=True)
    _remember(store, Phase.DONE, ending)
    await by.let_go(saved.is_whole and is_listed and patch is not None)
    by.listener.ended(record)
    if closing.on_end:
        folder = workspace.directory if workspace else Path(record.origin or "/")
        await on_end.notify(closing.on_end, record, folder, by.stop_signal, by.listener.warn)
    return record


async def discard(store: Store, *, is_new: bool) -> None:
    """The end of a run that was refused or killed before its lease opened."""
    if store.spec.directory is not None:
        await Workspace(store.place).discard()
    for folder in filter(None, [store.state.scratch, store.folder if is_new else None]):
        shutil.rmtree(folder, ignore_errors=True)


async def files_so_far(workspace: Workspace) -> Work:
    """Raises ``GitError`` or ``OSError``."""
    changes = await workspace.changes()
    diff = await workspace.diff(_DIFF_KEPT) if changes else ""
    return Work(changes=changes, diff=diff, checkpoints=workspace.checkpoints)


def with_dialogue(work: Work, store: Store) -> Work:
    state = store.state
    if not store.spec.prompts:
        return work
    return replace(work, exchanges=store.dialogue.exchanges(), sessions=state.sessions, check=state.check)


def _remember(store: Store | None, phase: Phase, ending: Ending) -> None:
    if store is not None:
        store.state.phase, store.state.ending = phase, replace(ending, work=None)
        with contextlib.suppress(OSError):  # on a full disk, the ending is still booked
            store.save()


async def _save(
    closing: Closing, store: Store | None, workspace: Workspace | None, ending: Ending, seconds: float
) -> tuple[Saved, Work, bool]:
    """The last is false if there was no time to list the changes, which the clean-up then does."""
    if store is None or workspace is None or closing.request is None:
        return Saved(), Work(), True
    until, task = Deadline(min(seconds, MAX_SAVE)), closing.request.title
    try:
        ending.notes += swap.restore(store.set_aside)
        completed, answer = ending.outcome is Outcome.COMPLETED, secrets.storable(ending.answer or "", closing.secrets)
        saved = await workspace.save(completed=completed, task=task, answer=answer, within=until.left())
    except Exception as error:
        log.exception("This is a fault in tideover.")  # the processes must be ended and the run booked all the same
        problem = f"{unexpected(error).message}. The files are in {workspace.directory}."
        return Saved(problem=problem), Work(changes_known=False), True
    if not saved.is_whole:
        return saved, Work(changes_known=False), False
    try:
        async with asyncio.timeout(until.left()):
            return saved, await files_so_far(workspace), True
    except (GitError, OSError) as error:
        return saved, Work(changes_known=False), not isinstance(error, TimeoutError)


def _complete(ending: Ending, store: Store | None, saved: Saved, work: Work) -> Ending:
    """Add what the state and the saving know. Work that is not on its branch is not done."""
    if store is None or store.spec.directory is None:
        return ending
    problem = saved.problem or (None if saved.is_whole else "Time ran out before all was saved; the rest is saved now.")
    ending = replace(ending, salvage=saved.ref, notes=[*ending.notes, *saved.notes], work=with_dialogue(work, store))
    ending.check, ending.denied_tools = store.state.check, store.state.denied_tools
    ending.unsent_follow_ups = store.dialogue.unsent()
    if problem and store.spec.in_worktree and ending.outcome is Outcome.COMPLETED:
        ending.outcome, ending.error, ending.exit_status = Outcome.FAILED, RunError(Cause.NOT_SAVED, problem), None
    elif saved.problem and store.spec.in_worktree and ending.error:
        ending.error = replace(ending.error, cause=Cause.NOT_SAVED, message=f"{ending.error.message} {problem}")
    elif problem:
        ending.notes.append(problem)
    return ending


async def _book(closing: Closing, ending: Ending, by: Finisher, seconds: float) -> RunRecord:
    request, grant, signal = closing.request, closing.grant, by.stop_signal.signal
    assert request is not None and grant is not None
    if signal or (ending.exit_status is None and ending.outcome is not Outcome.LOST):
        ending.exit_status = exit_status(ending.outcome, signal)
    ending = secrets.storable_struct(ending, closing.secrets)
    try:
        async with asyncio.timeout(min(seconds, CONTROL_WAIT)):
            record = await by.book(ending)
    except TimeoutError:
        then = "The ending is booked later"
        try:
            deferred.defer(grant.id, grant.harness_key, ending)
        except OSError as error:
            then = f"The ending could not be kept for later: {error.strerror}"
        ending.notes.append(f"The ledger was out of reach, so the totals are unknown. {then}.")
        return unbooked.record(request, grant, ending)
    except TideoverError as error:
        ending.notes.append(f"This ending is not booked, and its totals are unknown: {error}.")
        record = unbooked.record(request, grant, ending)
    deferred.release(grant.harness_key)
    return record
