"""What we keep of an agent's session. The conversation itself stays in the agent's own files."""

from pathlib import Path

import msgspec

from tideover.agents.protocol import AgentResult, Transcript
from tideover.agents.spend import Spend
from tideover.errors import TideoverError

FILE = "session.json"


class Session(msgspec.Struct, kw_only=True):
    id: str | None = None
    """The agent's own id for it."""
    told: list[str] = []
    unanswered: set[str] = set()
    undelivered: list[str] = []
    """Prompts that may not be in the agent's history. They go with the next launch."""
    turns: int = 0
    last_said: str | None = None
    answer: str | None = None
    """Set while the session ends on an answer."""
    cut_short: bool = False
    spend: Spend = Spend()

    def tell(self, text: str) -> None:
        self.told.append(text)
        self.unanswered.add(text)

    def ask(self, text: str) -> None:
        self.tell(text)
        self.undelivered.append(text)
        self.answer, self.cut_short = None, False

    def end_turn(self) -> None:
        self.turns += 1
        self.unanswered -= {*self.undelivered, *self.told[-1:]}
        self.undelivered = []

    def settle(self, settled: AgentResult) -> None:
        self.answer, self.cut_short = settled.answer, settled.cut_short

    def transcript(self) -> Transcript:
        poor = self.answer == "" or self.cut_short
        return Transcript(told=[*self.told], unanswered={*self.unanswered}, last_said=self.last_said, poor_reply=poor)

    def save(self, folder: Path) -> None:
        """A kill at any moment leaves a whole file."""
        draft = folder / f"{FILE}.new"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(folder / FILE)


def load(folder: Path) -> Session:
    file = folder / FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=Session) if file.exists() else Session()
    except (OSError, msgspec.DecodeError) as error:
        raise TideoverError(f"cannot read {file}: {error}; start a new run") from None
