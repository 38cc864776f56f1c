"""What every wire must be able to say about a request and its response."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from tideover.records import Usage
from tideover.verdicts import Cause, Verdict
from tideover.wires import billing, framing, payloads, sse
from tideover.wires.billing import Charge
from tideover.wires.payloads import Fields, Json, Request, count, dump, objects, printable, text

COMMENT = b": keepalive\n\n"
_MCP_CALL = re.compile(rb'"type": ?"mcp_(?:call|tool_use)"')
_ID_FIELD = re.compile(rb"(?:^|[\r\n])id:")


class Wire(ABC):
    """The class knows the wire's paths, requests, framing and errors. An instance follows one response.

    The defaults are those of OpenAI's wires, which most others imitate.
    """

    name: ClassVar[str]
    path: ClassVar[str]
    """How the wire's usual path ends."""
    ending: ClassVar[str]
    """What a whole stream ends with, for messages."""
    opening: ClassVar[str | None] = None
    """The type of the event that a stream starts with, if it has one."""
    framer: ClassVar[type[framing.Framer]] = sse.Framer
    deltas: ClassVar["msgspec.json.Decoder[Any] | None"] = None
    """A fast path that a wire may have. It decodes an array of plain deltas, and refuses any other event."""
    content_type: ClassVar[str] = "text/event-stream"
    keepalive: ClassVar[bytes] = COMMENT
    """Bytes that every client of the wire ignores between events."""
    keepalive_event: ClassVar[bytes | None] = None
    """For clients whose idle timer only an event resets, where ``keepalive`` is not one."""
    overflow_code: ClassVar[str | None] = "context_length_exceeded"
    """The error code that makes the wire's agents compact. Inside a 200 they have no status to go by."""

    def __init__(self, needs_finish_reason: bool = True) -> None:
        self.needs_finish_reason = needs_finish_reason
        self.output = False
        """Text, thinking or a tool call has come."""
        self.output_size = 0
        """Characters of text, thinking and arguments so far."""
        self.opened = False
        """A part of the answer has been opened, though it may still be empty."""
        self.tool_call = False
        """A call of one of the client's tools has begun."""
        self.effect: str | None = None
        """The name of a provider-run tool that can change something, once it has begun."""
        self.ended = False
        """The wire's last event has come."""
        self.error: Json | None = None
        """A failure that the wire states in a way of its own, such as a finish reason."""
        self.broken: Verdict | None = None
        """Set when an event shows that the stream can no longer be whole."""
        self.reported: Json = {}
        """The provider's usage object."""
        self.price_context: dict[str, str] = {}

    # The request.

    @classmethod
    def serves(cls, path: str) -> bool:
        """Whether a POST to ``path``, which may have any prefix and has no query, is a model call on this wire."""
        return path.endswith(cls.path)

    @classmethod
    def read_request(cls, path: str, body: bytes) -> Request:
        fields = Fields(body)
        limit = count(fields["max_output_tokens"] or fields["max_completion_tokens"] or fields["max_tokens"])
        model = cls.model_in(path) or fields["model"]
        return cls.request(fields, model, fields["stream"] is True, limit)

    @classmethod
    def request(cls, fields: Fields, model: object, stream: bool, limit: int | None) -> Request:
        effects = cls.offers_effects(fields)
        return Request(printable(model), stream, limit, not (effects or cls.keeps_state(fields)), effects)

    @classmethod
    def model_in(cls, path: str) -> str | None:
        """The model, where the path names it."""
        return None

    @classmethod
    def offers_effects(cls, fields: Fields) -> bool:
        """Whether the request offers a provider-run tool that can change something."""
        kinds = (text(tool.get("type")) for tool in objects(fields["tools"]))
        return any(kind.startswith("mcp") for kind in kinds) or bool(fields["mcp_servers"])

    @classmethod
    def keeps_state(cls, fields: Fields) -> bool:
        return False

    @classmethod
    def with_model(cls, path: str, body: bytes, model: str) -> tuple[str, bytes]:
        """The same request for another model."""
        return path, payloads.with_model(body, model)

    # The response.

    @property
    def begun(self) -> bool:
        """The model has begun, if only to reason in silence. From here on the attempt may be billed."""
        return self.opened or self.output

    @abstractmethod
    def read(self, event: Json) -> bool:
        """Take in one event. Return whether it adds something: repeats and white space do not."""

    def read_deltas(self, deltas: Sequence[Any]) -> int | None:
        """Take in events that ``deltas`` has decoded, to the same effect as ``read``. Return how many add something.

        Return ``None``, having changed nothing, if they need ``read`` after all.
        """
        return None

    def add_all(self, pieces: list[str]) -> int:
        """``add`` for one piece of each of several events, once there is output."""
        self.output_size += sum(map(len, pieces))
        return len(pieces) - pieces.count("") - sum(map(str.isspace, pieces))

    def add(self, piece: object) -> bool:
        """Count a piece of text, thinking or arguments. Return whether it is more than white space."""
        if type(piece) is not str or not piece:
            return False
        self.output = True
        self.output_size += len(piece)
        return not piece.isspace()

    @classmethod
    def as_document(cls, value: object) -> Json | None:
        """What ``read_document`` takes, given the decoded body of a response that was not streamed."""
        return value if isinstance(value, dict) else None

    def read_fragment(self, fragment: bytes) -> None:
        """Take in JSON that was cut. It may show that a tool with effects has begun."""
        if self.effect is None and _MCP_CALL.search(fragment):
            self.effect = "an MCP tool"

    @abstractmethod
    def read_document(self, document: Json) -> None:
        """Take in a response that was not streamed."""

    def read_done(self) -> Verdict | None:
        """Take in ``[DONE]``. One that comes too early is a cut, and is not passed on: SDKs stop reading there."""
        return self.without_ending()

    def without_ending(self) -> Verdict:
        """The verdict on a stream that ends cleanly between events, before its ending. It may lack nothing else."""
        return self.cut()

    def cut(self) -> Verdict:
        return Verdict(Cause.TRUNCATED, f"the stream ended without {self.ending}")

    def whole(self, clean: bool) -> bool:
        """Whether the stream has its ending if it stops here. ``clean`` is a proper end of the HTTP body."""
        return self.ended

    def check(self) -> Verdict | None:
        """What is wrong with the structure of a stream or document that has its ending. See ``structure``."""
        return None

    @abstractmethod
    def usage(self) -> Usage | None: ...

    def billed(self) -> list[Charge]:
        """The parts to price."""
        usage = self.credible(self.usage())
        searches = self.web_searches()
        return [Charge(usage, web_searches=searches, price_context=self.price_context)] if usage else []

    def credible(self, usage: Usage | None) -> Usage | None:
        """A count of no output tokens beside real output is a placeholder. It becomes unknown, and is estimated."""
        if usage and usage.output_tokens == 0 and self.output_size:
            return msgspec.structs.replace(usage, output_tokens=None)
        return usage

    def web_searches(self) -> int:
        return billing.web_searches(self.reported)

    def cost(self) -> float | None:
        """The provider's own figure, in dollars."""
        return billing.stated_cost(self.reported)

    # What we write to a client.

    @classmethod
    def after_keepalive(cls, events: bytes) -> bytes:
        """A response's first events, as they must be sent when a keepalive went before them."""
        return events.removeprefix(sse.BOM)

    @classmethod
    def keepalive_after(cls, events: bytes, keepalive: bytes) -> bytes:
        """The keepalive to use once the client has had ``events``, given the one in use."""
        # Once an event has had an id, the OpenAI SDK takes any blank line for an empty event, and fails to parse it.
        has_id = keepalive is COMMENT and b"id:" in events and _ID_FIELD.search(events)
        return COMMENT[:-1] if has_id else keepalive

    @classmethod
    def sdk_raises(cls, name: bytes, event: Json) -> bool:
        """Whether the official SDK raises on this error event. If not, the stream would look whole."""
        return name != framing.UNFRAMED and bool(event.get("error"))

    @classmethod
    def error_type(cls, cause: Cause, status: int) -> str:
        return "server_error" if status >= 500 or status == 429 else "invalid_request_error"

    @classmethod
    def our_error(cls, cause: Cause, status: int, message: str) -> Json:
        """An error object in our own words, for ``error_body`` and ``error_events``."""
        return {"type": cls.error_type(cause, status), "code": cause.value, "message": message}

    @classmethod
    def their_error(cls, cause: Cause, status: int, error: Mapping[str, Any]) -> Json:
        """A provider's error object, with what the wire's clients need in order to read it."""
        fitted = dict(error)
        if fitted.get("type") in (None, "error"):
            fitted["type"] = cls.error_type(cause, status)
        if cause is Cause.CONTEXT_OVERFLOW and cls.overflow_code:
            fitted["code"] = cls.overflow_code
        elif "code" in fitted and not isinstance(fitted["code"], str):
            fitted["code"] = cause.value  # Codex cannot parse a number here
        return fitted

    @classmethod
    def error_body(cls, error: Mapping[str, Any]) -> Json:
        return {"error": error}

    @classmethod
    def error_events(cls, error: Mapping[str, Any]) -> bytes:
        """An error after status 200. Clients need both the event's name and the nested object."""
        return sse.encode(dump(cls.error_body(error)), "error")
