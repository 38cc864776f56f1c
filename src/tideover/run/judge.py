"""What follows when the agent comes to rest. No I/O.

On an error, in this order:

1. A stop that was booked is deliberate, whatever the error says.
2. The proxy's verdict on the request, from the ledger. A provider cannot have written that.
3. With no verdict, the route is direct or the hop to the proxy broke, and the agent's own error decides.
4. If the attempt was whole, the hop broke late or the agent rejects the answer. Its error decides, three times at most.
"""

from collections.abc import Sequence

import msgspec

from tideover.agents.protocol import AgentResult
from tideover.budgets import Budgets, format_duration, format_instant
from tideover.records import Booking, Ending, LeaseStatus, Stop
from tideover.turn.ladder import DOUBTFUL_RETRIES, said, too_many_discards
from tideover.verdicts import PERMANENT, TRANSIENT, Cause, Outcome, Sign

MAX_WHOLE_REJECTED = 3
MAX_EMPTY = 3
_WORDS_KEPT = 1000


class Again(msgspec.Struct, frozen=True):
    """Wait, then send the same turn again. ``turn`` is its number, if the proxy ever saw it."""

    wait: float
    turn: int | None
    why: str | None = None
    """For the user, unless a failed attempt has told them of this wait already."""


class AskAgain(msgspec.Struct, frozen=True):
    """The model's turn was empty. Tell it so."""


class Situation(msgspec.Struct, frozen=True, kw_only=True):
    """All that the judge knows, besides how the agent settled."""

    agent: str
    """The agent's name, for messages."""
    status: LeaseStatus
    asked_at: float | None = None
    """When the agent was last prompted, if it does not tag its requests."""
    booked: Stop | None = None
    failures: int = 1
    """The errors since the last whole turn, or the empty turns in a row. This one counts."""
    has_answered: bool = False
    """The provider has given a whole turn under this lease."""
    left: float
    """The seconds to the loop end."""
    now: float
    budgets: Budgets
    jitter: float = 0


def judge(settled: AgentResult, situation: Situation) -> Ending | Again | AskAgain:
    if settled.answer is not None:
        return _after_answer(settled, situation.failures)
    attempts, words = situation.status.attempts, settled.error[:_WORDS_KEPT]
    if situation.booked is not None:
        return Ending.of(blamed(situation.booked, attempts))
    if settled.broken:
        return _failed(Cause.AGENT_FAILED, words)

    last = own_attempt(attempts, settled, situation.asked_at)
    if last is not None and last.gave_up is not None and _stands(last, settled):
        stop = last.gave_up
        if stop.cause in PERMANENT and not settled.died and not (last.message and last.message in stop.message):
            stop = Stop(stop.outcome, stop.cause, f"{stop.message} It said: {last.message or words}")
        return Ending.of(stop)
    if situation.status.refusal is not None:
        return Ending.of(blamed(situation.status.refusal, attempts))

    history = [each for each in attempts if last and each.turn == last.turn and each.cause is not Cause.SUPERSEDED]
    return _hopeless(settled, situation, last, history) or _retry(settled, situation, last, history)


def own_attempt(attempts: Sequence[Booking], settled: AgentResult, asked_at: float | None) -> Booking | None:
    """The latest attempt for the request on which the agent failed. Its tools may have made calls of their own."""
    if asked_at is None:
        own = [attempt for attempt in attempts if settled.call and attempt.call == settled.call]
    else:
        own = [attempt for attempt in attempts if attempt.started_at >= asked_at]
    own = [attempt for attempt in own if attempt.cause is not Cause.SUPERSEDED]
    # A hedged turn has two attempts at once, and the one that began first can end last.
    return max(reversed(own), key=lambda attempt: (attempt.open, attempt.ended_at), default=None)


def stated_wait(settled: AgentResult, last: Booking | None) -> float:
    """How long the provider asked to be left alone."""
    if last is not None and last.cause is not None:
        return last.retry_after or 0
    return (settled.verdict and settled.verdict.retry_after) or 0


def blamed(stop: Stop, attempts: Sequence[Booking]) -> Stop:
    """When the lease ran out on a turn that the provider kept failing, say that."""
    turn = [attempt for attempt in attempts if attempt.turn == attempts[-1].turn]
    failed = [attempt for attempt in turn if attempt.cause in TRANSIENT]
    if stop.cause is not Cause.LEASE_SPENT or not failed or any(map(_is_whole, turn)):
        return stop
    last = failed[-1]
    message = f"The lease ran out while provider {last.provider} was failing ({last.detail}).{said(last)}"
    return Stop(stop.outcome, last.cause or stop.cause, message)


def _after_answer(settled: AgentResult, empty_turns: int) -> Ending | AskAgain:
    if settled.cut_short:
        ending = _failed(Cause.AGENT_FAILED, "The model's last turn hit its output limit.")
        ending.answer = settled.answer or None
        return ending
    if not settled.empty:
        return Ending(outcome=Outcome.COMPLETED, answer=settled.answer)
    if empty_turns < MAX_EMPTY:
        return AskAgain()
    return _failed(Cause.AGENT_FAILED, f"The model's turn was empty {MAX_EMPTY} times in a row.")


def _stands(refused: Booking, settled: AgentResult) -> bool:
    """Whether the proxy's giving up ends the run. An agent that crashed may have been about to get past a refusal."""
    got_past = refused.cause is Cause.CONTEXT_OVERFLOW or (refused.call is None and refused.cause in PERMANENT)
    return not (settled.died and got_past)


def _hopeless(
    settled: AgentResult, situation: Situation, last: Booking | None, history: list[Booking]
) -> Ending | None:
    """The ending, if another try cannot help."""
    verdict, words = settled.verdict, settled.error[:_WORDS_KEPT]
    advice = f" {settled.advice}" if settled.advice else ""
    transient = (last is not None and last.cause in TRANSIENT) or (verdict is not None and verdict.cause in TRANSIENT)
    # The proxy gives a doubtful refusal its further tries. On a direct route, they are ours to give.
    doubtful = last is None and verdict is not None and verdict.sign is Sign.DOUBTFUL and situation.has_answered
    if not (transient or settled.died or (doubtful and situation.failures <= DOUBTFUL_RETRIES)):
        cause = verdict.cause if verdict else Cause.REJECTED if last else Cause.AGENT_FAILED
        return _failed(cause, f"{situation.agent} failed: {words}{advice}")
    if last is not None and _is_whole(last) and not settled.died:
        # An agent that does not tag its requests begins a new turn with each try.
        rejected = sum(map(_is_whole, history)) if last.call else situation.failures
        if rejected >= MAX_WHOLE_REJECTED:
            message = f"{situation.agent} rejected {MAX_WHOLE_REJECTED} whole answers to one turn: {words}.{advice}"
            return _failed(Cause.REJECTED, message)
    if history and (stop := too_many_discards(history, situation.budgets)):
        return Ending.of(stop)
    return None


def _retry(settled: AgentResult, situation: Situation, last: Booking | None, history: list[Booking]) -> Ending | Again:
    """Another try, if its wait fits in the lease."""
    words, stated = settled.error[:_WORDS_KEPT], stated_wait(settled, last)
    wait = max(situation.budgets.rung(max(situation.failures, len(history)), situation.jitter), stated)
    if last is not None and last.wait_seconds is not None:
        wait = last.wait_seconds
    booked_cause = last.cause if last is not None and last.cause in TRANSIENT else None
    if wait >= situation.left:
        cause = booked_cause or (settled.verdict.cause if settled.verdict else Cause.DISCONNECTED)
        if stated:
            at = format_instant(situation.now + stated)
            problem = f"The provider takes no call until {at}, in {format_duration(stated)}"
            message = f"{problem}, which does not fit in the lease. Resume the run then. It said: {words}"
        else:
            message = f"The turn was cut ({words}), and a wait of {format_duration(wait)} does not fit in the lease."
        return Ending.of(Stop(Outcome.LEASE_SPENT, Cause.AGENT_FAILED if settled.died else cause, message))
    turn = last.turn if last is not None and _is_sent_again(last, settled) else None
    announced = last is not None and booked_cause and last.wait_seconds is not None and not settled.died
    return Again(wait, turn, None if announced else words)


def _is_sent_again(last: Booking, settled: AgentResult) -> bool:
    """Whether the agent's next request repeats this attempt's, and so belongs to the same turn."""
    refused = last.cause in PERMANENT and last.wait_seconds is None
    # What the agent had received when it died is in its session.
    received = _is_whole(last) and settled.died
    return last.call is not None and not (refused or received)


def _is_whole(attempt: Booking) -> bool:
    return not attempt.open and attempt.cause is None


def _failed(cause: Cause, message: str) -> Ending:
    return Ending.of(Stop(Outcome.FAILED, cause, message))
