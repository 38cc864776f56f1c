"""Where a run stands. With its ``RunSpec`` and its log of prompts, this is all that ``resume`` needs."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from tideover.agents.spend import Spend
from tideover.records import DEFAULT_AGENT, Check, Ending, Session
from tideover.run.dialogue import Queue
from tideover.run.remedies import Tried
from tideover.workspace.workspace import Place


class Phase(StrEnum):
    PREPARING = "preparing"
    WORKING = "working"
    WAITING = "waiting"
    CHECKING = "checking"
    WRITING_UP = "writing_up"
    FINISHING = "finishing"
    DONE = "done"


class RunState(Struct, kw_only=True):
    """It does not grow with the work: the texts of prompts and answers are in the log, and are named by number."""

    version: Literal[1] = 1
    id: str
    phase: Phase = Phase.PREPARING
    place: Place | None = None
    scratch: str | None = None
    """The lease's temporary folder. It can hold a key, so whoever finds it left behind removes it."""
    is_set_up: bool = False
    checked_before: bool = False
    """The check has had its run before the work."""

    agent: str = DEFAULT_AGENT
    session: str | None = None
    """The agent's own id for the conversation."""
    session_turns: int = 0
    session_spend: Spend = Spend()
    briefed_until: str | None = None
    """The time in the system prompt, which must not change under a turn that is issued again."""
    sessions: list[Session] = []
    hand_off: str | None = None
    """Why the last session ended, until the next one has been given its first prompt."""

    queue: Queue = field(default_factory=Queue)
    answered: bool = True
    """The agent owes no answer, so the next prompt or the check is due."""
    warned: bool = False
    """The model has been told that its time is up, or nearly."""
    go_on: str | None = None
    """What a resumed session must be told, if the user gives no instruction."""
    last_said: str | None = None
    last_commands: list[str] = []
    denied_tools: list[str] = []

    check: Check | None = None
    tried: Tried = field(default_factory=Tried)
    limits: dict[str, float] = {}
    """The Unix time until which each agent's provider takes no call."""

    ending: Ending | None = None
    """From ``FINISHING`` on."""

    def begin_session(self, agent: str, reason: str) -> None:
        """The next prompt goes to a new conversation, which starts from a hand-off."""
        self.agent, self.hand_off = agent, reason
        self.session, self.session_turns, self.session_spend = None, 0, Spend()
        self.warned, self.go_on = False, None
        self.sessions.append(Session(agent, reason))

    def renew(self, *, keep_limits: bool) -> None:
        """Make ready for a new lease. The user may have mended whatever ended the last one."""
        self.phase, self.ending, self.tried = Phase.PREPARING, None, Tried()
        if not keep_limits:
            self.limits = {}
