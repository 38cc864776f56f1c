"""Why an attempt ended, and how a run ended."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class Cause(StrEnum):
    """Why an attempt was not whole, or a run did not complete."""

    TRUNCATED = "truncated"
    DISCONNECTED = "disconnected"
    STALLED = "stalled"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limited"

    REJECTED = "rejected"
    CONTEXT_OVERFLOW = "context_overflow"
    UNAUTHORIZED = "unauthorized"
    OUT_OF_CREDIT = "out_of_credit"

    SUPERSEDED = "superseded"
    CLIENT_GONE = "client_gone"
    LEASE_SPENT = "lease_spent"
    LIMIT_REACHED = "limit_reached"

    # These end runs only, never attempts.
    STOPPED = "stopped"
    AGENT_FAILED = "agent_failed"
    STUCK = "stuck"
    NOT_SAVED = "not_saved"
    BLOCKED = "blocked"
    CHECK_CHANGED = "check_changed"
    TOOLS_DENIED = "tools_denied"


TRANSIENT = frozenset({Cause.TRUNCATED, Cause.DISCONNECTED, Cause.STALLED, Cause.OVERLOADED, Cause.RATE_LIMITED})
PERMANENT = frozenset({Cause.REJECTED, Cause.CONTEXT_OVERFLOW, Cause.UNAUTHORIZED, Cause.OUT_OF_CREDIT})


class Outcome(StrEnum):
    """How a run stands or ended."""

    RUNNING = "running"
    COMPLETED = "completed"
    NEEDS_REVIEW = "needs_review"
    FAILED = "failed"
    LEASE_SPENT = "lease_spent"
    LIMIT_REACHED = "limit_reached"
    STOPPED = "stopped"
    LOST = "lost"


_STATUS = {Outcome.COMPLETED: 0, Outcome.NEEDS_REVIEW: 3, Outcome.LEASE_SPENT: 124, Outcome.LIMIT_REACHED: 124}
WRONG_USAGE = 2
BY_SIGNAL = 128
"""A shell reports a death by signal N as this plus N."""


def exit_status(outcome: Outcome, signal_number: int | None = None, command_status: int | None = None) -> int:
    """What tideover exits with. ``command_status`` is that of the command under ``exec``."""
    if signal_number:
        return BY_SIGNAL + signal_number
    if command_status == 0 and outcome in (Outcome.LIMIT_REACHED, Outcome.FAILED):
        return 0  # the command made do without the calls that were refused
    return _STATUS.get(outcome, command_status or 1)


class Sign(StrEnum):
    """A mark on a failure that changes how its turn goes on."""

    UNREACHED = "unreached"
    """No such host, no connection, or a web page: the URL may be wrong."""
    BARE_DONE = "bare_done"
    """``[DONE]`` with no finish reason: the server may never send one."""
    SILENT = "silent"
    """Not one byte within ``upstream_idle``: the model may only be slow."""
    ODD = "odd"
    """It ended cleanly, but in a form that cannot be used. Three alike in a row end the turn."""
    ODD_USABLE = "odd_usable"
    """It ended cleanly in an odd way, and may be whole. The third alike in a row is passed on."""
    USAGE_LIMIT = "usage_limit"
    """The account's usage limit is reached. ``retry_after`` has the time to its reset, if that was stated."""
    NO_REMEDY = "no_remedy"
    """Nobody may try again: a refusal on grounds of policy, or a failure after a tool that the provider runs."""
    DOUBTFUL = "doubtful"
    """A refusal that does not prove that the same request would be refused again."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """Why an attempt ended."""

    cause: Cause
    detail: str
    """Our own words. They are safe to store, since they hold no prose from the provider."""
    retry_after: float | None = None
    sign: Sign | None = None
    error: Mapping[str, Any] | None = None
    """The provider's error object. It goes to the client and nowhere else."""
    message: str | None = None
    """The provider's own words. They may quote a credential, so blank those before storing them."""
    final: bool = False
    """The refusal itself proves that the same request would be refused again."""
