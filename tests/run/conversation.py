"""Talks to the run's machine, with no process, socket or clock."""

import itertools
import math

import msgspec

from tideover.agents import events as agent
from tideover.budgets import HOUR, MINUTE, Budgets
from tideover.lease_messages import LeaseStatus
from tideover.records import SPENT, Change, Session
from tideover.run import commands, events
from tideover.run.check import CheckResult
from tideover.run.machine import Machine
from tideover.run.resume import Amendments
from tideover.run.spec import RunSpec
from tideover.run.state import RunState
from tideover.run.store import Store, dump, parse
from tideover.run.terms import Terms, Traits
from tideover.run.verification import Verification
from tideover.verdicts import Cause, Sign, Verdict

EPOCH, WRITE_UP = 1_800_000_000, 3 * MINUTE
TASK = "The task."
CUT = agent.Failed(error="stream ended early", verdict=Verdict(Cause.TRUNCATED, "early EOF"))
DIED = agent.Exited(error="it said: segmentation fault")


def refusal(cause=Cause.REJECTED, sign=None):
    return agent.Failed(error="the provider's words", verdict=Verdict(cause, "HTTP 400", sign=sign))


def limit(seconds):
    return agent.Failed(error="Usage limit", verdict=Verdict(Cause.RATE_LIMITED, "limit", seconds, Sign.USAGE_LIMIT))


class Conversation:
    """``step`` is what the machine is waiting for: a launch, a wait, a command, or its finish."""

    def __init__(self, *follow_ups, lease=8 * HOUR, budgets=None, direct=True, deltas=True, store=None, **options):
        self.store = store or Store.new(RunSpec(directory=".", prompts=[TASK, *follow_ups], agent="claude", **options))
        self.state, spec = self.store.state, self.store.spec
        if store is None:
            self.state.agent, self.state.sessions = "claude", [Session("claude", "start")]
        traits = {name: Traits(title=name, direct=direct, reports_deltas=deltas) for name in spec.agents}
        terms = Terms(spec=spec, agents=traits, budgets=Budgets(**budgets or {}), write_up=WRITE_UP)
        self.machine = Machine(terms, self.state, self.store.dialogue, jitter=lambda: 0)
        self.time, self.lease, self.files, self.status = 0.0, lease, 0, LeaseStatus()
        self.step, self.held, self.saved = None, None, dump(self.state)
        self.done, self.launches, self.shown, self.notices = [], [], [], {}
        self._steps, self._ids = [], itertools.count()
        self.hear(self._checkpoint())

    @property
    def ending(self):
        return self.state.ending if isinstance(self.step, commands.Finish) else None

    @property
    def ended(self):
        return self.ending and (self.ending.outcome, self.ending.error and self.ending.error.cause)

    @property
    def prompt(self):
        assert isinstance(self.step, commands.Launch), self.step
        return self.step.text

    @property
    def waits(self):
        return [each.seconds for each in self.done if isinstance(each, commands.Wait) and each.seconds]

    def now(self):
        return events.Now(self.time, EPOCH + self.time, self.lease - WRITE_UP - self.time, self.lease)

    def hear(self, *heard):
        for event in heard:
            if isinstance(event, agent.AgentResult | events.CommandEnded | events.Verified | events.WaitEnded):
                self.step = None
            looks = [self._carry_out(command) for command in self.machine.handle(event, self.now())]
            if any(looks):
                self.hear(events.FilesSeen(str(self.files)))
            self._take_steps()

    def turn(self):
        self.hear(agent.SessionOpened(self.step.session or f"session {len(self.state.sessions)}"), agent.TurnEnded())

    def tool(self, command="make", result="ok", seconds=0, writes=False):
        self.turn()
        call = str(next(self._ids))
        self.hear(agent.ToolStarted(call, command, command, is_command=True))
        self.advance(seconds)
        self.files += writes
        delivered, self.notices = self.notices, {}
        self.hear(*map(agent.NoticeDelivered, delivered), agent.ToolEnded(call, result))
        return list(delivered.values())

    def answer(self, text="Done.", **how):
        self.turn()
        self.hear(agent.Said(text), agent.Answered(text=text, **how))

    def fail(self, *results):
        """Each is followed by any wait that it causes."""
        for result in results:
            self.hear(result)
            if isinstance(self.step, commands.Wait):
                self.advance(self.step.seconds)

    def check(self, passed, output="", verification=None):
        assert isinstance(self.step, commands.RunCheck | commands.RunSetUp), self.step
        self.hear(events.CommandEnded(CheckResult(passed, "" if passed else "exited with 1", output), str(self.files)))
        if isinstance(self.step, commands.Verify):
            self.hear(events.Verified(verification or Verification([], [], None)))

    def tell(self, text):
        self.hear(events.StatusRead(LeaseStatus(messages=[text])))

    def advance(self, seconds, child_running=False):
        """Let time pass, with the timers that the driver would fire."""
        until, waiting = self.time + seconds, self.step if isinstance(self.step, commands.Wait) else None
        wait_ends = self._wait_began + waiting.seconds if waiting else math.inf
        while self.ending is None:
            loop_end = self.lease - WRITE_UP if self.now().left > 0 else math.inf
            due = min(self.time + max(self.machine.wake_in(self.now()), 0), loop_end, wait_ends)
            if due > until:
                break
            self.time = due
            if due == wait_ends:
                wait_ends = math.inf
                if self.step is waiting:
                    self.hear(events.WaitEnded())
            else:
                self.hear(events.TimeUp(SPENT) if due == loop_end else events.TimerFired(True, child_running))
        self.time = until

    def resumed(self, instruction=None, **amendments):
        """The run as it goes on after a kill at this very moment, from what was last saved."""
        store = Store(self.store.spec, parse(self.saved, RunState), self.store.dialogue.entries())
        Amendments(instruction=instruction, **amendments).apply(store)
        return Conversation(store=store)

    def _carry_out(self, command):
        match command:
            case commands.Save():
                self.saved = dump(self.state)
            case commands.Cancel():
                self.step, self._steps = None, []
            case commands.Show(_, text):
                self.shown.append(text)
            case commands.Notify(key, text):
                self.notices[key] = text
            case commands.Withdraw():
                self.notices = {}
            case commands.Hold(when):
                self.held = when
            case commands.TurnToolsOff():
                self.done.append(command)
            case commands.LookAtFiles():
                return True
            case _:
                self._steps.append(command)
        return False

    def _take_steps(self):
        while self.step is None and self._steps:
            self.done.append(step := self._steps.pop(0))
            match step:
                case commands.TakeCheckpoint():
                    self.hear(self._checkpoint())
                case commands.ReadVerdict(result):
                    self.hear(events.VerdictRead(result, self.status))
                case commands.Wait(0):
                    self.hear(events.WaitEnded())
                case commands.Book() | commands.Interrupt() | commands.EndAgent():
                    pass
                case _:
                    self.step, self._wait_began = step, self.time
                    if isinstance(step, commands.Launch):
                        self.launches.append(step)
                        self.held = None

    def _checkpoint(self):
        return events.Checkpointed(str(self.files), [Change("tides.py", "modified", 1, 1)] * bool(self.files))

    def cap(self, **left):
        self.status = msgspec.structs.replace(self.status, **left)
        self.hear(events.StatusRead(self.status))
