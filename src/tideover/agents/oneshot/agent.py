"""One session of a one-shot agent, across however many launches it takes."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace
from functools import partial

from tideover.agents.oneshot import events, hook
from tideover.agents.oneshot import session as sessions
from tideover.agents.oneshot.command import Command
from tideover.agents.oneshot.launch import Launch
from tideover.agents.oneshot.orders import Orders
from tideover.agents.protocol import AgentResult, Driver, Setup, Totals, Transcript
from tideover.budgets import format_duration
from tideover.errors import TideoverError
from tideover.wires.payloads import dump

EVENTS_FILE = "events.jsonl"
GO_ON = (
    "[tideover] You were interrupted. Go on from where you stopped. A tool call with no result may have taken effect "
    "in part or in full, and it has not been run again. Check the current state before you repeat it."
)
TIMED_OUT = (
    "[tideover] Your command timed out after {limit}. It was ended, with every other process that you had started. "
    "It may have taken effect in part. Go on with the task."
)
_BY_SIGNAL = 128
_MAX_EARLY_EXITS = 3


def driver(kind: type[Command]) -> Driver:
    return Driver(
        name=kind.name,
        title=kind.title,
        check=kind.check,
        find=kind.find,
        permissions=kind.permissions,
        start=partial(OneShotAgent, kind),
        transcript_file=EVENTS_FILE,
    )


@dataclass
class _Seen:
    """What one launch has shown so far."""

    stop: asyncio.Event = field(default_factory=asyncio.Event)
    opened: bool = False
    turns: int = 0
    progressed: bool = False
    settled: AgentResult | None = None
    failing: AgentResult | None = None
    tools: set[str] = field(default_factory=set)
    """The calls that are running."""
    timed: set[str] = field(default_factory=set)
    """Those of the latest turn whose time limit we keep ourselves."""
    timer: asyncio.TimerHandle | None = None


class OneShotAgent:
    """The work runs in a task of its own, so that a caller who stops waiting does not end the agent."""

    def __init__(self, kind: type[Command], setup: Setup) -> None:
        self._setup = setup
        self._session = sessions.load(setup.folder)
        self._orders = Orders(setup.folder / "hooks")
        self._command = kind(setup, self._orders, self._note)
        self._turns_before, self._spend_before = self._session.turns, self._session.spend
        self._denied: list[str] = []
        self._notes: set[str] = set()
        self._early_exits = 0
        self._work: asyncio.Task[AgentResult] | None = None

    def transcript(self) -> Transcript:
        self._notice_warning()
        return self._session.transcript()

    def totals(self) -> Totals:
        spend = self._session.spend - self._spend_before
        return replace(spend.totals(self._session.turns - self._turns_before), denied_tools=[*self._denied])

    async def ask(self, text: str) -> AgentResult:
        await self.close()
        self._notice_warning()
        self._session.ask(text)
        return await self.again()

    async def again(self) -> AgentResult:
        await self.close()
        if self._session.answer is not None:
            return AgentResult(answer=self._session.answer, cut_short=self._session.cut_short)
        self._work = asyncio.create_task(self._see_through())
        return await asyncio.shield(self._work)

    async def warn(self, text: str) -> None:
        self._notice_warning()
        if not self._orders.tools_are_off:
            self._orders.warn(text)

    async def cut(self, tools_off: str) -> None:
        self._orders.turn_tools_off(tools_off)
        await self.close()

    async def close(self) -> None:
        if (work := self._work) is not None and not work.done():
            if not work.cancelling():  # a second cancellation would interrupt the ending of its processes
                work.cancel()
            await asyncio.wait([work])

    async def _see_through(self) -> AgentResult:
        session, notice, progressed = self._session, GO_ON, False
        while True:
            seen, resumed = _Seen(), session.id is not None
            try:
                settled = await self._launch("\n\n".join(session.undelivered) or notice, seen)
            except (OSError, TideoverError) as error:
                return AgentResult(error=f"{self._command.title} would not start: {error}", broken=True)
            progressed |= seen.progressed
            if settled is None:
                notice = TIMED_OUT.format(limit=format_duration(self._setup.tool_timeout))
            elif resumed and not (seen.opened or session.turns or settled.died):
                # It was ended before it had saved its new session. Nothing was done, so another one will do.
                session.id, session.undelivered = None, [*session.told]
            else:
                return replace(settled, progressed=progressed)

    async def _launch(self, prompt: str, seen: _Seen) -> AgentResult | None:
        """``None`` if the agent was ended because a command ran out of time."""
        setup, session, command = self._setup, self._session, self._command
        session.save(setup.folder)
        prompts = session.undelivered
        read_only = self._orders.tools_are_off and not self._orders.hooks_refuse_tools()
        invocation = await command.invocation(session.id, read_only=read_only)
        routed = setup.route.start([*setup.program, *invocation.arguments], invocation.settings, invocation.variables)
        self._log(dump({"type": "tideover.prompt", "text": prompt}))
        process = await setup.spawn(routed.command, routed.env)
        launch = Launch(process, command.reader(), self._log, partial(self._on_event, seen))
        try:
            status = await launch.run(prompt, seen.stop)
        finally:
            for call in [*seen.tools]:
                self._on_event(seen, events.ToolEnded(call))
        settled = seen.failing if status is None else seen.settled or self._without_ending(launch, status, seen)
        if settled is None:
            return None
        if status and session.turns and not (seen.opened or settled.died or settled.verdict):
            said = seen.settled.error if seen.settled else launch.stderr.rpartition("\n")[2]
            problem = f"{command.title} did not open its session {session.id}"
            settled = AgentResult(
                error=f"{problem}. If that was deleted, start a new run. It said: {said}", broken=True
            )
        if not seen.turns:
            kept = seen.opened and settled.verdict is not None and command.keeps_failed_prompt
            session.undelivered = [] if kept else prompts
        session.settle(settled)
        session.save(setup.folder)
        return settled

    def _without_ending(self, launch: Launch, status: int, seen: _Seen) -> AgentResult:
        """Why the agent exited with neither an answer nor an error that we could read."""
        title = self._command.title
        tested = f"tideover is tested with {title} {self._command.tested_version}"
        said = f": {launch.stderr}" if launch.stderr else ""
        if status <= _BY_SIGNAL:
            if status == 0 or (launch.last_line and not seen.opened):
                printed = f"Its last line was: {launch.last_line}" if launch.last_line else f"It printed no event{said}"
                return AgentResult(error=f"{title}'s output could not be read; {tested}. {printed}", broken=True)
            if not seen.opened:
                return AgentResult(error=f"{title} would not start (status {status}; {tested}){said}", broken=True)
            self._early_exits += 1
            if self._early_exits >= _MAX_EARLY_EXITS:
                return AgentResult(error=f"{title} keeps exiting with status {status} ({tested}){said}", broken=True)
        return AgentResult(error=f"{title} exited with status {status}", died=True)

    def _on_event(self, seen: _Seen, event: events.Event) -> None:
        session = self._session
        match event:
            case events.SessionOpened(id):
                seen.opened, session.id = True, id
            case events.TurnEnded():
                self._notice_warning()
                self._check_hooks()
                self._early_exits = 0
                self._time(seen, set())
                seen.turns += 1
                session.end_turn()
            case events.TurnTakenBack():
                seen.turns, session.turns = seen.turns - 1, session.turns - 1
                seen.progressed = seen.turns > 0
            case events.Said(text):
                session.last_said = text.strip() or session.last_said
            case events.ToolStarted(id, name, arguments):
                seen.progressed = True
                seen.tools.add(id)
                self._setup.on_tool(id, event.label)
                if name == self._command.untimed_tool and not hook.CHILD_RUN.search(str(arguments.get("command"))):
                    self._time(seen, seen.timed | {id})
            case events.ToolEnded(id):
                seen.tools.discard(id)
                self._setup.on_tool(id, None)
                if id in seen.timed:
                    self._time(seen, seen.timed - {id})
                self._notice_warning()
            case events.ToolDenied(name) if name not in self._denied and not self._orders.tools_are_off:
                self._denied.append(name)
            case events.Spent(spend, whole_session):
                session.spend = session.spend.at_least(spend) if whole_session else session.spend + spend
            case events.Noted(text):
                self._note(text)
            case events.Failing(settled) if self._setup.route.direct:
                seen.failing = settled
                seen.stop.set()
            case AgentResult():
                seen.settled = event
        with contextlib.suppress(OSError):  # a full disk fails the next launch, and need not end this one
            session.save(self._setup.folder)

    def _time(self, seen: _Seen, calls: set[str]) -> None:
        """The calls of one turn may run one after another, so each adds its limit to the others'."""
        if seen.timer is not None:
            seen.timer.cancel()
        seen.timed = calls
        if calls:
            seen.timer = asyncio.get_running_loop().call_later(len(calls) * self._setup.tool_timeout, seen.stop.set)

    def _notice_warning(self) -> None:
        if (warning := self._orders.take_delivered_warning()) is not None:
            self._session.tell(warning)

    def _check_hooks(self) -> None:
        if not self._orders.hooks_ran():
            self._note(
                f"{self._command.title} did not run tideover's hooks, so it gets no warning before its time is up. "
                f"{self._command.why_hooks_are_off}"
            )

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._setup.on_note(text)

    def _log(self, line: bytes) -> None:
        with contextlib.suppress(OSError), (self._setup.folder / EVENTS_FILE).open("ab") as file:
            file.write(line.replace(self._setup.grant.token.encode(), b"[token]") + b"\n")
