"""What every wire must be able to say about one response."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from tideover.records import Usage
from tideover.verdicts import Cause, Verdict
from tideover.wires import sse
from tideover.wires.payloads import Json, count, dump, obj

_TICKS_PER_DOLLAR = 1e10


class Wire(ABC):
    """An instance follows one response, event by event. The class writes the wire's errors."""

    name: ClassVar[str]
    path: ClassVar[str]
    ending: ClassVar[str]
    """What a whole stream ends with, for messages."""

    def __init__(self, needs_finish_reason: bool = True) -> None:
        self.needs_finish_reason = needs_finish_reason
        self.output = False
        self.ended = False
        """The wire's last event has come."""
        self.error: Json | None = None
        self.reported: Json = {}
        """The provider's usage object."""

    @abstractmethod
    def read(self, event: Json) -> bool:
        """Take in one event. Return whether it was a real one, and not a keepalive."""

    @abstractmethod
    def read_document(self, document: Json) -> None:
        """Take in a response that was not streamed."""

    @abstractmethod
    def usage(self) -> Usage | None: ...

    def read_done(self) -> Verdict | None:
        """Take in ``[DONE]``. One that comes too early is a cut, and is not passed on: SDKs stop reading there."""
        return Verdict(Cause.TRUNCATED, f"the stream ended without {self.ending}")

    def whole(self, clean: bool) -> bool:
        """Whether the stream is whole if it stops here. ``clean`` is a proper end of the HTTP body."""
        return self.ended

    def billed(self) -> list[tuple[str | None, Usage]]:
        """What is charged for, each part with its model where that is not the request's."""
        usage = self.usage()
        return [(None, usage)] if usage else []

    def cost(self) -> float | None:
        """The provider's own figure, in dollars."""
        cost = self.reported.get("cost")
        cost = _dollars(cost.get("total_cost") if isinstance(cost, dict) else cost)
        if cost is not None and self.reported.get("is_byok") is True:
            return cost + (_dollars(obj(self.reported.get("cost_details")).get("upstream_inference_cost")) or 0)
        ticks = _dollars(self.reported.get("cost_in_usd_ticks"))
        return ticks / _TICKS_PER_DOLLAR if cost is None and ticks is not None else cost

    @classmethod
    def sdk_raises(cls, name: bytes, event: Json) -> bool:
        """Whether the official SDK raises on this error event. If not, the stream would look whole."""
        return name != sse.ERROR_FIELD and bool(event.get("error"))

    @classmethod
    def error_type(cls, cause: Cause, status: int) -> str:
        return "server_error" if status >= 500 or status == 429 else "invalid_request_error"

    @classmethod
    def error_body(cls, error: Mapping[str, Any]) -> Json:
        return {"error": error}

    @classmethod
    def error_events(cls, error: Mapping[str, Any]) -> bytes:
        """An error after status 200. Clients need both the event's name and the nested object."""
        return sse.encode(dump(cls.error_body(error)), "error")


def openai_usage(reported: Json, input_name: str, output_name: str) -> Usage | None:
    """Usage on the two OpenAI wires, whose input count includes cached tokens."""
    read, written = count(reported.get(input_name)), count(reported.get(output_name))
    if not (read or written):  # zeros are a placeholder
        return None
    details = obj(reported.get(f"{input_name}_details"))
    cache_read = (
        details.get("cached_tokens")
        or reported.get("prompt_cache_hit_tokens")
        or reported.get("cache_read_input_tokens")
    )
    cache_write = details.get("cache_write_tokens") or reported.get("cache_creation_input_tokens")
    return Usage(read, written, count(cache_read) or 0, count(cache_write) or 0)


def _dollars(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e18 else None
