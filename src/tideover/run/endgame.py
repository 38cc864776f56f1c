"""The machine's part for the end of a run: the warning, the stop, the write-up and the ending. No I/O.

::

    start ─────────── work ─────────── warning ── work stops ── write-up ── deadline
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from tideover.budgets import FINALE_TURNS, format_duration, warning_for
from tideover.lease_messages import Report
from tideover.records import SPENT, Ending, Stop
from tideover.run import commands, notices
from tideover.run.commands import Command, Show
from tideover.run.dialogue import Dialogue
from tideover.run.events import Now
from tideover.run.state import Phase, RunState
from tideover.run.supervisor import Supervisor
from tideover.run.terms import Terms
from tideover.verdicts import Cause, Outcome

_WHY_IT_ENDS = {
    Cause.LIMIT_REACHED: "its budget is used up",
    Cause.STOPPED: "the user has stopped it",
    Cause.STUCK: "it makes no progress",
}


class Endgame:
    def __init__(
        self, terms: Terms, state: RunState, dialogue: Dialogue, supervisor: Supervisor, do: Callable[[Command], None]
    ) -> None:
        self.warning_sent = False
        self._terms, self._state, self._dialogue, self._supervisor, self._do = terms, state, dialogue, supervisor, do
        self._stop = SPENT
        """While writing up, how the run will end."""
        self._write_up_ends_at = math.inf

    @property
    def writing_up(self) -> bool:
        return self._state.phase is Phase.WRITING_UP

    def time_left(self, now: Now) -> float:
        """For the work, or for the write-up once that has begun."""
        if not self.writing_up:
            return now.left
        return min(now.left + self._terms.write_up, self._write_up_ends_at - now.steady)

    def wake_in(self, now: Now) -> float:
        if self.writing_up:
            return self.time_left(now)
        return math.inf if self.warning_sent else now.left - self._warning_lead(now)

    def keep_time(self, now: Now) -> None:
        """Warn the model before the work must stop, and take the warning back if the lease is extended."""
        lead = self._warning_lead(now)
        if self.writing_up:
            if not self._can_write_up(now):
                self.give_up()
        elif now.left > lead and self.warning_sent:
            self.warning_sent = self._state.warned = False
            self._supervisor.notify("time", notices.extended(math.floor(now.left)))
        elif now.left <= lead and not self.warning_sent:
            self.warning_sent = True
            if (left := min(lead, math.ceil(now.left))) > 0:
                self._state.warned = True
                self._do(commands.Save())
                self._do(Show("warning", f"the agent is warned: {format_duration(left)} of work left"))
                self._supervisor.notify("time", notices.warning(left))

    def stop_work(self, stop: Stop, now: Now, answer: str | None = None) -> None:
        """End the run, after a write-up if a model can give one."""
        deliberate = stop.outcome is not Outcome.FAILED and not self._supervisor.stopped_by_user
        if self.writing_up:
            self.give_up()
        elif not (deliberate or stop.cause is Cause.STUCK) or not self._state.queue.begun:
            self._interrupt(stop)
            self.finish(stop, answer)
        else:
            self._state.phase, self._stop = Phase.WRITING_UP, stop
            if self._can_write_up(now):
                self._interrupt(stop, patient=True)
                self._do(commands.Wait(self._pause(now)))
            else:
                self.give_up()

    def stop_now(self, stop: Stop) -> None:
        self._stop = stop
        if self.writing_up:
            self.give_up()
        else:
            self._interrupt(stop)
            self.finish(stop)

    def ask_for_write_up(self, now: Now) -> None:
        """The next launch has the request. The time for it counts from the first."""
        if math.isinf(self._write_up_ends_at):
            state, why = self._state, _WHY_IT_ENDS.get(self._stop.cause, "time is up")
            self._write_up_ends_at, state.warned, state.tried.rows = now.steady + self._terms.write_up, True, {}
            state.answered |= self._dialogue.take_back()
            self._dialogue.say(notices.write_up(why))
            self._do(Show("finale", f"{why}; asking for a write-up"))
            self._do(commands.Book(Report(finale=True)))

    def written_up(self, text: str) -> None:
        self.finish(self._stop, text)

    def tool_refused(self) -> None:
        if self._supervisor.write_up_turns >= FINALE_TURNS:
            self.give_up()

    def give_up(self) -> None:
        """End without the write-up."""
        said = self._state.last_said
        gives = "The answer is the last thing that the agent said." if said else "The agent had said nothing."
        self._interrupt(self._stop)
        self.finish(self._stop, said, f"No write-up could be had. {gives}")

    def finish(self, stop: Stop | None, answer: str | None = None, *notes: str) -> None:
        """With no ``stop``, the run is completed."""
        state = self._state
        ending = Ending(outcome=Outcome.COMPLETED) if stop is None else Ending.of(stop)
        latest = self._dialogue.answer if state.answered or ending.outcome is Outcome.NEEDS_REVIEW else None
        state.ending, state.phase = replace(ending, answer=answer or latest, notes=list(notes)), Phase.FINISHING
        self._do(commands.Finish())

    def _can_write_up(self, now: Now) -> bool:
        """The provider's pause is waited out, if the lease allows it and nobody is waiting for the end."""
        if not self._terms.waits_for_limits and self._state.limits.get(self._state.agent, 0) > now.unix:
            return False  # the caller waits, and the work then goes on
        may_wait = self._terms.waits_for_limits and self._supervisor.status.stop_asked is None
        longest = min(self.time_left(now), math.inf if may_wait else self._terms.write_up)
        return not self._supervisor.is_paid and self._pause(now) < longest

    def _pause(self, now: Now) -> float:
        until = max(self._state.limits.get(self._state.agent, 0), self._supervisor.next_call_at)
        return max(until - now.unix, 0)

    def _interrupt(self, stop: Stop, *, patient: bool = False) -> None:
        """The stop is booked first, so that the error which the abort causes is never retried."""
        self._supervisor.stopped()
        book, interrupt = commands.Book(Report(stop=stop)), commands.Interrupt(patient)
        for command in (commands.Cancel(), commands.TurnToolsOff(notices.TOOLS_OFF), book, interrupt):
            self._do(command)

    def _warning_lead(self, now: Now) -> float:
        return warning_for(now.lease - self._terms.write_up)
