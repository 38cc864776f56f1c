"""What the machine hears from its driver. What it hears from the agent is in ``agents.events``."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from tideover.agents.events import AgentEvent, AgentResult, Exited, Failed
from tideover.lease_messages import LeaseStatus
from tideover.records import Change, Stop

if TYPE_CHECKING:
    from tideover.run.check import CheckResult
    from tideover.run.verification import Verification


class Now(NamedTuple):
    """The time of an event."""

    steady: float
    """On a clock that stands still while the machine sleeps, as the agent does."""
    unix: float
    """On the proxy's clock."""
    left: float
    """The seconds until the work must stop."""
    lease: float
    """The length of the lease, with its extensions."""


class Checkpointed(Struct, frozen=True):
    """``files`` is a fingerprint of the folder. Both fields are ``None`` if the checkpoint failed."""

    files: str | None
    changes: list[Change] | None


class FilesSeen(Struct, frozen=True):
    files: str | None


class CommandEnded(Struct, frozen=True):
    """The set-up or the check. ``files`` is the fingerprint after it."""

    result: "CheckResult"
    files: str | None = None


class Verified(Struct, frozen=True):
    """``files`` is ``None`` if the check did not run again."""

    verification: "Verification | str"
    """Or why there could be none."""
    files: str | None = None


class VerdictRead(Struct, frozen=True):
    result: Failed | Exited
    status: LeaseStatus


class StatusRead(Struct, frozen=True):
    status: LeaseStatus


class WaitEnded(Struct, frozen=True):
    pass


class TimerFired(Struct, frozen=True):
    """If the agent is ``overdue``, the driver has read the ledger anew, and has looked for a child run."""

    overdue: bool = False
    child_running: bool = False


class TimeUp(Struct, frozen=True):
    """The work must stop, and there is time for a write-up."""

    stop: Stop


class StoppedNow(Struct, frozen=True):
    stop: Stop


Event = (
    AgentEvent
    | AgentResult
    | Checkpointed
    | FilesSeen
    | CommandEnded
    | Verified
    | VerdictRead
    | StatusRead
    | WaitEnded
    | TimerFired
    | TimeUp
    | StoppedNow
)
