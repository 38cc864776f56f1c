"""Follows the agent while it works, and finds when it must be stopped, and why. No I/O.

Every agent's events pass through here, so hangs, loops, caps and limits are each found in one way for all of them.
"""

import math
from collections.abc import Callable

from tideover.agents import events as agent
from tideover.agents.hooks import When
from tideover.budgets import HOUR, MILLISECOND, SECOND, format_duration
from tideover.lease_messages import LeaseStatus
from tideover.records import Stop
from tideover.run import commands, events, notices
from tideover.run.commands import Command, Save, Show
from tideover.run.diagnosis import Diagnosis, Failures, is_limit, own_attempt, proxy_goes_on, usage_limit
from tideover.run.dialogue import Dialogue
from tideover.run.events import Event, Now
from tideover.run.loops import TELL_AT, Finding, LoopDetector
from tideover.run.meter import Meter
from tideover.run.remedies import Trouble
from tideover.run.state import Phase, RunState
from tideover.run.terms import Terms
from tideover.run.watchdog import Watchdog
from tideover.verdicts import Cause, Outcome

_COMMANDS_KEPT = 20
_BOOKING_LAG = 5 * SECOND
"""From the end of a wait at the proxy until its next attempt is surely in the ledger."""
_PAID_USAGE_PAUSE = HOUR
"""Where no reset is stated. Each try makes a paid call."""
_PAID = "the plan's limit is reached, and further calls would be paid extra usage, which --extra-usage allows"


class Supervisor:
    def __init__(
        self,
        terms: Terms,
        state: RunState,
        dialogue: Dialogue,
        do: Callable[[Command], None],
        jitter: Callable[[], float],
    ) -> None:
        self.meter = Meter()
        self.status = LeaseStatus()
        self.files: str | None = None
        """The latest fingerprint of the folder."""
        self.changed_since_check = self.stopped_by_user = False
        self.write_up_turns = 0
        self.next_call_at = 0.0
        """The provider has asked not to be called before this Unix time."""
        self._terms, self._state, self._dialogue, self._do, self._jitter = terms, state, dialogue, do, jitter
        self._loops = LoopDetector()
        self._notices: dict[str, str] = {}
        self._before_turn = state.tried.rows
        self._noted: set[str] = set()
        self._launched_at = 0.0
        self._at_work = False
        self._holds: When = None
        self._capped: Stop | None = None
        self._sent: list[int | str] = []
        """What the latest launch was given, until the agent surely has it."""
        self.new_session()

    @property
    def direct(self) -> bool:
        return self.traits.direct

    @property
    def has_tools_at_work(self) -> bool:
        return bool(self._watchdog.tools)

    @property
    def is_paid(self) -> bool:
        return self._paid is not None

    @property
    def due_at(self) -> float:
        """On the steady clock, when the agent will have been silent for too long."""
        return self._watchdog.due_at if self._at_work else math.inf

    def new_session(self) -> None:
        self.traits = traits = self._terms.agents[self._state.agent]
        self._failures = Failures(traits.title, self._terms.budgets, tags_calls=traits.tags_calls)
        self._watchdog = Watchdog(self._terms.budgets, traits)
        self._paid: agent.PaidUsageSeen | None = None
        self.next_call_at = 0
        self._loops.reset()
        self._notices.clear()

    def launched(self, now: Now) -> None:
        """What the user has told goes with the prompt, so only a notice about the time still waits."""
        self._at_work, self._launched_at = True, now.unix
        self._watchdog.launched(now.steady)
        self._sent, self._holds, self._capped = list(self._state.queue.undelivered), None, None
        self._do(commands.Withdraw())
        text, self._notices = self._notices.get("time"), {}
        if text is not None and self._state.phase is Phase.WORKING:
            self.notify("time", text)

    def stopped(self) -> None:
        if self._at_work:
            self._do(commands.Hold())
        self._at_work = False

    def relaunching(self) -> None:
        self.meter.retries += self.direct

    def notify(self, key: str, text: str) -> None:
        self._notices[key] = text
        self._do(commands.Notify(key, text))

    def files_seen(self, files: str | None) -> None:
        """A folder that cannot be read counts as changed, so that it never makes a run look stuck."""
        if files is None or (self.files is not None and files != self.files):
            self.changed_since_check = True
            self._state.tried.file_changed()
        self.files = files

    def must_pause(self, now: Now) -> Diagnosis | Stop | None:
        """Why the agent may make no further call."""
        if self._state.phase is Phase.WRITING_UP or not self.direct:
            return None
        if (stop := self.meter.cap_reached(self.status)) or (paid := self._paid) is None:
            return stop
        self._paid = None
        wait = (paid.resets_at or 0) - now.unix
        return usage_limit(_PAID, wait if wait > 0 else _PAID_USAGE_PAUSE)

    def observe(self, event: Event, now: Now) -> Diagnosis | Stop | None:
        """Keep the state up to date. Return a trouble or a stop, if the event shows one."""
        if isinstance(event, agent.AgentEvent):
            self._watchdog.heard(event, now.steady)
            if (found := self._record(event, now)) is None:
                self._hold_tools()
            return found if self._at_work else None
        if isinstance(event, agent.AgentResult):
            self._at_work = False
            return self._came_to_rest(event)
        match event:
            case events.VerdictRead(result, status):
                self.status = status
                found = self._failures.diagnose(result, status, self._launched_at, self._jitter())
                self.next_call_at = now.unix + (found.stated or 0) if isinstance(found, Diagnosis) else 0
                return found
            case events.StatusRead(status):
                return self._status_read(status, now)
            case events.FilesSeen(files):
                self.files_seen(files)
                self._loops.saw(files)
                self._hold_tools()
                return self._loop(now) if self._at_work else None
            case events.TimerFired(True, child_running) if now.steady >= self.due_at:
                return self._overdue(child_running, now)
        return None

    def _record(self, event: agent.AgentEvent, now: Now) -> Diagnosis | Stop | None:
        state, queue = self._state, self._state.queue
        match event:
            case agent.SessionOpened(id) if id != state.session:
                state.session = id
                self._do(Save())
            case agent.PromptKept():
                self._prompt_kept()
            case agent.Streamed():
                self._failures.model_had_begun = True
            case agent.TurnEnded():
                # An agent can go from turn to turn with no tool's end between, as Codex does while it polls.
                was_capped = self._capped
                self._turn_ended()
                self._capped = (
                    self.meter.cap_reached(self.status) if state.phase is Phase.WORKING and self.direct else None
                )
                return was_capped
            case agent.TurnTakenBack():
                state.session_turns -= 1
                self.meter.turns -= self.direct
                state.tried.rows = self._before_turn
                self._failures.turn_taken_back()
            case agent.Said(text):
                state.last_said = text.strip() or state.last_said
            case agent.Spent() if self.direct:
                state.session_spend = self.meter.spent(event, state.session_spend)
            case agent.ToolStarted(label=label):
                state.last_commands = [*state.last_commands, label][-_COMMANDS_KEPT:]
                state.tried.rows.pop(Trouble.POOR_ANSWER, None)
                self._loops.started(event, now.steady)
                if self._at_work and self._holds == "now" and self.is_paid:  # the tool has not begun
                    return self.must_pause(now)
            case agent.ToolEnded():
                if self._loops.ended(event, now.steady):
                    self._do(commands.LookAtFiles())
                if self._at_work:  # other tools need not have ended, since a sub-agent makes its calls inside one
                    return (None if self._watchdog.runs_a_command else self.must_pause(now)) or self._loop(now)
            case agent.ToolDenied(name) if name not in state.denied_tools and state.phase is Phase.WORKING:
                state.denied_tools.append(name)
            case agent.Retried(why, wait) if self.direct:
                self.meter.retries += 1
                self._do(Show("wait", why, wait))
            case agent.PaidUsageSeen() if not self._terms.spec.extra_usage:
                return self._paid_usage_seen(event, now)
            case agent.NoticeDelivered(key):
                self._notices.pop(key, None)
                if key.isdigit() and int(key) in queue.told:
                    self._dialogue.begin(int(key), delivered=True)
                    self._do(Save())
            case agent.Noted(text) if text not in self._noted:
                self._noted.add(text)
                self._do(Show("note", text, keep=True))
        return None

    def _paid_usage_seen(self, event: agent.PaidUsageSeen, now: Now) -> Diagnosis | Stop | None:
        """A tool may finish, and so may a reply that we see arriving, which is paid for and may be the answer."""
        self._paid = event
        may_finish = self._watchdog.tools or self.traits.reports_deltas
        return None if may_finish or not self._at_work else self.must_pause(now)

    def limit_is_over(self) -> None:
        self._state.limits.pop(self._state.agent, None)
        self._paid = None  # the agent may have said it again as it was ended

    def _prompt_kept(self) -> None:
        """An agent that is being stopped can still send this, and that says nothing of what it is to be told next."""
        state, queue = self._state, self._state.queue
        if self._sent or state.hand_off:
            queue.undelivered = [each for each in queue.undelivered if each not in self._sent]
            state.hand_off, self._sent = None, []
            self._do(Save())

    def _turn_ended(self) -> None:
        state, queue = self._state, self._state.queue
        writing_up = state.phase is Phase.WRITING_UP
        self._prompt_kept()
        if queue.unanswered or not state.session_turns:
            self._do(Save())
        queue.unanswered = queue.unanswered if writing_up and self._at_work else []
        state.session_turns += 1
        self.meter.turns += self.direct
        self.write_up_turns += writing_up and self._at_work
        self._before_turn = state.tried.rows
        state.tried.turn_ended()
        self._failures.turn_ended()

    def _came_to_rest(self, result: agent.AgentResult) -> Diagnosis | Stop | None:
        state = self._state
        match result:
            case agent.StoppedByUser(reason):
                self.stopped_by_user = True
                return Stop(Outcome.STOPPED, Cause.STOPPED, reason)
            case agent.Broken(error):
                return Diagnosis(trouble=Trouble.UNUSABLE, cause=Cause.AGENT_FAILED, message=error, words=error)
            case agent.SessionGone(error) if state.session_turns or state.session is None:
                return Diagnosis(trouble=Trouble.SESSION_GONE, cause=Cause.AGENT_FAILED, message=error, words=error)
            case agent.LoopDetected(error) if self._loops.repeats >= TELL_AT - 1:
                # It may be waiting for a job. Our own count goes on across the relaunch, and decides.
                return Diagnosis(
                    trouble=Trouble.CUT, cause=Cause.STUCK, message=error, words=error, notice=notices.LOOP
                )
            case agent.LoopDetected(error):
                return _stuck(error)
        return None

    def _hold_tools(self) -> None:
        """A quick model could make many calls while we look at the files, or before we have stopped its agent.

        A tool that has been announced may not have passed its hook. If we wait for it to end, it must not be held.
        """
        tools = len(self._watchdog.tools)
        when: When = None
        if self._loops.is_unsure or (self.is_paid and not tools):
            when = "now"
        elif tools == 1 and (self.is_paid or self._capped or self._loops.is_at_last_call):
            when = "after_tool"
        if self._at_work and self._state.phase is Phase.WORKING and when != self._holds:
            self._holds = when
            self._do(commands.Hold(when))

    def _loop(self, now: Now) -> Diagnosis | None:
        finding, tried = self._loops.finding(now.steady), self._state.tried
        if finding is None or self._state.phase is not Phase.WORKING:
            return None
        words = f"the model made the same call {self._loops.repeats} times, to no effect ({self._loops.label})"
        if finding is Finding.GOES_ON:
            return _stuck(words)
        tried.rows.setdefault(Trouble.LOOP, 1)  # the row's first remedy, which does not interrupt the agent
        self._do(Show("remedy", f"{words}; it is told", keep=True))
        self.notify("loop", notices.LOOP)
        return None

    def _status_read(self, status: LeaseStatus, now: Now) -> Diagnosis | None:
        state, before, self.status = self._state, self.status, status
        for text in status.messages:
            state.queue.heard += 1
            state.queue.told.append(number := self._dialogue.add(text))
            self._do(Save())
            if self._at_work and state.phase is Phase.WORKING:
                self.notify(str(number), notices.told(text))
        if not self._at_work or self.direct:
            return None
        if status.attempts[-1:] != before.attempts[-1:] and not self._watchdog.tools:
            self._watchdog.busy(now.steady)
        # The proxy would wait out a usage limit, but another agent may be free.
        last = own_attempt(self.status.attempts, None, self._own_since)
        if last is None or not (last.wait_seconds and is_limit(last)) or state.phase is not Phase.WORKING:
            return None
        stated = last.retry_after and last.ended_at + last.retry_after - now.unix
        if self._terms.waits_for_limits and self._terms.stand_in(state, now, stated) is None:
            return None
        return usage_limit(last.message or last.detail or "usage limit", stated)

    @property
    def _own_since(self) -> float:
        """The attempts from this time on are the latest launch's. The ledger rounds its times."""
        return self._launched_at - MILLISECOND

    def _overdue(self, child_running: bool, now: Now) -> Diagnosis | None:
        watchdog = self._watchdog
        going_on = [each for each in self.status.attempts if each.started_at >= self._own_since and proxy_goes_on(each)]
        lately = now.unix - _BOOKING_LAG
        at_proxy = any(each.open or each.ended_at + (each.wait_seconds or 0) >= lately for each in going_on)
        if child_running or (at_proxy and not watchdog.tools):
            watchdog.busy(now.steady)
            return None
        notice = None
        if watchdog.tools:
            limit = max(watchdog.tools.values())
            words, notice = f"a command timed out after {format_duration(limit)}", notices.timed_out(limit)
        else:
            self.meter.lost_seconds += (silence := watchdog.silent_for(now.steady))
            words = f"{self.traits.title} was silent for {format_duration(round(silence))}"
            watchdog.fired()
        wait = self._failures.next_wait(self._jitter())
        return Diagnosis(
            trouble=Trouble.SILENT,
            cause=Cause.STALLED,
            message=words,
            words=words,
            wait=wait,
            notice=notice,
            ends_agent=True,
        )


def _stuck(words: str) -> Diagnosis:
    message = f"The agent is stuck: {words}"
    return Diagnosis(trouble=Trouble.LOOP, cause=Cause.STUCK, message=message, words=words, notice=notices.LOOP)
