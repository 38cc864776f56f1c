"""What the machine asks of its driver. Steps take time, and are done one after another. The others are done at once."""

from msgspec import Struct

from tideover.agents.events import Exited, Failed
from tideover.agents.hooks import When
from tideover.lease_messages import Report
from tideover.records import MarkKind


class Launch(Struct, frozen=True):
    """Prompt the agent, on ``session`` or on a new one. A text that is not new only says to go on."""

    agent: str
    session: str | None
    text: str
    is_new: bool = True


class ReadVerdict(Struct, frozen=True):
    """Ask the proxy what became of the call on which the agent failed."""

    result: Failed | Exited


class Interrupt(Struct, frozen=True):
    """Abort the agent's tool or turn. Unless ``patient``, do not wait long for it."""

    patient: bool = False


class EndAgent(Struct, frozen=True):
    """End the agent and all that it started."""


class Wait(Struct, frozen=True):
    """``why`` is for the user, unless the proxy has told them already. ``turn`` is the one to be issued again."""

    seconds: float
    why: str | None = None
    turn: int | None = None


class TakeCheckpoint(Struct, frozen=True):
    """With no ``reason``, only read the latest."""

    reason: str | None


class RunSetUp(Struct, frozen=True):
    command: str


class RunCheck(Struct, frozen=True):
    command: str


class Verify(Struct, frozen=True):
    """Run the check again, with its own files as they were at the start."""

    command: str


class Book(Struct, frozen=True):
    """Get a decision to the proxy."""

    report: Report


class Finish(Struct, frozen=True):
    """The state has the ending."""


Step = (
    Launch | ReadVerdict | Interrupt | EndAgent | Wait | TakeCheckpoint | RunSetUp | RunCheck | Verify | Book | Finish
)


class Cancel(Struct, frozen=True):
    """Drop the steps that are not done. An agent goes on working until it is interrupted or ended."""


class Save(Struct, frozen=True):
    pass


class Notify(Struct, frozen=True):
    """Have ``text`` go to the model with its next tool result."""

    key: str
    text: str


class Withdraw(Struct, frozen=True):
    """Drop the notices that are not delivered."""


class TurnToolsOff(Struct, frozen=True):
    reason: str


class Hold(Struct, frozen=True):
    """Have the agent's next tool wait, so that no further call can start. A launch lifts this."""

    when: When = "now"


class LookAtFiles(Struct, frozen=True):
    pass


class Show(Struct, frozen=True):
    """A line of progress. With ``keep``, it is one of the record's notes too."""

    kind: MarkKind
    text: str
    seconds: float = 0
    keep: bool = False


Command = Step | Cancel | Save | Notify | Withdraw | TurnToolsOff | Hold | LookAtFiles | Show
