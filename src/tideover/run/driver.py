"""Drives the machine. It turns the agent, the ledger and the clock into events, and carries out the commands that come
back. It decides nothing."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

from tideover.agents import events as agent
from tideover.agents.session import Session
from tideover.budgets import ABORT, SECOND, STOP_BOOKING
from tideover.deadline import CLOCK_CHECK, Deadline, race
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseStatus, Report
from tideover.ledger.leases import STOP_ASKED
from tideover.records import SPENT, Ending
from tideover.run import commands, events
from tideover.run.check import CheckResult
from tideover.run.commands import Command, Step
from tideover.run.diagnosis import own_attempt, proxy_goes_on
from tideover.run.events import Event, Now
from tideover.run.lease_client import LeaseClient
from tideover.run.machine import Machine
from tideover.run.state import Phase
from tideover.run.stop_signal import StopSignal
from tideover.run.verification import Verification

_STARTED_AFTER = 3 * SECOND
"""An agent that has not failed by then counts as started, though it has said nothing."""


class Surroundings(Protocol):
    """The agents, files and processes of a run."""

    async def session(self, name: str, emit: Callable[[agent.AgentEvent], None]) -> Session: ...
    async def checkpoint(self, reason: str | None, by: Literal["agent", "check", "setup"]) -> events.Checkpointed: ...
    async def fingerprint(self) -> str | None: ...
    async def run_command(self, command: str) -> CheckResult: ...
    async def verify(self, command: str) -> Verification | str:
        """A text says why it could not be done."""

    def has_child_run(self) -> bool: ...
    def blank(self, text: str) -> str: ...
    def save(self) -> None: ...
    def started(self) -> None: ...


class Driver:
    def __init__(self, machine: Machine, around: Surroundings, lease: LeaseClient, stop_signal: StopSignal) -> None:
        self._machine = machine
        self._around = around
        self._lease = lease
        self._stop_signal = stop_signal
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._steps: deque[Step] = deque()
        self._step: asyncio.Task[Event | None] | None = None
        self._has_steps, self._timer_moved, self._must_look = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._files = asyncio.Lock()
        """Held by whatever reads or swaps the files."""
        self._fault: asyncio.Future[None] = self._loop.create_future()
        self._sessions: dict[str, Session] = {}
        self._session: Session | None = None
        self._wakes_at = self._asked_at = 0.0
        self._stop_heard = self._tools_ran = False
        self._tools_off: str | None = None
        self._notices: dict[str, str] = {}
        """For a session that is not yet made."""

    async def drive(self) -> Ending:
        """The agent may still be running when this returns. ``close`` ends it."""
        lease = self._lease
        lease.own_usage, lease.heard = self._machine.supervisor.meter.reported, self._machine.state.queue.heard
        lease.on_status = lambda status: self.handle(events.StatusRead(status))
        self._steps.append(commands.TakeCheckpoint(None))
        sides = self._hear_stop(), self._hear_time_up(), self._keep_time(), self._look(), self._take_checkpoints()
        await race(self._take_steps(), *sides, self._fault)
        assert self._machine.state.ending is not None
        return self._machine.state.ending

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    def handle(self, event: Event) -> None:
        """A command can cause an event at once, which then waits for its turn."""
        if self._stop_signal.reason is not None and not self._stop_heard:
            self._stop_heard = True
            self.handle(events.StoppedNow(self._stop_signal.reason))
        self._events.append(event)
        if len(self._events) > 1:
            return
        try:
            while self._events:
                for command in self._machine.handle(self._events[0], self._now()):
                    self._carry_out(command)
                self._events.popleft()
        except Exception as error:  # the caller may be a reader of the agent's, which nobody is awaiting
            if not self._fault.done():
                self._fault.set_exception(error)
        if self._loop.time() + self._machine.wake_in(self._now()) < self._wakes_at:
            self._timer_moved.set()

    def _now(self) -> Now:
        lease = self._lease
        return Now(self._loop.time(), lease.timeline.now(), lease.loop_end.left(), lease.seconds)

    def _on_agent_event(self, event: agent.AgentEvent) -> None:
        match event:
            case agent.ToolStarted(id, label):
                self._tools_ran = True
                self._lease.timeline.begin(id, "tool", self._around.blank(label))
            case agent.ToolEnded(id):
                self._lease.timeline.end(id)
        self._around.started()
        self.handle(event)

    def _carry_out(self, command: Command) -> None:
        session = self._session
        match command:
            case commands.Save():
                self._around.save()
            case commands.Cancel():
                self._steps.clear()
                if self._step is not None:
                    self._step.cancel()
                self._step = None
            case commands.Show(kind, text, seconds, keep):
                text = self._around.blank(text)
                self._lease.note(text, kind) if keep else self._lease.timeline.add(kind, text, seconds)
            case commands.Notify(key, text):
                session.notify(key, text) if session else self._notices.update({key: text})
            case commands.Withdraw():
                session.withdraw() if session else self._notices.clear()
            case commands.TurnToolsOff(reason):
                self._tools_off = reason
                if session is not None:
                    session.turn_tools_off(reason)
            case commands.Hold(when):
                if session is not None:
                    session.hold(when)
            case commands.LookAtFiles():
                self._must_look.set()
            case _:
                if isinstance(command, commands.EndAgent):
                    self._session = None  # the next launch may be of another agent
                self._steps.append(command)
                self._has_steps.set()

    async def _take_steps(self) -> None:
        while True:
            while not self._steps:
                self._has_steps.clear()
                await self._has_steps.wait()
            if isinstance(step := self._steps.popleft(), commands.Finish):
                return
            task = self._step = asyncio.create_task(self._take(step))
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
                await asyncio.wait([task])
            event = None if task.cancelled() else task.result()
            if event is not None and self._step is task:
                self._step = None
                self.handle(event)

    async def _take(self, step: Step) -> Event | None:
        around, lease = self._around, self._lease
        match step:
            case commands.Launch():
                return await self._launch(step)
            case commands.ReadVerdict(result):
                return events.VerdictRead(result, await lease.status_when(lambda got: self._has_verdict(result, got)))
            case commands.Interrupt(patient):
                # An agent that is slow to stop is waited for by the finish, in its own time.
                for session in self._sessions.values():
                    await (session.interrupt() if patient else race(session.interrupt(), asyncio.sleep(ABORT)))
                lease.timeline.end_all()
            case commands.EndAgent():
                await self.close()
            case commands.Book(report):
                await (lease.book(report.stop) if report.stop else lease.tell(report))
            case commands.Wait():
                await self._wait(step)
                return events.WaitEnded()
            case commands.TakeCheckpoint(reason):
                async with self._files:
                    self._tools_ran, taken = False, await around.checkpoint(reason, "agent")
                await lease.tell(Report(), STOP_BOOKING)  # for a message or a cap that bears on the next step
                return taken
            case commands.RunSetUp(command) | commands.RunCheck(command):
                by: Literal["setup", "check"] = "setup" if isinstance(step, commands.RunSetUp) else "check"
                async with self._files:
                    with lease.timeline.during(
                        *(("check", command) if by == "check" else ("tool", f"set-up: {command}"))
                    ):
                        ended = await around.run_command(command)
                    return events.CommandEnded(ended, (await around.checkpoint(by, by)).files)
            case commands.Verify(command):
                async with self._files:
                    found = await around.verify(command)
                    ran = isinstance(found, Verification) and found.result is not None
                    files = (await around.checkpoint("check", "check")).files if ran else None
                await lease.tell(Report(), STOP_BOOKING)
                return events.Verified(found, files)
        return None

    async def _launch(self, step: commands.Launch) -> agent.AgentResult:
        if step.agent in self._sessions and self._session is None:
            self._sessions[step.agent].withdraw()  # what its last process was never given
        if step.agent not in self._sessions:
            try:
                self._sessions[step.agent] = await self._around.session(step.agent, self._on_agent_event)
            except (TideoverError, OSError) as error:  # the next agent may do
                return agent.Broken(f"{self._machine.supervisor.traits.title} would not start: {error}")
        if self._session is None:
            self._session = self._sessions[step.agent]
            while self._notices:
                self._session.notify(*self._notices.popitem())
            if self._tools_off is not None:
                self._session.turn_tools_off(self._tools_off)
        self._asked_at, timer = self._now().unix, self._loop.call_later(_STARTED_AFTER, self._around.started)
        try:
            return await self._session.ask(step.text, session=step.session, is_new=step.is_new)
        finally:
            timer.cancel()

    def _has_verdict(self, result: agent.Failed | agent.Exited, status: LeaseStatus) -> bool:
        """The proxy books a failure as it tells the agent, so the booking may be a moment behind."""
        traits = self._machine.supervisor.traits
        last = own_attempt(status.attempts, result.call, None if traits.tags_calls else self._asked_at)
        if last is None:
            return traits.direct or (traits.tags_calls and result.call is None) or status.refusal is not None
        return not last.open and (not proxy_goes_on(last) or status.refusal is not None)

    async def _wait(self, step: commands.Wait) -> None:
        self._around.started()
        shown = self._lease.timeline.during("wait", self._around.blank(step.why or ""), step.seconds)
        with shown if step.why is not None else contextlib.nullcontext():
            await Deadline(step.seconds).wait()
        if step.turn is not None:
            await self._lease.tell(Report(reissue=step.turn))

    async def _hear_stop(self) -> None:
        await self._stop_signal.wait()
        self.handle(events.TimerFired())  # any event is preceded by the stop
        await self._loop.create_future()

    async def _hear_time_up(self) -> None:
        await race(self._lease.until_loop_end(), self._lease.write_up_asked.wait())
        self.handle(events.TimeUp(STOP_ASKED if self._lease.write_up_asked.is_set() else SPENT))
        await self._loop.create_future()

    async def _keep_time(self) -> None:
        while True:
            self._wakes_at = self._loop.time() + min(self._machine.wake_in(self._now()), CLOCK_CHECK)
            self._timer_moved.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._wakes_at):
                    await self._timer_moved.wait()
            if overdue := self._loop.time() >= self._machine.supervisor.due_at:
                await self._lease.tell(Report(), STOP_BOOKING)  # a call may be open at the proxy
            self.handle(events.TimerFired(overdue, child_running=overdue and self._around.has_child_run()))

    async def _look(self) -> None:
        while await self._must_look.wait():
            self._must_look.clear()
            async with self._files:
                files = await self._around.fingerprint()
            self.handle(events.FilesSeen(files))

    async def _take_checkpoints(self) -> None:
        while True:
            await asyncio.sleep(self._machine.terms.budgets.checkpoint_every)
            async with self._files:
                at_work = self._tools_ran or self._machine.supervisor.has_tools_at_work
                if at_work and self._machine.state.phase in (Phase.WORKING, Phase.WAITING):
                    self._tools_ran = self._machine.supervisor.has_tools_at_work
                    await self._around.checkpoint("timer", "agent")
