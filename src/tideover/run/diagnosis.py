"""Finds what an agent's error means: a deliberate stop, or a trouble that has remedies. No I/O.

1. The proxy's verdict on the request decides. A provider cannot have written that.
2. With no verdict, the route is direct or the hop to the proxy broke, and the agent's own error decides.
3. If the attempt was whole, the hop broke late or the agent rejects the answer. Its error decides, three times at most.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tideover.agents.events import Exited, Failed
from tideover.budgets import MINUTE, Budgets, format_duration, format_instant
from tideover.lease_messages import LeaseStatus
from tideover.records import Booking, Stop
from tideover.run.remedies import Trouble
from tideover.turn import ladder
from tideover.verdicts import PERMANENT, TRANSIENT, Cause, Outcome, Sign, Verdict

MAX_WHOLE_REJECTED = 3
LONG_WAIT = 10 * MINUTE
"""A stated wait of more than this is worth a change of agent."""
_WORDS_KEPT = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    trouble: Trouble
    cause: Cause
    message: str
    """How the run ends if no remedy is left."""
    words: str | None = None
    """What a relaunch is shown with, unless a failed attempt has told the user already."""
    wait: float = 0
    stated: float | None = None
    """How long the provider asked to be left alone."""
    turn: int | None = None
    """The proxy's number for the turn that a relaunch repeats."""
    notice: str | None = None
    """What the model is told, if it goes on in this session."""
    answer: str | None = None
    ends_agent: bool = False
    """The agent is still running, and of no use."""

    def too_late(self, wait: float, now: float) -> Stop:
        """The ending, if the wait for another try does not fit in the lease."""
        if not self.stated:
            problem = f"The agent failed ({self.message}), and a wait of {format_duration(wait)}"
            return Stop(Outcome.LEASE_SPENT, self.cause, f"{problem} does not fit in the lease.")
        at = now + self.stated
        problem = f"The provider takes no call until {format_instant(at)}, in {format_duration(self.stated)}"
        message = f"{problem}, which does not fit in the lease. Resume the run then. It said: {self.message}"
        return Stop(Outcome.LEASE_SPENT, self.cause, message, at)


def usage_limit(words: str, stated: float | None, cause: Cause = Cause.RATE_LIMITED) -> Diagnosis:
    return Diagnosis(trouble=Trouble.USAGE_LIMIT, cause=cause, message=words, words=words, stated=stated)


class Failures:
    """An agent's failures since its last whole turn. ``agent`` is its title, for messages."""

    def __init__(self, agent: str, budgets: Budgets, *, tags_calls: bool) -> None:
        self.model_had_begun = False
        self._agent = agent
        self._budgets = budgets
        self._tags_calls = tags_calls
        self._has_answered = False
        self._own: list[Booking] = []
        """Each as the ladder knows an attempt."""
        self._before_turn = self._own

    def turn_ended(self) -> None:
        self._before_turn, self._own = self._own, []
        self._has_answered, self.model_had_begun = True, False

    def turn_taken_back(self) -> None:
        self._own, self.model_had_begun = self._before_turn, True

    def next_wait(self, jitter: float) -> float:
        """Count a failure that has no verdict, such as a silence, and return the ladder's wait."""
        self._count(None, "")
        return self._budgets.rung(len(self._own), jitter)

    def diagnose(
        self, result: Failed | Exited, status: LeaseStatus, asked_at: float, jitter: float
    ) -> Diagnosis | Stop:
        died, words = isinstance(result, Exited), result.error[:_WORDS_KEPT]
        self._count(result.verdict if isinstance(result, Failed) else None, words)
        last = own_attempt(status.attempts, result.call, None if self._tags_calls else asked_at)
        if last is not None and last.gave_up is not None and _stands(last, died):
            return _given_up(last, last.gave_up, "" if died else words)
        if status.refusal is not None:
            return blamed(status.refusal, status.attempts)
        turn = [each for each in status.attempts if last and each.turn == last.turn]
        history = [each for each in turn if each.cause is not Cause.SUPERSEDED]
        if history and (stop := ladder.too_many_discards(history, self._budgets)):
            return _final(stop.cause, stop.message, Trouble.UNUSABLE)
        if isinstance(result, Failed) and not (last and last.cause in TRANSIENT):
            found = self._by_its_own_error(result, last, history, jitter)
            if found is not None:
                return found

        deciding = last if last is not None and last.cause is not None else self._own[-1]
        wait = max(self._budgets.rung(max(len(self._own), len(history)), jitter), deciding.retry_after or 0)
        planned = last.wait_seconds if last else None
        cause = deciding.cause if deciding.cause in TRANSIENT else Cause.DISCONNECTED
        return Diagnosis(
            trouble=Trouble.CRASH if died else Trouble.USAGE_LIMIT if is_limit(deciding) else Trouble.CUT,
            cause=Cause.AGENT_FAILED if died else cause,
            message=words,
            words=None if planned is not None and last and last.cause in TRANSIENT and not died else words,
            wait=wait if planned is None else planned,
            stated=deciding.retry_after,
            turn=last.turn if last is not None and _is_sent_again(last, died) else None,
        )

    def _by_its_own_error(
        self, failed: Failed, last: Booking | None, history: list[Booking], jitter: float
    ) -> Diagnosis | Stop | None:
        """``None`` if the same turn is worth another try."""
        verdict, words = failed.verdict, failed.error[:_WORDS_KEPT]
        advice = f" {failed.advice}" if failed.advice else ""
        message = f"{self._agent} failed: {words}{advice}"
        if verdict is None:
            return _final(Cause.REJECTED if last else Cause.AGENT_FAILED, message, Trouble.REFUSED)
        if verdict.sign is Sign.NO_REMEDY:
            return Stop(Outcome.FAILED, verdict.cause, message)
        if verdict.sign is Sign.USAGE_LIMIT:
            return None
        if last is None:  # the proxy has not tried, so the ladder is ours to climb
            step = ladder.decide(self._own, [0], left=math.inf, budgets=self._budgets, reached=[""], jitter=jitter)
            if isinstance(step, Stop):
                return _final(verdict.cause, step.message if verdict.cause in TRANSIENT else message)
        elif verdict.cause not in TRANSIENT:
            return _final(verdict.cause, message)
        # An agent that does not tag its requests begins a new turn with each try.
        elif _is_whole(last) and (sum(map(_is_whole, history)) if last.call else len(self._own)) >= MAX_WHOLE_REJECTED:
            message = f"{self._agent} rejected {MAX_WHOLE_REJECTED} whole answers to one turn: {words}.{advice}"
            return _final(Cause.REJECTED, message, Trouble.UNUSABLE)
        return None

    def _count(self, verdict: Verdict | None, words: str) -> None:
        sign = verdict.sign if verdict else None
        attempt = Booking(
            **dict.fromkeys(("id", "run_id", "provider", "model", "wire"), ""),  # type: ignore[arg-type]
            turn=0,
            started_at=0,
            open=False,
            cause=verdict.cause if verdict else None,
            detail=verdict.detail if verdict else None,
            message=words,
            retry_after=verdict.retry_after if verdict else None,
            sign=sign if sign is Sign.USAGE_LIMIT or (sign is Sign.DOUBTFUL and self._has_answered) else None,
            begun=verdict is not None and (self.model_had_begun or verdict.cause is Cause.TRUNCATED),
        )
        self._own.append(attempt)
        self.model_had_begun = False


def own_attempt(attempts: Sequence[Booking], call: str | None, asked_at: float | None) -> Booking | None:
    """The latest attempt for the request on which the agent failed. Its tools may have made calls of their own."""
    if asked_at is None:
        own = [attempt for attempt in attempts if call and attempt.call == call]
    else:
        own = [attempt for attempt in attempts if attempt.started_at >= asked_at]
    own = [attempt for attempt in own if attempt.cause is not Cause.SUPERSEDED]
    # A hedged turn has two attempts at once, and the one that began first can end last.
    return max(reversed(own), key=lambda attempt: (attempt.open, attempt.ended_at), default=None)


def is_limit(attempt: Booking) -> bool:
    return attempt.sign is Sign.USAGE_LIMIT or (attempt.retry_after or 0) > LONG_WAIT


def proxy_goes_on(attempt: Booking) -> bool:
    """Whether the proxy is still working on the turn of which this is the latest attempt."""
    return attempt.open or attempt.wait_seconds is not None


def blamed(stop: Stop, attempts: Sequence[Booking]) -> Stop:
    """When the lease ran out on a turn that the provider kept failing, say that."""
    turn = [attempt for attempt in attempts if attempt.turn == attempts[-1].turn]
    failed = [attempt for attempt in turn if attempt.cause in TRANSIENT]
    if stop.cause is not Cause.LEASE_SPENT or not failed or any(map(_is_whole, turn)):
        return stop
    last = failed[-1]
    message = f"The lease ran out while provider {last.provider} was failing ({last.detail}).{ladder.said(last)}"
    return Stop(stop.outcome, last.cause or stop.cause, message)


def _given_up(last: Booking, stop: Stop, words: str) -> Diagnosis | Stop:
    message = stop.message
    if stop.cause in PERMANENT and words and not (last.message and last.message in message):
        message = f"{message} It said: {last.message or words}"
    if stop.outcome is Outcome.LEASE_SPENT and (last.retry_after or is_limit(last)):
        limit = usage_limit(last.message or last.detail or words, last.retry_after, stop.cause)
        return replace(limit, turn=last.turn if _is_sent_again(last, died=False) else None)
    if stop.outcome is not Outcome.FAILED or last.sign is Sign.NO_REMEDY:
        return Stop(stop.outcome, stop.cause, message, stop.resets_at)
    # With no status, the request never reached the provider, so it is not the session that was refused.
    return _final(stop.cause, message, Trouble.UNUSABLE if last.status is None else None)


def _final(cause: Cause, message: str, trouble: Trouble | None = None) -> Diagnosis:
    """A failure that the same request would meet again."""
    refused = cause in (Cause.REJECTED, Cause.CONTEXT_OVERFLOW)
    trouble = trouble or (Trouble.REFUSED if refused else Trouble.UNUSABLE)
    return Diagnosis(trouble=trouble, cause=cause, message=message, words=message)


def _stands(refused: Booking, died: bool) -> bool:
    """Whether the proxy's giving up decides. An agent that crashed may have been about to get past a refusal."""
    got_past = refused.cause is Cause.CONTEXT_OVERFLOW or (refused.call is None and refused.cause in PERMANENT)
    return not (died and got_past)


def _is_sent_again(last: Booking, died: bool) -> bool:
    """Whether the agent's next request repeats this attempt's, and so belongs to the same turn."""
    refused = last.cause in PERMANENT and last.wait_seconds is None
    # What the agent had received when it died is in its session.
    return last.call is not None and not (refused or (_is_whole(last) and died))


def _is_whole(attempt: Booking) -> bool:
    return not attempt.open and attempt.cause is None
