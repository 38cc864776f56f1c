"""JSON from providers and clients, which may have any shape and size."""

import contextlib
import gc
import hashlib
import json
import re
from itertools import islice
from typing import Any

import msgspec

Json = dict[str, Any]

MAX_VALUES = 1_000_000
"""In one JSON text. Decoding takes time and memory for each value, however short it is."""
TOO_MANY_VALUES = f"its JSON passed the limit of {MAX_VALUES:,} values"

_MAX_FIELDS = 1000
_MAX_ERROR_VALUES = 300
_LARGE = 100_000
_MAX_DIGITS = 40
_MAX_FRACTIONS = 150_000
_NOT_A_MARK = bytes(set(range(256)) - set(b"[{,"))
# Valid JSON can hold half a surrogate pair, as when a client cuts a text inside an emoji, and msgspec refuses it.
# Such escapes are hidden while a request is read. The stand-ins hold bytes that UTF-8 never does.
_SURROGATES = {b"\\ud": b"\\/\xff", b"\\uD": b"\\/\xfe"}
_HALF_PAIR = re.compile(rb"\\ud(?:[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f]..)", re.IGNORECASE)
# Codex names its session in the last, and Claude Code in metadata.user_id.
_WHOSE_TURNS = ("model", "previous_response_id", "conversation", "prompt_cache_key")
_NULL = msgspec.Raw(b"null")

_decode = msgspec.json.Decoder(float_hook=float).decode  # msgspec's own conversion is ten times slower at its worst


class LimitError(Exception):
    """A request's JSON passes a limit. The message says which."""


class Request(msgspec.Struct, frozen=True):
    """The few things that the proxy reads from a request."""

    model: str
    stream: bool
    max_output: int | None
    repeatable: bool = True
    """False if it offers a provider-run tool with effects, or keeps state at the provider."""
    offers_effects: bool = False
    """It offers a provider-run tool that can change something."""


class _Name(str):
    """A field's name. msgspec calls a hook for each, which lets us stop at a limit."""


class Fields:
    """The top-level fields of a request. Each is decoded only when asked for, since the conversation is large.

    A body that is no JSON object has none, and is left for the provider to refuse. This may raise ``LimitError``.
    """

    def __init__(self, body: bytes) -> None:
        self._raw: dict[str, msgspec.Raw] = {}
        self._hidden = False
        if has_too_many_values(body):
            raise LimitError(TOO_MANY_VALUES)
        if self._split(body):
            return
        for escape, stand_in in _SURROGATES.items():
            body = body.replace(escape, stand_in)
        self._hidden = self._split(body)

    def __getitem__(self, name: str) -> Any:
        """The field's value, or ``None``."""
        return load(self.bytes_of(name))

    def __bool__(self) -> bool:
        return bool(self._raw)

    def bytes_of(self, name: str) -> bytes:
        return self._shown(bytes(self._raw.get(name, _NULL)))

    def replaced(self, name: str, value: object) -> bytes:
        """The request with one field set. Every other value keeps its bytes."""
        return self._shown(msgspec.json.encode({**self._raw, name: value}))

    def _split(self, body: bytes) -> bool:
        room = iter(range(_MAX_FIELDS))

        def counted(kind: type, name: str) -> _Name:
            if next(room, None) is None:
                raise LimitError(f"its JSON passed the limit of {_MAX_FIELDS:,} top-level fields")
            return _Name(name)

        try:
            fields = msgspec.json.decode(body, type=dict[_Name, msgspec.Raw], dec_hook=counted)
        except ValueError:
            return False
        except RecursionError:
            raise LimitError("its JSON is nested too deeply") from None
        self._raw = {str(name): value for name, value in fields.items()}
        return True

    def _shown(self, data: bytes) -> bytes:
        for escape, stand_in in _SURROGATES.items() if self._hidden else ():
            data = data.replace(stand_in, escape)
        return data


def has_too_many_values(data: bytes) -> bool:
    """Counts commas and opening brackets, those inside strings too, which is quick and never counts too few."""
    return len(data) > MAX_VALUES and len(data.translate(None, _NOT_A_MARK)) > MAX_VALUES


def load(data: bytes) -> Any:
    """Decode JSON, or return ``None``."""
    if len(data) < _LARGE:
        try:
            return _decode(data)
        except (ValueError, RecursionError):
            return _load_leniently(data)
    if has_too_many_values(data):
        return None
    # The collector would go through the new objects again and again, which takes several times as long as making them.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _load_leniently(data)
    finally:
        if collecting:
            gc.enable()


def _load_leniently(data: bytes) -> Any:
    """Accept NaN, bad UTF-8 and half a surrogate pair, as clients do, and bound the work on numbers.

    Converting a number takes far longer than reading it, and we use only counts and costs. So a very long number
    becomes ``None``, and so do fractions beyond those that any real answer has.
    """
    if not data.rstrip().endswith((b"}", b"]", b'"')):
        return None
    fractions = iter(range(_MAX_FRACTIONS, 0, -1))
    try:
        return json.loads(
            _without_half_pairs(data).decode(errors="replace"),
            parse_int=lambda digits: int(digits) if len(digits) <= _MAX_DIGITS else None,
            parse_float=lambda digits: float(digits) if len(digits) <= _MAX_DIGITS and next(fractions, 0) else None,
        )
    except (ValueError, RecursionError):
        return None


def _without_half_pairs(data: bytes) -> bytes:
    """Half a surrogate pair becomes "?", since no file, socket or database would take a text with it."""
    if not (halves := sum(map(data.count, _SURROGATES))):
        return data
    if halves > MAX_VALUES:
        raise ValueError(TOO_MANY_VALUES)
    return _HALF_PAIR.sub(b"?", data.replace(b"\\\\", b"\\u005c"))


def dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def size_of(value: object) -> int:
    """About how many bytes a decoded value took as JSON."""
    with contextlib.suppress(RecursionError):
        return len(msgspec.json.encode(value))
    return 0


def pruned(error: Json) -> Json:
    """An error object, less its nested parts if they are too many or too deep to be read and written again quickly."""
    with contextlib.suppress(RecursionError):
        if len(msgspec.json.encode(error).translate(None, _NOT_A_MARK)) <= _MAX_ERROR_VALUES:
            return error
    fields = islice(error.items(), _MAX_ERROR_VALUES)
    return {key: value for key, value in fields if not isinstance(value, dict | list)}


def obj(value: object) -> Json:
    """``value`` if it is an object, else an empty one."""
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[Json]:
    """The objects in ``value``, if it is a list."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def text(value: object) -> str:
    """``value`` if it is a string, else an empty one."""
    return value if type(value) is str else ""


def count(value: object) -> int | None:
    """``value`` if it can be a number of tokens."""
    return value if type(value) is int and 0 <= value < 2**31 else None


def printable(value: object) -> str:
    """``value`` if it can be shown as the name of a model or a tool, else an empty string."""
    name = text(value)[:200]
    return name if name.isprintable() else ""


def conversation_digest(body: bytes) -> bytes:
    """The same for two requests that differ only in settings, or in the order of their fields."""
    with contextlib.suppress(LimitError):
        fields = Fields(body)
        turns = list(map(fields.bytes_of, ("messages", "input", "contents")))
        if set(turns) != {b"null"}:
            body = b",".join(
                [*turns, *map(fields.bytes_of, _WHOSE_TURNS), dump(obj(fields["metadata"]).get("user_id"))]
            )
    return hashlib.sha256(body).digest()


def with_model(body: bytes, model: str) -> bytes:
    """The same request for another model."""
    with contextlib.suppress(LimitError):
        if fields := Fields(body):
            return fields.replaced("model", model)
    return body
