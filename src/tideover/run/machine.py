"""The run's state machine. Events and the time go in, and commands come out. No I/O.

::

    PREPARING ─▶ WORKING ⇄ CHECKING ─▶ FINISHING ─▶ DONE
                  ⇅    └─▶ WRITING_UP ─▶ ┘
                WAITING

``_go_on`` chooses the next step from the saved state alone, so a resumed run needs no path of its own. Whatever ends a
launch without an answer becomes a ``Diagnosis``, and ``_remedy`` takes it to the table. ``Supervisor`` follows the
agent while it works, and says when it must be stopped. ``Endgame`` has the warning, the write-up and the ending.
"""

import dataclasses
import math
import random
from collections.abc import Callable

from msgspec.structs import replace

from tideover.agents import events as agent
from tideover.budgets import MINUTE
from tideover.records import SPENT, Change, Check, Stop, shortened
from tideover.run import answers, commands, events, notices, rounds
from tideover.run.check import CheckResult
from tideover.run.commands import Command, Show
from tideover.run.diagnosis import Diagnosis, blamed, usage_limit
from tideover.run.dialogue import Dialogue
from tideover.run.endgame import Endgame
from tideover.run.events import Event, Now
from tideover.run.remedies import PASSING, Remedy, Trouble
from tideover.run.state import Phase, RunState
from tideover.run.supervisor import Supervisor
from tideover.run.terms import Terms
from tideover.verdicts import Cause, Outcome

_OVER = (Phase.FINISHING, Phase.DONE)
_REASON_LENGTH = 300


class Machine:
    """The first event is ``Checkpointed``. ``jitter`` gives a number from 0 to 1."""

    def __init__(self, terms: Terms, state: RunState, dialogue: Dialogue, jitter: Callable[[], float] = random.random):
        self.state = state
        self.terms = terms
        self._dialogue = dialogue
        self._out: list[Command] = []
        self.supervisor = Supervisor(terms, state, dialogue, self._out.append, jitter)
        self._end = Endgame(terms, state, dialogue, self.supervisor, self._out.append)
        self._now = Now(0, 0, 0, 0)
        self._changes: list[Change] | None = None
        self._passed = self._only_asked = self._needs_recap = False
        self._reset_at = -math.inf
        """The latest reset that a provider has stated."""
        self._waiting_on: Diagnosis | None = None
        self._next_session: tuple[str, str] | None = None

    def handle(self, event: Event, now: Now) -> list[Command]:
        self._now, phase = now, self.state.phase
        found = self.supervisor.observe(event, now)
        if phase not in _OVER:
            self._decide(found or event)
        if self.state.phase is not phase:
            self._out.append(commands.Save())
        out, self._out[:] = list(self._out), []
        # The state is saved once. That takes a moment, so it comes last, though still before any step has begun.
        return [each for each in out if each != commands.Save()] + [commands.Save()] * (commands.Save() in out)

    def wake_in(self, now: Now) -> float:
        """The seconds until a ``TimerFired`` is due."""
        if self.state.phase in _OVER:
            return math.inf
        return min(self._end.wake_in(now), self.supervisor.due_at - now.steady)

    def _decide(self, event: Event | Diagnosis | Stop) -> None:
        state = self.state
        match event:
            case events.Checkpointed(files, changes):
                self.supervisor.files_seen(files)
                self._changes = changes
                self._begin_next_session()
                if self._needs_recap:
                    self._needs_recap = False
                    self._dialogue.say(notices.recap(changes or [], state.last_commands))
                self._go_on()
            case events.WaitEnded():
                if state.agent in state.limits:
                    self.supervisor.limit_is_over()
                self._go_on()
            case agent.Answered():
                self._answered(event)
            case agent.Failed() | agent.Exited():
                self._do(commands.ReadVerdict(event))
            case agent.SessionGone() if not state.session_turns and state.session is not None:
                # It was ended before it had saved its new session. Nothing was done, so another one will do.
                state.session = None
                self._go_on()
            case Diagnosis():
                self._remedy(event)
            case Stop():
                self._end.stop_work(event, self._now)
            case events.CommandEnded(result, files):
                self._command_ended(result, files)
            case events.Verified(verification, files):
                self.supervisor.files = files or self.supervisor.files
                self._after_check(rounds.verified(state, verification, self._do))
            case events.TimeUp(stop) if not self._end.writing_up:
                self._end.stop_work(self._blamed(stop), self._now)
            case events.StoppedNow(stop):
                self._end.stop_now(stop)
            case events.TimerFired() | events.StatusRead():
                self._end.keep_time(self._now)
            case agent.ToolStarted():
                self._only_asked = False
            case agent.ToolEnded() if self._end.writing_up:
                self._end.tool_refused()

    def _go_on(self) -> None:
        state, spec, queue = self.state, self.terms.spec, self.state.queue
        self._waiting_on = None
        if self._end.writing_up:
            self._end.ask_for_write_up(self._now)
            self._launch() if self._end.time_left(self._now) > 0 else self._end.give_up()
        elif spec.setup is not None and not state.is_set_up:
            self._do(commands.RunSetUp(spec.setup))
        elif spec.until is not None and not (state.check and state.checked_before):
            state.check, state.checked_before = Check(spec.until, passed=False, rounds=0), False
            self._do(commands.Save(), commands.RunCheck(spec.until))
        elif not state.answered or queue.told or queue.waiting:
            self._work()
        elif spec.until is not None and not self._passed:
            state.phase = Phase.CHECKING
            self._do(commands.RunCheck(spec.until))
        elif state.denied_tools and self._changes == [] and not self._passed:
            state.answered, state.go_on = False, notices.TRY_AGAIN
            message = (
                f"{self.supervisor.traits.title} was refused {', '.join(state.denied_tools)}, and changed no file."
            )
            self._end.finish(Stop(Outcome.NEEDS_REVIEW, Cause.TOOLS_DENIED, message))
        else:
            self._end.finish(None)

    def _work(self) -> None:
        state, queue = self.state, self.state.queue
        if state.answered and queue.waiting and not (queue.told and queue.begun):
            self._dialogue.begin(queue.waiting[0])
        for number in list(queue.told):
            self._dialogue.begin(number)
        state.answered = self._passed = False
        if self._now.left <= 0:
            self._end.stop_work(SPENT, self._now)
        elif found := self.supervisor.must_pause(self._now):
            self._decide(found)
        elif (wait := state.limits.get(state.agent, 0) - self._now.unix) > 0:
            self._remedy(usage_limit("its usage limit is not yet reset", wait))
        else:
            state.phase = Phase.WORKING
            self._launch()

    def _launch(self) -> None:
        state, dialogue = self.state, self._dialogue
        ours = [each for each in state.queue.undelivered if isinstance(each, str)]
        if state.session is None and state.hand_off is None:  # a new session knows nothing, whatever the last one had
            state.queue.undelivered = [*state.queue.begun, *ours]
            state.hand_off = "it was not saved" if state.session_turns or len(state.sessions) > 1 else None
        texts = list(map(dialogue.text, state.queue.undelivered))
        if state.hand_off is not None:
            prompts = list(map(dialogue.text, state.queue.begun))
            facts = (state.hand_off, state.last_said, self._changes or [], state.last_commands, state.check)
            texts = [notices.hand_off(prompts, *facts), *ours]
        self.supervisor.launched(self._now)
        text = "\n\n".join(texts) or notices.INTERRUPTED
        self._do(commands.Save(), commands.Launch(state.agent, state.session, text, is_new=bool(texts)))

    def _answered(self, answer: agent.Answered) -> None:
        state, text = self.state, answer.text
        if answer.cut_short or not text:
            self._remedy(answers.poor(answer))
            return
        self._dialogue.answered(text)
        if self._end.writing_up:
            self._end.written_up(text)
            return
        state.tried.rows.pop(Trouble.POOR_ANSWER, None)
        reason, question = answers.blocked_on(text), answers.question_in(text)
        asks_again = question and (self._only_asked or state.tried.questions >= answers.MAX_QUESTIONS)
        if (reason or asks_again) and not state.queue.told:
            state.go_on = notices.TRY_AGAIN
            message = f"The agent is blocked: {reason}" if reason else f"The agent asks: {question}"
            self._end.finish(Stop(Outcome.NEEDS_REVIEW, Cause.BLOCKED, message))
            return
        state.answered, state.phase, self._only_asked = question is None, Phase.CHECKING, question is not None
        if question and not state.queue.told:
            state.tried.questions += 1
            self._dialogue.say(notices.NOBODY_HERE)
            self._do(Show("remedy", "the answer ends on a question; the model is told that nobody is here", keep=True))
        self._do(commands.TakeCheckpoint("answer"))

    def _command_ended(self, result: CheckResult, files: str | None) -> None:
        state, spec, supervisor = self.state, self.terms.spec, self.supervisor
        changed, supervisor.changed_since_check, supervisor.files = supervisor.changed_since_check, False, files
        if spec.setup is not None and not state.is_set_up:
            state.is_set_up = result.passed
            failed = Stop(Outcome.FAILED, Cause.AGENT_FAILED, f"The set-up {result.problem}:\n{result.output}".strip())
            self._go_on() if result.passed else self._end.finish(failed)
        elif state.check is not None and not state.checked_before:
            state.checked_before = True
            state.check = replace(state.check, passed_before=result.passed, output=result.output)
            self._do(commands.Save(), Show("note", rounds.before_the_work(result)))
            self._go_on()
        else:
            self._after_check(rounds.ended(state, result, changed, self._do))

    def _after_check(self, verdict: rounds.Verdict) -> None:
        match verdict:
            case rounds.Passed(verified=False):
                self._do(commands.Verify(self.terms.spec.until or ""))
            case rounds.Passed():
                self._passed = True
                self._go_on()
            case rounds.GoesBack(notice, trouble):
                self.state.answered = False
                self._dialogue.say(notice)
                self._remedy(trouble) if trouble else self._go_on()
            case Stop():
                self._end.finish(verdict)

    def _remedy(self, found: Diagnosis) -> None:
        state, now, trouble = self.state, self._now, found.trouble
        other = self.terms.successor(state, now, trouble)
        if trouble is Trouble.USAGE_LIMIT:
            if found.stated is None and 0 <= now.unix - self._reset_at < MINUTE:  # it was stated to the minute only
                found = dataclasses.replace(found, stated=MINUTE)
            elif found.stated:
                self._reset_at = now.unix + found.stated
            state.limits[state.agent] = now.unix + max(self.terms.pause_for(found.stated), found.wait)
            state.tried.rows.pop(trouble, None)  # another agent may have come free since the last wait
            other = self.terms.stand_in(state, now, found.stated)
        remedy = state.tried.next(trouble, self._possible(trouble, other))
        self._do(commands.Cancel(), commands.Save())
        if found.ends_agent or remedy in (Remedy.FRESH_SESSION, Remedy.NEXT_AGENT, Remedy.WAIT):
            self.supervisor.stopped()
            self._do(commands.EndAgent())
        if found.notice is not None and remedy in (Remedy.TELL_MODEL, Remedy.RELAUNCH):
            self._dialogue.say(found.notice)
        match remedy:
            case Remedy.RELAUNCH if found.cause is Cause.CONTEXT_OVERFLOW and state.last_commands:
                self._needs_recap, state.phase = True, Phase.WAITING
                self._do(
                    Show("remedy", "the context is full; the agent is relaunched"), commands.TakeCheckpoint("relaunch")
                )
            case Remedy.RELAUNCH:
                self._wait(found, found.wait)
            case Remedy.WAIT:
                self._wait(found, state.limits[state.agent] - now.unix)
            case Remedy.TELL_MODEL:
                self._do(Show("remedy", f"{found.words}; the model is told", keep=True))
                self._wait(None, 0)
            case Remedy.FRESH_SESSION:
                state.tried.idle_sessions += 1
                self._hand_off(state.agent, found, "a fresh session takes over")
            case Remedy.NEXT_AGENT:
                assert other is not None
                state.tried.agents_out += [] if trouble in PASSING else [state.agent]
                state.tried.agent_changed()
                self._hand_off(other, found, f"{self.terms.agents[other].title} takes over")
            case None:
                state.go_on = notices.GO_ON if trouble is Trouble.POOR_ANSWER else state.go_on
                self._end.stop_work(Stop(Outcome.FAILED, found.cause, found.message), now, found.answer)

    def _possible(self, trouble: Trouble, other: str | None) -> set[Remedy]:
        if self._end.writing_up:
            return {Remedy.TELL_MODEL, Remedy.WAIT} | (set() if trouble is Trouble.REFUSED else {Remedy.RELAUNCH})
        possible = set(Remedy)
        if other is None:
            possible.remove(Remedy.NEXT_AGENT)
        if trouble is Trouble.REFUSED and not self.state.session_turns:
            possible.remove(Remedy.FRESH_SESSION)  # it would make the same request
        return possible

    def _hand_off(self, name: str, found: Diagnosis, what: str) -> None:
        why = shortened(" ".join((found.words or found.message).split()), _REASON_LENGTH).rstrip(".")
        self.state.phase, self._next_session = Phase.WAITING, (name, why)
        self._do(
            Show("remedy", f"{self.supervisor.traits.title} could not go on ({why}); {what}", keep=True),
            commands.TakeCheckpoint("hand-off"),
        )

    def _begin_next_session(self) -> None:
        """Only now that the last agent has gone can none of its events be taken for the new session's."""
        if self._next_session is not None:
            self.state.begin_session(*self._next_session)
            queue = self.state.queue  # our notices were for the last session, and the hand-off says all that they did
            queue.undelivered = [each for each in queue.undelivered if isinstance(each, int)]
            self.supervisor.new_session()
            self._next_session, self._end.warning_sent = None, False

    def _wait(self, found: Diagnosis | None, seconds: float) -> None:
        self._waiting_on = found
        callers_wait = found is not None and found.trouble is Trouble.USAGE_LIMIT and not self.terms.waits_for_limits
        if found is not None and (callers_wait or seconds >= self._end.time_left(self._now)):
            self._end.stop_work(found.too_late(seconds, self._now.unix), self._now)
            return
        if not self._end.writing_up:
            self.state.phase = Phase.WAITING
        if found is not None and found.words is not None:
            self.supervisor.relaunching()
        self._do(commands.Wait(seconds, found.words, found.turn) if found else commands.Wait(seconds))

    def _blamed(self, stop: Stop) -> Stop:
        """When the lease ran out on a provider's failure, say that."""
        found = self._waiting_on
        if stop is SPENT and found is not None and found.trouble in PASSING and self.supervisor.direct:
            message = f"The lease ran out while the provider was failing. It said: {found.message}"
            return Stop(stop.outcome, found.cause, message)
        return blamed(stop, self.supervisor.status.attempts)

    def _do(self, *todo: Command) -> None:
        self._out.extend(todo)
