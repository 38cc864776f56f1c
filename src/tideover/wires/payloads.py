"""JSON from providers and clients, which may have any shape."""

import contextlib
import hashlib
import json
from typing import Any

import msgspec

Json = dict[str, Any]

_decode = msgspec.json.Decoder().decode


class _Head(msgspec.Struct):
    model: Any = None
    stream: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None


class _Conversation(msgspec.Struct):
    model: msgspec.Raw = msgspec.Raw(b"null")
    messages: msgspec.Raw = msgspec.Raw(b"null")
    input: msgspec.Raw = msgspec.Raw(b"null")


class Request(msgspec.Struct, frozen=True):
    """The few things that the proxy reads from a request body."""

    model: str
    stream: bool
    max_output: int | None


def load(data: bytes) -> Any:
    """Decode JSON, or return ``None``."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        pass
    # Valid JSON can hold half a surrogate pair, as when a delta ends inside an emoji. msgspec refuses it,
    # and so would every file, socket and database that the text went on to.
    try:
        value = json.loads(data.decode(errors="replace"))
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def obj(value: object) -> Json:
    """``value`` if it is an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def count(value: object) -> int | None:
    """``value`` if it can be a number of tokens."""
    return value if type(value) is int and 0 <= value < 2**31 else None


def read_request(body: bytes) -> Request:
    try:
        head = msgspec.json.decode(body, type=_Head)
    except (ValueError, RecursionError):
        head = msgspec.convert(obj(load(body)), _Head)
    model = head.model if isinstance(head.model, str) and head.model.isprintable() else ""
    limit = count(head.max_output_tokens or head.max_completion_tokens or head.max_tokens)
    return Request(model[:200], head.stream is True, limit)


def conversation_digest(body: bytes) -> bytes:
    with contextlib.suppress(ValueError, RecursionError):
        body = msgspec.json.encode(msgspec.json.decode(body, type=_Conversation))
    return hashlib.sha256(body).digest()


def with_model(body: bytes, model: str) -> bytes:
    """The same request for another model. Every other value keeps its bytes."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return dump(obj(load(body)) | {"model": model})
    return msgspec.json.encode({**fields, "model": model})
