"""Claude on Amazon Bedrock's InvokeModel: the events of Anthropic Messages, each in base64 inside a binary frame."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from tideover.verdicts import Cause
from tideover.wires import eventstream, framing
from tideover.wires.framing import Event, FramingError
from tideover.wires.messages import Messages
from tideover.wires.payloads import Fields, Json, Request, count, dump, load, obj, text

_WHOLE, _STREAMED = "invoke", "invoke-with-response-stream"
# The only exceptions that a stream can carry.
_EXCEPTIONS = {
    f"{name}Exception".lower(): f"{name}Exception"
    for name in ("internalServer", "modelStreamError", "modelTimeout", "serviceUnavailable", "throttling", "validation")
}
_JSON = {":content-type": "application/json"}


class Framer(eventstream.Framer):
    def events(self, whole: bytes) -> Iterator[Event]:
        for start, end, headers, payload in eventstream.frames(whole):
            kind = headers.get(":message-type")
            if kind == "exception":
                error = {"message": payload.decode(errors="replace"), **obj(load(payload))}
                yield start, end, framing.ERROR, dump({"error": error | {"type": headers.get(":exception-type")}})
            elif kind == "error":
                error = {"type": headers.get(":error-code"), "message": headers.get(":error-message")}
                yield start, end, framing.ERROR, dump({"error": error})
            elif headers.get(":event-type") == "chunk":
                yield start, end, b"", _event_in(payload)


def _event_in(payload: bytes) -> bytes:
    try:
        return base64.b64decode(obj(load(payload))["bytes"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise FramingError("a frame holds no event") from None


def _split(path: str) -> tuple[str, str, str]:
    """A path's part up to ``/model/``, its model, and its action with any query. A model's ARN may hold slashes."""
    bare_path, mark, query = path.partition("?")
    head, _, action = bare_path.rpartition("/")
    prefix, folder, model = head.rpartition("/model/")
    return prefix + folder, model, action + mark + query


def _chunk(event: Json) -> bytes:
    payload = dump({"bytes": base64.b64encode(dump(event)).decode()})
    return eventstream.encode({":event-type": "chunk", **_JSON, ":message-type": "event"}, payload)


class BedrockInvoke(Messages):
    name = "bedrock-invoke"
    path = "/invoke"
    framer = Framer
    content_type = eventstream.CONTENT_TYPE
    keepalive = _chunk({"type": "ping"})

    @classmethod
    def serves(cls, path: str) -> bool:
        """Other makers' models, such as ``us.meta.llama4``, have the same paths and formats of their own."""
        name = (cls.model_in(path) or "").rpartition("/")[2]
        return bool(name) and ("." not in name or "anthropic." in name or "claude" in name)

    @classmethod
    def model_in(cls, path: str) -> str | None:
        before, model, action = _split(path)
        return unquote(model) if before and action.partition("?")[0] in (_WHOLE, _STREAMED) else None

    @classmethod
    def read_request(cls, path: str, body: bytes) -> Request:
        fields, stream = Fields(body), path.partition("?")[0].endswith(_STREAMED)
        return cls.request(fields, cls.model_in(path), stream, count(fields["max_tokens"]))

    @classmethod
    def with_model(cls, path: str, body: bytes, model: str) -> tuple[str, bytes]:
        before, _, action = _split(path)
        return f"{before}{quote(model, safe='')}/{action}", body

    @classmethod
    def error_type(cls, cause: Cause, status: int) -> str:
        if status in (401, 402, 403):
            return "AccessDeniedException"
        return "ServiceUnavailableException" if status >= 500 or status == 429 else "ValidationException"

    @classmethod
    def error_body(cls, error: Mapping[str, Any]) -> Json:
        return {"__type": error.get("type"), "message": error.get("message")}

    @classmethod
    def error_events(cls, error: Mapping[str, Any]) -> bytes:
        """An error that has no exception of its own goes as the one that clients do not retry."""
        name = _EXCEPTIONS.get(text(error.get("type")).lower(), "validationException")
        headers = {":exception-type": name, **_JSON, ":message-type": "exception"}
        return eventstream.encode(headers, dump({"message": error.get("message")}))
