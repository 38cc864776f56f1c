"""All that a run learns from its agent, whichever agent it is. Each agent's reader turns its output into these."""

from msgspec import Struct

from tideover.agents.spend import Spend
from tideover.verdicts import Verdict


class SessionOpened(Struct, frozen=True):
    """``id`` is what ``Session.ask`` needs to go on with this conversation."""

    id: str


class PromptKept(Struct, frozen=True):
    """The prompt is in the agent's history on disk, though no turn has answered it."""


class Streamed(Struct, frozen=True):
    """A piece of the model's reply."""


class Alive(Struct, frozen=True):
    """Any other sign of life. ``quiet`` is how long the agent may now rightly say nothing."""

    quiet: float = 0


class TurnEnded(Struct, frozen=True):
    """The model gave a whole reply. It comes before that reply's tools start, and shows that the prompt is kept."""


class TurnTakenBack(Struct, frozen=True):
    """The last reply turned out not to be whole, and its tools have not run."""


class Said(Struct, frozen=True):
    """The text of a whole reply."""

    text: str


class Spent(Struct, frozen=True):
    """``model`` prices the tokens where the agent gives no cost."""

    spend: Spend
    whole_session: bool = False
    """It is the total since the session began, not an amount to add."""
    model: str | None = None


class ToolStarted(Struct, frozen=True):
    id: str
    label: str
    """One short line: the tool's name, and its command or file."""
    call: str = ""
    """A digest that is equal for two calls that ask for the same thing."""
    is_command: bool = False
    timeout: float | None = None
    """The seconds that the model asked for, if the agent lets it ask."""


class ToolEnded(Struct, frozen=True):
    id: str
    result: str = ""
    """A digest of the result, without timings and ids that differ each time."""


class ToolDenied(Struct, frozen=True):
    """The agent's own permissions refused a call."""

    name: str


class Retried(Struct, frozen=True):
    """The agent tries a model call again by itself, after ``wait`` seconds."""

    why: str
    wait: float = 0


class PaidUsageSeen(Struct, frozen=True):
    """The subscription's limit is reached, and calls now go on at paid rates. ``resets_at`` is a Unix time."""

    resets_at: float | None = None


class NoticeDelivered(Struct, frozen=True):
    """A hook has given the model the text that ``Session.notify`` had under this key."""

    key: str


class Noted(Struct, frozen=True):
    """Something that the user should be told."""

    text: str


class Answered(Struct, frozen=True, kw_only=True):
    """The agent has come to rest on a whole reply with no tool call. ``text`` may be empty."""

    text: str
    cut_short: bool = False
    """It hit the model's output limit."""


class Failed(Struct, frozen=True, kw_only=True):
    """The agent has come to rest on an error."""

    error: str
    """In the agent's own words."""
    verdict: Verdict | None = None
    """What the error itself shows: its cause, and any stated wait. It decides where the proxy has no verdict."""
    advice: str = ""
    """A sentence for the user, in case this error ends the run."""
    call: str | None = None
    """The tag of the request that failed, if the agent tags its requests."""


class Exited(Struct, frozen=True, kw_only=True):
    """The agent's process ended with neither an answer nor an error. ``error`` has the end of its standard error."""

    error: str
    call: str | None = None


class Broken(Struct, frozen=True):
    """The agent will not start, cannot run commands, or prints what we cannot read. Trying again cannot help."""

    error: str


class SessionGone(Struct, frozen=True):
    """The agent could not open the session that it was to go on with."""

    error: str


class LoopDetected(Struct, frozen=True):
    """The agent has stopped the model for repeating itself."""

    error: str


class StoppedByUser(Struct, frozen=True):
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
