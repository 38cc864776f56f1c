"""What is done about each trouble. No I/O.

The next remedy in a row is tried only if the last brought no progress, and progress starts the row afresh. When a row
is used up, the run ends. A deliberate stop is no trouble, and so has no row.
"""

from collections.abc import Collection
from enum import StrEnum

from msgspec import Struct


class Trouble(StrEnum):
    CUT = "cut"
    """A cut stream, an overload, or a short rate limit."""
    SILENT = "silent"
    CRASH = "crash"
    REFUSED = "refused"
    """A full context, or a session that the provider refuses."""
    SESSION_GONE = "session_gone"
    POOR_ANSWER = "poor_answer"
    """An answer that is empty or cut short."""
    LOOP = "loop"
    CHECK_FAILS = "check_fails"
    """Several rounds in which the check fails and nothing changes."""
    USAGE_LIMIT = "usage_limit"
    UNUSABLE = "unusable"
    """A refused login, an empty account, an agent or sandbox that cannot start, a provider that never works."""


class Remedy(StrEnum):
    RELAUNCH = "relaunch"
    TELL_MODEL = "tell_model"
    FRESH_SESSION = "fresh_session"
    NEXT_AGENT = "next_agent"
    WAIT = "wait"


RELAUNCH, TELL_MODEL, FRESH_SESSION, NEXT_AGENT, WAIT = Remedy

REMEDIES: dict[Trouble, tuple[Remedy, ...]] = {
    Trouble.CUT: (RELAUNCH,),
    Trouble.SILENT: (RELAUNCH, RELAUNCH, RELAUNCH, RELAUNCH, NEXT_AGENT, RELAUNCH),
    Trouble.CRASH: (RELAUNCH, RELAUNCH, RELAUNCH, RELAUNCH, NEXT_AGENT),
    Trouble.REFUSED: (RELAUNCH, FRESH_SESSION, NEXT_AGENT),
    Trouble.SESSION_GONE: (FRESH_SESSION, NEXT_AGENT),
    Trouble.POOR_ANSWER: (TELL_MODEL, TELL_MODEL, NEXT_AGENT),
    Trouble.LOOP: (TELL_MODEL, FRESH_SESSION, NEXT_AGENT),
    Trouble.CHECK_FAILS: (TELL_MODEL, FRESH_SESSION, NEXT_AGENT),
    Trouble.USAGE_LIMIT: (NEXT_AGENT, WAIT),
    Trouble.UNUSABLE: (NEXT_AGENT,),
}
PASSING = {Trouble.CUT, Trouble.SILENT, Trouble.USAGE_LIMIT}
"""Time heals these, so their last remedy is repeated, for as long as the lease and the turn's ladder allow."""
NEED_A_CHANGE = {Trouble.LOOP, Trouble.CHECK_FAILS}
"""After these, progress is a changed file. After a poor answer it is a tool call, and otherwise a whole turn."""
MAX_IDLE_SESSIONS = 3
"""A fresh session can get whole turns and then meet the same trouble, so only so many may pass with no changed file."""


class Tried(Struct, kw_only=True):
    """What has been tried since the last progress."""

    rows: dict[Trouble, int] = {}
    """How far along each row."""
    idle_sessions: int = 0
    idle_rounds: int = 0
    questions: int = 0
    """Answers that ended on a question, since a file last changed."""
    told_of_check_files: bool = False
    agents_out: list[str] = []
    """Those whose remedies are used up."""

    def next(self, trouble: Trouble, possible: Collection[Remedy]) -> Remedy | None:
        """Take the next remedy of the row that is possible."""
        row = REMEDIES[trouble]
        start = min(self.rows.get(trouble, 0), len(row) - (trouble in PASSING))
        for place in range(start, len(row)):
            if row[place] in possible and (row[place] is not FRESH_SESSION or self.idle_sessions < MAX_IDLE_SESSIONS):
                self.rows[trouble] = place + 1
                return row[place]
        return None

    def turn_ended(self) -> None:
        self.rows = {each: n for each, n in self.rows.items() if each in NEED_A_CHANGE or each is Trouble.POOR_ANSWER}

    def file_changed(self) -> None:
        self.rows = {each: n for each, n in self.rows.items() if each not in NEED_A_CHANGE}
        self.idle_sessions = self.idle_rounds = self.questions = 0

    def agent_changed(self) -> None:
        self.rows, self.idle_sessions, self.idle_rounds = {}, 0, 0
