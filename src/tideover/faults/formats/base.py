"""What the scripted provider must be able to write on every wire."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

from tideover.faults.model import Answer
from tideover.wires import sse
from tideover.wires.payloads import Json, dump

OUTPUT_TOKENS = 70
CACHED_TOKENS = 500
UNTIMED_LIMIT = (
    "You've reached your usage limit for this billing cycle. Your quota will be refreshed in the next cycle."
)


class Part(Enum):
    """What an event holds. Each event is tagged, so that a fault can cut at the right place."""

    OPENING = auto()
    TEXT = auto()
    ARGUMENTS = auto()
    STRUCTURE = auto()
    ENDING = auto()


Events = Iterator[tuple[Part, bytes]]


@dataclass(frozen=True)
class Refusal:
    """An HTTP error response."""

    status: int
    body: Json
    headers: dict[str, str]


class Format(ABC):
    wire: ClassVar[str]
    content_type: ClassVar[str] = "text/event-stream"

    @abstractmethod
    def document(self, answer: Answer, model: str, serial: int) -> Json:
        """The answer, not streamed. ``serial`` makes its ids unique."""

    @abstractmethod
    def stream(self, answer: Answer, model: str, serial: int) -> Events: ...

    @abstractmethod
    def refusal(self, fault: str, wait: float = 0, now: float = 0) -> Refusal:
        """The response for a fault that is an HTTP status. A limit ends ``wait`` seconds after ``now``."""

    def paid_headers(self, fault: str, wait: float, now: float) -> dict[str, str]:
        """How a subscription says that an answer is at paid rates. The plan resets ``wait`` seconds after ``now``."""
        return {}

    def error_event(self) -> bytes:
        """An overload, reported inside a stream."""
        return sse.encode(dump(self.refusal("overload").body), "error")

    def keepalive(self) -> bytes:
        return b": ping\n\n"


def words(answer: Answer) -> list[str]:
    return re.findall(r"\s*\S+\s*", answer.text)


def argument_pieces(answer: Answer) -> list[str]:
    text = json.dumps(answer.arguments)
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def named_event(kind: str, **fields: Any) -> bytes:
    return sse.encode(dump({"type": kind, **fields}), kind)


def retry_after(fault: str, wait: float) -> dict[str, str]:
    return {"retry-after": f"{wait:g}"} if fault == "rate-limit" and wait else {}
