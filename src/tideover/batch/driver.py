"""Starts each task's run when ``schedule`` says so, and passes the user's orders on to the runs that are at work."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tideover.batch import branches, schedule, worktrees
from tideover.batch.schedule import Start, Wait, Waiting
from tideover.batch.state import UNFINISHED, BatchState
from tideover.batch.tasks import Tasks, spec_for
from tideover.budgets import SYNC, format_duration, format_instant
from tideover.errors import TideoverError
from tideover.files import write_atomic
from tideover.lease_messages import Grant, LeaseStatus, Report
from tideover.leases.steering import Extension, Message, Order, StopRequest
from tideover.ledger.leases import STOP_ASKED
from tideover.records import SPENT, Booking, Ending, Mark, RunRecord, Stop, Work
from tideover.run import output
from tideover.run.lifecycle import Run
from tideover.run.listener import ProgressListener
from tideover.run.resume import Amendments
from tideover.run.stop_signal import StoppedError, StopSignal
from tideover.verdicts import Cause, Outcome
from tideover.workspace.git import GitError

log = logging.getLogger("tideover")

_CAPPED = Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, "The batch's cap is reached.")


@dataclass
class _Turn(ProgressListener):
    """A task that is at work. As its run's listener, it shows that run's progress as the batch's."""

    driver: "Driver"
    task: Waiting
    stop_signal: StopSignal
    lease_seconds: float
    """The batch's, as far as this task has had its part of any extension."""
    told: int
    run: str | None = None

    def began(self, grant: Grant, about: str = "") -> None:
        self.run = grant.id
        self.driver.task_began(self, about)

    def started(self, run_id: str) -> None:
        self.driver.parent.listener.started(run_id if self.driver.amendments else self.driver.batch.id)

    def say(self, text: str) -> None:
        if text not in self.driver.said:
            self.driver.said.add(text)
            self.driver.parent.listener.say(text)

    def warn(self, text: str) -> None:
        if text not in self.driver.said:
            self.driver.said.add(text)
            self.driver.parent.listener.warn(text)

    def attempt(self, booking: Booking) -> None:
        if self.driver.batch.plan.jobs == 1:
            self.driver.parent.listener.attempt(booking)

    def mark(self, mark: Mark) -> None:
        if self.driver.batch.plan.jobs == 1:
            self.driver.parent.listener.mark(mark)


class Driver:
    """``amendments`` are for a task that the user has resumed by its own id."""

    def __init__(self, batch: BatchState, parent: Run, amendments: Amendments | None = None) -> None:
        self.batch, self.parent, self.amendments = batch, parent, amendments
        self.records: dict[int, RunRecord] = {}
        """Of the tasks that have had a turn under this lease."""
        self.said: set[str] = set()
        self._lease, self._limits = parent.lease, parent.store.state.limits
        self._tasks = Tasks(batch, parent)
        self._waiting: dict[int, Waiting] = {}
        self._at_work: dict[asyncio.Task[None], _Turn] = {}
        self._agents = {number: spec_for(batch, number).agents for number in batch.tasks}

    async def drive(self, numbers: Sequence[int]) -> Ending:
        """Raises ``TideoverError`` if the first of these tasks is refused."""
        lease = self._lease
        lease.heard, lease.on_status, lease.writes_up = self.parent.store.state.queue.heard, self._hear, True
        for number, task in self.batch.tasks.items():
            if task.outcome is Outcome.RUNNING:
                await self._tasks.settle(number, lease.note)
                numbers = [each for each in numbers if each != number or task.outcome in UNFINISHED]
        self._waiting = {number: Waiting(number) for number in numbers}
        self.parent.report(Work(tasks=self.batch.for_the_record()))
        try:
            await self._take_turns()
        finally:
            for running in self._at_work:
                running.cancel()
            await asyncio.gather(*self._at_work, return_exceptions=True)
        if self.parent.stop_signal.reason is None:
            await worktrees.remove_spare(self.batch, lease.note)
            self.batch.save_shared()
        return await self._ending()

    def task_began(self, turn: _Turn, about: str) -> None:
        number, task = turn.task.number, self.batch.tasks[turn.task.number]
        task.run, task.outcome, task.heard = turn.run, Outcome.RUNNING, turn.told
        self.batch.save_task(number)
        self.parent.outlast([each.run for each in self._at_work.values() if each.run])
        self.parent.report(Work(tasks=self.batch.for_the_record()))
        self._show(number, f"{self.batch.plan.tasks[number].title} (run {turn.run}). {about}")

    async def _take_turns(self) -> None:
        lease, jobs, shown = self._lease, self.batch.plan.jobs, None
        reserve = schedule.reserve_for(len(self._waiting), jobs, lease.deadline.left())
        stopped = asyncio.ensure_future(self.parent.stop_signal.wait())
        try:
            while True:
                now, step = time.time(), None
                if len(self._at_work) < jobs and self._stop() is None:
                    waiting = [self._with_limits(task) for task in self._waiting.values()]
                    deadline = now + lease.deadline.left()
                    step = schedule.choose(waiting, now=now, deadline=deadline, jobs=jobs, reserve=reserve)
                if step != shown:
                    lease.timeline.end("wait")
                if isinstance(step, Start):
                    own, told = self.parent.stop_signal.for_one_run(), len(self.batch.shared.told)
                    turn = _Turn(self, self._waiting.pop(step.number), own, lease.seconds, told)
                    self._at_work[asyncio.create_task(self._take_turn(turn, step.seconds))] = turn
                    continue
                if step is None and not self._at_work:
                    return
                if isinstance(step, Wait) and step != shown and not self._at_work:
                    lease.timeline.begin("wait", "wait", "no agent can go on yet", step.until - now)
                    self.parent.listener.started(self.batch.id)
                    shown = step
                await self._pass_on_orders()
                news = [*self._at_work, *[stopped] * (not stopped.done())]
                await asyncio.wait(news or [stopped], timeout=SYNC, return_when=asyncio.FIRST_COMPLETED)
                for running in [each for each in self._at_work if each.done()]:
                    del self._at_work[running]
                    running.result()
        finally:
            stopped.cancel()
            await asyncio.wait([stopped])

    async def _take_turn(self, turn: _Turn, seconds: float) -> None:
        number, task, began_at = turn.task.number, self.batch.tasks[turn.task.number], time.time()
        try:
            record = await self._tasks.take_turn(
                number, seconds, turn.stop_signal, turn, self.amendments or Amendments()
            )
            self.records[number] = msgspec.structs.replace(record, attempts=record.attempts if self.amendments else [])
        except StoppedError:
            pass
        except (TideoverError, GitError, OSError) as refusal:
            await self._lease.tell(Report())
            if self._stop() is None and self._lease.deadline.left() > 0:
                if not self.records and len(self._at_work) == 1 and turn.run is None:
                    raise TideoverError(f"task {number}: {refusal}") from None
                self._lease.note(f"Task {number} could not start: {refusal}.")
                task.outcome = Outcome.FAILED
                self.batch.save_task(number)
        except Exception:
            if turn.run is None:
                raise
            log.exception("This is a fault in tideover.")  # it has ended that task, and need not end the others
        if turn.run is None:
            return
        child = (await self._tasks.settle(number, self._lease.note)).state
        self._limits.update({name: max(at, self._limits.get(name, 0)) for name, at in child.limits.items()})
        self.parent.save()
        self.parent.report(Work(tasks=self.batch.for_the_record()))
        await self._lease.tell(Report())  # for what the caps leave
        error, reset = child.ending and child.ending.error, child.limits.get(child.agent, 0)
        if task.outcome is Outcome.LEASE_SPENT and error and error.cause is not Cause.LEASE_SPENT and reset > began_at:
            self._waiting[number] = replace(turn.task, used=turn.task.used + time.time() - began_at, not_before=reset)
            self._show(number, f"a usage limit holds it up until {format_instant(reset)}")
            return
        if task.outcome is Outcome.LEASE_SPENT:
            again_at = (error and error.resets_at) or began_at + min(seconds, schedule.SHORTEST_LATER_TURN)
            self._waiting[number] = Waiting(number, turn.task.turns + 1, not_before=again_at)
        self._show(number, f"{task.outcome} after {format_duration(round(time.time() - began_at))}")

    def _with_limits(self, task: Waiting) -> Waiting:
        free_at = min(self._limits.get(agent, 0) for agent in self._agents[task.number])
        return replace(task, not_before=free_at) if free_at > task.not_before else task

    def _hear(self, status: LeaseStatus) -> None:
        if status.messages:
            self.batch.shared.told += status.messages
            self.parent.store.state.queue.heard += len(status.messages)
            with contextlib.suppress(OSError):  # the save of the run's own state says so
                self.batch.save_shared()
            self.parent.save()

    async def _pass_on_orders(self) -> None:
        lease, told = self._lease, self.batch.shared.told
        for turn in list(self._at_work.values()):
            task = self.batch.tasks[turn.task.number]
            if reason := self.parent.stop_signal.reason:
                turn.stop_signal.request(reason)
            elif lease.write_up_asked.is_set():
                turn.stop_signal.request(STOP_ASKED) if turn.run is None else await self._order(turn, StopRequest())
            elif turn.run is not None:
                while task.heard < len(told) and await self._order(turn, Message(told[task.heard])):
                    task.heard += 1
                    self.batch.save_task(turn.task.number)
                if (more := lease.seconds - turn.lease_seconds) > 0:
                    turn.lease_seconds = lease.seconds
                    part = len(self._at_work) / (len(self._at_work) + len(self._waiting))
                    await self._order(turn, Extension(more * part - min(SYNC, more * part / 2)))

    async def _order(self, turn: _Turn, order: Order) -> bool:
        """A run that is ending takes no order."""
        try:
            async with asyncio.timeout(SYNC):
                await self.parent.connection.control.steer(self._lease.grant.harness_key, turn.run or "", order)
        except (TideoverError, TimeoutError):
            return False
        return True

    def _stop(self) -> Stop | None:
        """Why no further task may start."""
        if self._lease.write_up_asked.is_set():
            return self.parent.stop_signal.reason or STOP_ASKED
        capped = 0 in (self._lease.status.turns_left, self._lease.status.cost_left)
        capped |= any(record.outcome is Outcome.LIMIT_REACHED for record in self.records.values())
        return self.parent.stop_signal.reason or (_CAPPED if capped else None)

    def _show(self, number: int, text: str) -> None:
        self._lease.timeline.add("note", f"task {number}: {text}")

    async def _ending(self) -> Ending:
        plan, outcomes = self.batch.plan, [task.outcome for task in self.batch.tasks.values()]
        ending = Ending(outcome=Outcome.COMPLETED)
        if undone := len(outcomes) - outcomes.count(Outcome.COMPLETED):
            failed = Stop(Outcome.FAILED, Cause.AGENT_FAILED, f"{undone} task{'s' * (undone > 1)} did not complete.")
            resets = [self._with_limits(task).not_before for task in self._waiting.values()]
            resets_at = min(resets) if resets and min(resets) > time.time() + self._lease.deadline.left() else None
            spent = SPENT
            if resets_at:
                spent = Stop(SPENT.outcome, Cause.RATE_LIMITED, "A usage limit lasts past the deadline.", resets_at)
            ran_out = self._waiting or (None in outcomes and self.amendments is None)
            ending = Ending.of(self._stop() or (spent if ran_out else failed))
        ending.exit_status, ending.work = int(undone > 0), Work()
        if plan.branch is not None:
            with contextlib.suppress(GitError):
                ending.work = await branches.changes(self._tasks.git, plan.base, await self._tasks.tip())
            self._write_patch()
        ending.work.tasks = self.batch.for_the_record()
        return ending

    def _write_patch(self) -> None:
        """The patches of the tasks on the batch's branch, which ``git apply`` takes as one."""
        plan = self.batch.plan
        if plan.spec.output:
            joined = [number for number, task in self.batch.tasks.items() if task.branch == plan.branch]
            files = [Path(spec_for(self.batch, number).output or "", output.PATCH) for number in joined]
            try:
                patches = [file.read_bytes() for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]
                write_atomic(Path(plan.spec.output, output.PATCH), b"".join(patches), 0o644)
            except OSError as error:
                self._lease.note(f"{output.PATCH} could not be written: {error}.")
