"""What follows a failed attempt: a wait and another try, perhaps elsewhere, or the end of the turn.

No list of providers' errors is ever complete, so each kind of mistake is made cheap:

- A refusal that might heal (``Sign.DOUBTFUL``) gets three more tries.
- A transient failure is retried until the lease ends, but the provider's words are booked from the first.
- The third attempt in a row that ends cleanly in the same odd way is the last.

The decision is made from the turn's failed attempts alone. Those are in the ledger, so a turn that a harness
issues again keeps its place on the ladder, whichever replica it lands on.
"""

import math
from collections.abc import Collection, Sequence

import msgspec

from tideover.budgets import Budgets, format_duration, format_instant
from tideover.records import Booking, Stop
from tideover.turn.attempt import UNSEEN_TOOL
from tideover.verdicts import PERMANENT, Cause, Outcome, Sign, Verdict

FAILURES_BEFORE_FALLBACK = 3
DOUBTFUL_RETRIES = 3
ODD_ENDINGS = 3
UNTIMED_LIMIT_RUNGS = 20
"""A usage limit with no stated end is tried again after this many times the ladder's last rung."""

_ODD = (Sign.BARE_DONE, Sign.ODD, Sign.ODD_USABLE)
_FIXES = {
    Cause.UNAUTHORIZED: "check its key or login",
    Cause.OUT_OF_CREDIT: "add credit, or give a --fallback",
    Cause.CONTEXT_OVERFLOW: "the request does not fit the model's context",
    Cause.REJECTED: "check the model's name, the request and the provider's base_url",
}


class Retry(msgspec.Struct, frozen=True):
    wait: float
    target: int
    floor: float = 0
    """The part of the wait that the provider asked for."""


def decide(
    history: Sequence[Booking],
    targets: Sequence[int],
    *,
    left: float,
    budgets: Budgets,
    reached: Collection[str],
    jitter: float,
) -> Retry | Stop:
    """Decide after the last attempt in ``history``, with ``left`` seconds to the loop end.

    ``reached`` are the providers that have ever responded under this lease.
    """
    last = history[-1]
    if last.sign is Sign.NO_REMEDY:
        return _refused(last)
    tries_of = {target: [attempt for attempt in history if attempt.target == target] for target in targets}
    if last.target == 0 and last.cause is not Cause.OUT_OF_CREDIT and _is_refused(tries_of[0]):
        return _refused(last)
    if stop := too_many_discards(history, budgets):
        return stop

    hopeless, too_late = None, None
    for target in _in_order(history, targets):
        if not (tries := tries_of[target]):
            return Retry(0, target)
        contact_left = _first_contact_left(history, tries[-1].provider, reached, budgets)
        if stop := _hopeless(tries, contact_left):
            hopeless = stop if target == last.target else hopeless
            continue
        stated = max(0, *((each.retry_after or 0) - (last.ended_at - each.ended_at) for each in tries))
        floor = max(stated, _untimed_wait(tries[-1], left, budgets) - (last.ended_at - tries[-1].ended_at))
        # The wait ends with first_contact, so that a mistyped URL is reported on time.
        wait = max(min(budgets.rung(len(history), jitter), contact_left), floor)
        if wait < left:
            return Retry(wait, target, floor)
        too_late = too_late or _too_late(tries[-1], wait, last.ended_at + stated if stated else None)
    return too_late or hopeless or _refused(last)


def may_heal(verdict: Verdict, *, has_answered: bool, can_renew: bool) -> bool:
    """Whether a refusal is worth more tries. ``can_renew``: it is a 401 for a credential that the agent owns."""
    final = verdict.final or verdict.cause is Cause.CONTEXT_OVERFLOW or can_renew
    return verdict.cause in PERMANENT and has_answered and not final


def passes_as_whole(history: Sequence[Booking], verdict: Verdict, *, is_last: bool) -> bool:
    """Whether an odd answer that may be whole is passed on. ``is_last``: the turn must not be sent again."""
    if verdict.sign is not Sign.ODD_USABLE:
        return False
    return is_last or _odd_in_a_row(history, verdict.sign, verdict.detail) + 1 >= ODD_ENDINGS


def after_effect(tool: str, verdict: Verdict) -> Stop:
    did = "may have begun one of its MCP tools" if tool == UNSEEN_TOOL else f"had begun its tool {tool}"
    return Stop(
        Outcome.FAILED,
        verdict.cause,
        f"The turn failed ({verdict.detail}) after the provider {did}. "
        "It is not sent again, since that tool could run twice. Check what the tool did before you go on.",
    )


def too_many_discards(history: Sequence[Booking], budgets: Budgets) -> Stop | None:
    """The guard on attempts in which the model had begun, and which so cost money for nothing."""
    last = history[-1]
    discards = sum((each.had_output or each.begun) and each.cause is not Cause.SUPERSEDED for each in history)
    if discards < budgets.max_discards or last.cause in PERMANENT:
        return None
    return Stop(
        Outcome.FAILED,
        last.cause or Cause.DISCONNECTED,
        f"{discards} attempts of turn {last.turn} were cut after the model had begun (the last: {last.detail}). "
        f"A hop may limit a response's total time; lift that limit, or raise max_discards in [budgets].{said(last)}",
    )


def idle_bound(history: Sequence[Booking], upstream_idle: float, progress_idle: float) -> float:
    """The next attempt's bound on silence. It doubles with each stall, for the sake of slow thinkers."""
    bound = upstream_idle
    for attempt in history:
        if attempt.sign is Sign.SILENT:
            bound = min(bound * 2, progress_idle)
    return bound


def said(attempt: Booking) -> str:
    """The provider's words, to follow a sentence of ours."""
    return f" It said: {attempt.message}" if attempt.message else ""


def _untimed_wait(attempt: Booking, left: float, budgets: Budgets) -> float:
    """Near the end of the lease the wait is shorter, since the limit may lift at any time."""
    if attempt.sign is not Sign.USAGE_LIMIT or attempt.retry_after is not None:
        return 0
    return max(min(UNTIMED_LIMIT_RUNGS * budgets.ladder[-1], left / 2), budgets.ladder[-1])


def _in_order(history: Sequence[Booking], targets: Sequence[int]) -> list[int]:
    """The targets by preference: the current one for three tries, then the others in a ring."""
    last = history[-1]
    others = sorted((target for target in targets if target != last.target), key=lambda t: (t < last.target, t))
    recent = [attempt.target for attempt in history[-FAILURES_BEFORE_FALLBACK:]]
    tried_enough = recent == [last.target] * FAILURES_BEFORE_FALLBACK and last.sign is not Sign.DOUBTFUL
    current = [last.target] if last.target in targets else []
    return [*others, *current] if tried_enough or last.sign is Sign.USAGE_LIMIT else [*current, *others]


def _first_contact_left(history: Sequence[Booking], provider: str, reached: Collection[str], budgets: Budgets) -> float:
    """What is left of ``first_contact``, for a provider that has never been reached."""
    tries = [attempt for attempt in history if attempt.provider == provider]
    if provider in reached or any(attempt.sign is not Sign.UNREACHED for attempt in tries):
        return math.inf
    return round(budgets.first_contact - (tries[-1].ended_at - tries[0].started_at), 2)


def _is_refused(tries: Sequence[Booking]) -> bool:
    doubtful = sum(attempt.sign is Sign.DOUBTFUL for attempt in tries)
    return tries[-1].cause in PERMANENT and (tries[-1].sign is not Sign.DOUBTFUL or doubtful > DOUBTFUL_RETRIES)


def _odd_in_a_row(history: Sequence[Booking], sign: Sign, detail: str | None) -> int:
    """Failures before any output, such as an overload, do not break the row."""
    answers = [(each.sign, each.detail) == (sign, detail) for each in history if each.had_output or each.sign in _ODD]
    return [*reversed(answers), False].index(False)


def _hopeless(tries: Sequence[Booking], first_contact_left: float) -> Stop | None:
    last = tries[-1]
    if _is_refused(tries):
        return _refused(last)
    if first_contact_left <= 0:
        has_own_fix = "; " in (last.detail or "")
        fix = "" if has_own_fix else " Check its base_url, and that the server is running."
        message = f"Provider {last.provider} has never answered ({last.detail}).{fix}{said(last)}"
        return Stop(Outcome.FAILED, Cause.DISCONNECTED, message)
    if last.sign not in _ODD or _odd_in_a_row(tries, last.sign, last.detail) < ODD_ENDINGS:
        return None
    if last.sign is Sign.BARE_DONE:
        message = (
            f"Provider {last.provider} ended {ODD_ENDINGS} streams with [DONE] but no finish reason. "
            f"If it never sends one, set finish_reason = false in [providers.{last.provider}]."
        )
    else:
        message = (
            f"Provider {last.provider} gave {ODD_ENDINGS} answers in a row that cannot be used: {last.detail}. "
            f"Check any gateway on the way, or try another model.{said(last)}"
        )
    return Stop(Outcome.FAILED, last.cause or Cause.TRUNCATED, message)


def _refused(attempt: Booking) -> Stop:
    cause = attempt.cause or Cause.REJECTED
    if attempt.status is None:  # the request never got there, and the detail has the fix
        return Stop(Outcome.FAILED, cause, f"Provider {attempt.provider} cannot be called: {attempt.detail}.")
    if attempt.status < 300 and not attempt.message:  # it was we who refused its response
        problem = f"The response of provider {attempt.provider} cannot be used ({attempt.detail})"
        return Stop(Outcome.FAILED, cause, f"{problem}. Check its base_url, and any gateway on the way.")
    fix = "it is against its policy" if attempt.sign is Sign.NO_REMEDY else _FIXES.get(cause, _FIXES[Cause.REJECTED])
    return Stop(Outcome.FAILED, cause, f"Provider {attempt.provider} refused ({attempt.detail}): {fix}.{said(attempt)}")


def _too_late(attempt: Booking, wait: float, asked_until: float | None) -> Stop:
    if asked_until is None:
        why = f"was still failing ({attempt.detail}), and the next wait of {format_duration(wait)}"
    else:
        what = "has reached a usage limit" if attempt.sign is Sign.USAGE_LIMIT else "takes no calls"
        why = f"{what} until {format_instant(asked_until)} ({attempt.detail}), and a wait of {format_duration(wait)}"
    message = f"Provider {attempt.provider} {why} does not fit in the lease.{said(attempt)}"
    return Stop(Outcome.LEASE_SPENT, attempt.cause or Cause.DISCONNECTED, message, asked_until)
