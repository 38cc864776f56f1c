"""All that a run learns from its agent, whichever agent it is. Each agent's reader turns its output into these."""

from dataclasses import dataclass

from tideover.agents.spend import Spend
from tideover.verdicts import Verdict


@dataclass(frozen=True, slots=True)
class SessionOpened:
    """``id`` is what ``Session.ask`` needs to go on with this conversation."""

    id: str


@dataclass(frozen=True, slots=True)
class PromptKept:
    """The prompt is in the agent's history on disk, though no turn has answered it."""


@dataclass(frozen=True, slots=True)
class Streamed:
    """A piece of the model's reply."""


@dataclass(frozen=True, slots=True)
class Alive:
    """Any other sign of life. ``quiet`` is how long the agent may now rightly say nothing."""

    quiet: float = 0


@dataclass(frozen=True, slots=True)
class TurnEnded:
    """The model gave a whole reply. It comes before that reply's tools start, and shows that the prompt is kept."""


@dataclass(frozen=True, slots=True)
class TurnTakenBack:
    """The last reply turned out not to be whole, and its tools have not run."""


@dataclass(frozen=True, slots=True)
class Said:
    """The text of a whole reply."""

    text: str


@dataclass(frozen=True, slots=True)
class Spent:
    """``model`` prices the tokens where the agent gives no cost."""

    spend: Spend
    whole_session: bool = False
    """It is the total since the session began, not an amount to add."""
    model: str | None = None


@dataclass(frozen=True, slots=True)
class ToolStarted:
    id: str
    label: str
    """One short line: the tool's name, and its command or file."""
    call: str = ""
    """A digest that is equal for two calls that ask for the same thing."""
    is_command: bool = False
    timeout: float | None = None
    """The seconds that the model asked for, if the agent lets it ask."""


@dataclass(frozen=True, slots=True)
class ToolEnded:
    id: str
    result: str = ""
    """A digest of the result, without timings and ids that differ each time."""


@dataclass(frozen=True, slots=True)
class ToolDenied:
    """The agent's own permissions refused a call."""

    name: str


@dataclass(frozen=True, slots=True)
class Retried:
    """The agent tries a model call again by itself, after ``wait`` seconds."""

    why: str
    wait: float = 0


@dataclass(frozen=True, slots=True)
class PaidUsageSeen:
    """The subscription's limit is reached, and calls now go on at paid rates. ``resets_at`` is a Unix time."""

    resets_at: float | None = None


@dataclass(frozen=True, slots=True)
class NoticeDelivered:
    """A hook has given the model the text that ``Session.notify`` had under this key."""

    key: str


@dataclass(frozen=True, slots=True)
class Noted:
    """Something that the user should be told."""

    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Answered:
    """The agent has come to rest on a whole reply with no tool call. ``text`` may be empty."""

    text: str
    cut_short: bool = False
    """It hit the model's output limit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Failed:
    """The agent has come to rest on an error."""

    error: str
    """In the agent's own words."""
    verdict: Verdict | None = None
    """What the error itself shows: its cause, and any stated wait. It decides where the proxy has no verdict."""
    advice: str = ""
    """A sentence for the user, in case this error ends the run."""
    call: str | None = None
    """The tag of the request that failed, if the agent tags its requests."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Exited:
    """The agent's process ended with neither an answer nor an error. ``error`` has the end of its standard error."""

    error: str
    call: str | None = None


@dataclass(frozen=True, slots=True)
class Broken:
    """The agent will not start, cannot run commands, or prints what we cannot read. Trying again cannot help."""

    error: str


@dataclass(frozen=True, slots=True)
class SessionGone:
    """The agent could not open the session that it was to go on with."""

    error: str


@dataclass(frozen=True, slots=True)
class LoopDetected:
    """The agent has stopped the model for repeating itself."""

    error: str


@dataclass(frozen=True, slots=True)
class StoppedByUser:
    """A hook or a limit of the user's own has stopped the agent."""

    reason: str


AgentResult = Answered | Failed | Exited | Broken | SessionGone | LoopDetected | StoppedByUser
"""How one ``Session.ask`` ends."""

AgentEvent = (
    SessionOpened
    | PromptKept
    | Streamed
    | Alive
    | TurnEnded
    | TurnTakenBack
    | Said
    | Spent
    | ToolStarted
    | ToolEnded
    | ToolDenied
    | Retried
    | PaidUsageSeen
    | NoticeDelivered
    | Noted
)
"""What happens on the way there."""
