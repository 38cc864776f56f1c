"""The few things that we need to learn from an agent's output, whichever agent it is."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from tideover.agents.protocol import AgentResult
from tideover.agents.spend import Spend
from tideover.providers import classify
from tideover.verdicts import Cause, Verdict
from tideover.wires.payloads import Json, count

_LABEL_LENGTH = 200
_SUBJECTS = ("command", "file_path", "filePath", "path", "dir_path", "pattern", "url", "query", "description")


@dataclass(frozen=True, slots=True)
class SessionOpened:
    id: str


@dataclass(frozen=True, slots=True)
class TurnEnded:
    """The model gave a whole reply."""


@dataclass(frozen=True, slots=True)
class TurnTakenBack:
    """The last reply turned out not to be whole, and its tools have not run."""


@dataclass(frozen=True, slots=True)
class Said:
    """The text of a whole reply."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolStarted:
    id: str
    name: str
    arguments: Json

    @property
    def label(self) -> str:
        subject = next((self.arguments[key] for key in _SUBJECTS if self.arguments.get(key)), "")
        return " ".join([self.name, *str(subject)[: 10 * _LABEL_LENGTH].split()])[:_LABEL_LENGTH]


@dataclass(frozen=True, slots=True)
class ToolEnded:
    id: str


@dataclass(frozen=True, slots=True)
class ToolDenied:
    """The agent's own permissions refused a call."""

    name: str


@dataclass(frozen=True, slots=True)
class Spent:
    spend: Spend
    whole_session: bool = False
    """It is the total since the session began, not an amount to add."""


@dataclass(frozen=True, slots=True)
class Noted:
    """Something that the user should be told."""

    text: str


@dataclass(frozen=True, slots=True)
class Failing:
    """The agent is about to retry this error in a harmful way. It is to be ended, and the harness retries."""

    settled: AgentResult


Event = (
    SessionOpened
    | TurnEnded
    | TurnTakenBack
    | Said
    | ToolStarted
    | ToolEnded
    | ToolDenied
    | Spent
    | Noted
    | Failing
    | AgentResult
)


class Reader:
    """Turns the output of one launch into events. If it yields several ``AgentResult``, the last one stands."""

    def read(self, record: Json) -> Iterator[Event]:
        """Read a line of standard output. It may have any shape."""
        raise NotImplementedError

    def read_stderr(self, line: str) -> Iterator[Event]:
        yield from ()

    def finish(self, status: int) -> Iterator[Event]:
        """The agent has exited by itself."""
        yield from ()


def turn(text: str) -> tuple[Event, ...]:
    return TurnEnded(), Said(text)


def failure(words: str, status: int | None = None, otherwise: Cause | None = None) -> AgentResult:
    """Judge an agent's error. ``status`` is the provider's, and ``otherwise`` is the cause if nothing else tells."""
    verdict = classify.of_text(words if status is None else f"HTTP {status}: {words}", time.time())
    if verdict is None and otherwise is not None:
        verdict = Verdict(otherwise, "the agent reported an error", message=words)
    return AgentResult(error=words, verdict=verdict)


def http_status(value: object) -> int | None:
    return status if (status := count(value)) in range(400, 600) else None
