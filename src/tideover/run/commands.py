"""What the machine asks of its driver. Steps take time, and are done one after another. The others are done at once."""

from dataclasses import dataclass

from tideover.agents.events import Exited, Failed
from tideover.records import MarkKind, Report


@dataclass(frozen=True, slots=True)
class Launch:
    """Prompt the agent, on ``session`` or on a new one. A text that is not new only says to go on."""

    agent: str
    session: str | None
    text: str
    is_new: bool = True


@dataclass(frozen=True, slots=True)
class ReadVerdict:
    """Ask the proxy what became of the call on which the agent failed."""

    result: Failed | Exited


@dataclass(frozen=True, slots=True)
class Interrupt:
    """Abort the agent's tool or turn. Unless ``patient``, do not wait long for it."""

    patient: bool = False


@dataclass(frozen=True, slots=True)
class EndAgent:
    """End the agent and all that it started."""


@dataclass(frozen=True, slots=True)
class Wait:
    """``why`` is for the user, unless the proxy has told them already. ``turn`` is the one to be issued again."""

    seconds: float
    why: str | None = None
    turn: int | None = None


@dataclass(frozen=True, slots=True)
class TakeCheckpoint:
    """With no ``reason``, only read the latest."""

    reason: str | None


@dataclass(frozen=True, slots=True)
class RunSetUp:
    command: str


@dataclass(frozen=True, slots=True)
class RunCheck:
    command: str


@dataclass(frozen=True, slots=True)
class Verify:
    """Run the check again, with its own files as they were at the start."""

    command: str


@dataclass(frozen=True, slots=True)
class Book:
    """Get a decision to the proxy."""

    report: Report


@dataclass(frozen=True, slots=True)
class Finish:
    """The state has the ending."""


Step = (
    Launch | ReadVerdict | Interrupt | EndAgent | Wait | TakeCheckpoint | RunSetUp | RunCheck | Verify | Book | Finish
)


@dataclass(frozen=True, slots=True)
class Cancel:
    """Drop the steps that are not done. An agent goes on working until it is interrupted or ended."""


@dataclass(frozen=True, slots=True)
class Save:
    pass


@dataclass(frozen=True, slots=True)
class Notify:
    """Have ``text`` go to the model with its next tool result."""

    key: str
    text: str


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Drop the notices that are not delivered."""


@dataclass(frozen=True, slots=True)
class TurnToolsOff:
    reason: str


@dataclass(frozen=True, slots=True)
class Hold:
    """Have the agent's next tool wait, so that no further call can start. A launch lifts this."""

    on: bool = True


@dataclass(frozen=True, slots=True)
class LookAtFiles:
    pass


@dataclass(frozen=True, slots=True)
class Show:
    """A line of progress. With ``keep``, it is one of the record's notes too."""

    kind: MarkKind
    text: str
    seconds: float = 0
    keep: bool = False


Command = Step | Cancel | Save | Notify | Withdraw | TurnToolsOff | Hold | LookAtFiles | Show
