"""Anthropic Messages, at Anthropic, at its imitators and on Vertex."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec

from tideover.records import Usage
from tideover.verdicts import Cause, Verdict
from tideover.wires import billing, framing, structure
from tideover.wires.base import Wire
from tideover.wires.billing import Charge
from tideover.wires.payloads import Fields, Json, count, obj, objects, printable, size_of, text

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}
_MAX_PARTS = 1000
"""Of a usage object: its fields, or its iterations."""
_VERTEX_MODEL = re.compile(r"(?<=/publishers/anthropic/models/)(?!count-tokens)[^/:]+(?=:(?:streamRaw|raw)Predict)")
# OpenAI's Assistants API has a path with the same end.
_THREAD = re.compile(r"/threads/[^/]+/messages$")
# Provider-run tools that only read, or work in a sandbox. Any other is taken to have effects.
_HARMLESS = re.compile("search|fetch|read|analy[sz]e|code_execution|advisor", re.IGNORECASE)
# These are for the client to handle. With them the provider may leave a block open, or a tool's arguments unfinished.
_CUT_ON_PURPOSE = (
    "max_tokens",
    "model_context_window_exceeded",
    "refusal",
    "server_timeout",
    "schema_enforcement_failed",
)


class _Piece(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: str = ""
    text: str = ""
    thinking: str = ""
    partial_json: str = ""


class _Delta(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: Literal["content_block_delta"]
    index: int
    delta: _Piece


class Messages(Wire):
    """A message is a start, blocks that each open and close, a stop reason, and a stop."""

    name = "anthropic-messages"
    path = "/messages"
    opening = "message_start"
    ending = "message_stop"
    overflow_code = None
    deltas = msgspec.json.Decoder(list[_Delta])

    def __init__(self, needs_finish_reason: bool = True) -> None:
        super().__init__(needs_finish_reason)
        self._id: str | None = None
        self._open: dict[int | None, list[str]] = {}
        """The open blocks by index, each with the pieces of a tool's arguments."""
        self._started: set[int | None] = set()
        self._start_repeated = False
        self._calls: list[list[str]] = []
        self._stop_reason = ""
        self._odd: Verdict | None = None

    @classmethod
    def serves(cls, path: str) -> bool:
        if path.endswith("Predict"):
            return cls.model_in(path) is not None
        return super().serves(path) and not _THREAD.search(path)

    @classmethod
    def model_in(cls, path: str) -> str | None:
        model = _VERTEX_MODEL.search(path)
        return unquote(model[0]) if model else None

    @classmethod
    def keeps_state(cls, fields: Fields) -> bool:
        return bool(fields["container"])

    @classmethod
    def with_model(cls, path: str, body: bytes, model: str) -> tuple[str, bytes]:
        if cls.model_in(path):
            return _VERTEX_MODEL.sub(quote(model, safe="@"), path), body
        return super().with_model(path, body, model)

    def read(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._read_delta(count(event.get("index")), obj(event.get("delta")))
        if kind == "content_block_start":
            return self._start_block(count(event.get("index")), obj(event.get("content_block")))
        if kind == "content_block_stop":
            return self._open.pop(count(event.get("index")), None) is not None
        if kind == "message_start":
            return self._start(obj(event.get("message")))
        if kind == "message_delta":
            before = self._stop_reason, self.reported
            self._stop(obj(event.get("delta")).get("stop_reason"))
            # Counts are cumulative: overwrite, never add.
            counts = {key: value for key, value in obj(event.get("usage")).items() if value is not None}
            self.reported = self.reported | counts if len(self.reported) < _MAX_PARTS else counts
            return (self._stop_reason, self.reported) != before
        self.ended |= kind == "message_stop"
        return self.ended

    def read_deltas(self, deltas: Sequence[_Delta]) -> int | None:
        index = deltas[0].index
        pieces = [event.delta for event in deltas if event.index == index]
        if len(pieces) < len(deltas) or index not in self._open:
            return None
        self._open[index] += [piece.partial_json for piece in pieces if piece.partial_json]
        return self.add_all([piece.text or piece.thinking or piece.partial_json for piece in pieces])

    def _start(self, message: Json) -> bool:
        if self._id is not None:
            self._start_repeated = True
            if text(message.get("id")) != self._id:
                self.broken = structure.SECOND_ANSWER
            return False
        self._id = text(message.get("id"))
        # Its output count is a placeholder. A stream that is cut has written an unknown amount.
        self.reported = {**obj(message.get("usage")), "output_tokens": None}
        for block in objects(message.get("content")):  # a call made from the provider's sandbox comes whole, here
            self._read_block(block)
        self._stop(message.get("stop_reason"))
        return True

    def _start_block(self, index: int | None, block: Json) -> bool:
        repeated = index in self._started
        if repeated and self.output and self._start_repeated:
            self.broken = structure.SECOND_ANSWER
        elif index in self._open and self.output:
            self._odd = structure.doubtful("a block began again before it had ended")
        self._started.add(index)
        self._open[index] = []
        if block.get("type") == "tool_use":
            self._calls.append(self._open[index])
        return self._read_block(block) or not repeated

    def _read_block(self, block: Json) -> bool:
        kind, name = block.get("type"), printable(block.get("name"))
        self.opened = True
        self.output |= kind not in ("text", "thinking")
        self.tool_call |= kind == "tool_use"
        if kind == "mcp_tool_use" or (kind == "server_tool_use" and not _HARMLESS.search(name)):
            self.effect = self.effect or name or kind
        if arguments := block.get("input"):
            self.output_size += size_of(arguments)
        return self.add(block.get("text") or block.get("thinking"))

    def _read_delta(self, index: int | None, delta: Json) -> bool:
        self.output = True
        if index not in self._open:
            self._odd = structure.doubtful("output came for a block that was not open")
        elif arguments := delta.get("partial_json"):
            self._open[index].append(text(arguments))
        if piece := delta.get("text") or delta.get("thinking") or delta.get("partial_json"):
            return self.add(piece)
        return any(value for key, value in delta.items() if key != "type")  # a signature, a citation or the like

    def _stop(self, reason: object) -> None:
        self._stop_reason = text(reason) or self._stop_reason
        if reason not in _CUT_ON_PURPOSE:
            self.error = self.error or structure.failed_ending("stop_reason", reason)

    def read_document(self, document: Json) -> None:
        self._start(document)
        inputs = [block.get("input") for block in objects(document.get("content"))]
        self._calls += [[each] for each in inputs if type(each) is str]  # a gateway could not parse these
        self.reported = obj(document.get("usage"))
        if "content" not in document:
            self._odd = structure.NO_ANSWER

    def without_ending(self) -> Verdict:
        if not self._stop_reason:
            return super().without_ending()
        return self.check() or structure.doubtful("the stream ended with a stop reason, but with no message_stop")

    def check(self) -> Verdict | None:
        if self._stop_reason in _CUT_ON_PURPOSE:
            return self._odd
        found = [self._odd, *(structure.check_arguments("".join(pieces)) for pieces in self._calls)]
        if self._open:
            # A call that is still open and has no arguments may have been cut before them.
            empty_call = self._calls and not self._calls[-1] and any(p is self._calls[-1] for p in self._open.values())
            judge = structure.doubtful if self._stop_reason and not empty_call else structure.unusable
            found.append(judge("message_stop came while a block was open"))
        found.append(structure.unclear_ending(self._stop_reason))
        if self._id is None:
            found.append(structure.doubtful("the stream had no message_start"))
        if not self._stop_reason and self.needs_finish_reason:
            found.append(structure.doubtful("the answer has no stop reason"))
        if self._stop_reason == "tool_use" and not self.tool_call:
            found.append(structure.NO_TOOL_CALL)
        return structure.worst(found)

    def usage(self) -> Usage | None:
        return _usage(self.reported)

    def billed(self) -> list[Charge]:
        """Compaction and advisor passes are missing from the totals, and listed as iterations."""
        iterations = objects(self.reported.get("iterations"))[:_MAX_PARTS]
        passes = [part for part in iterations if _usage(part)] or [self.reported]
        return [
            Charge(
                usage,
                model=printable(part.get("model")) or None,
                cache_write_1h_tokens=min(_kept_for_an_hour(part), usage.cache_write_tokens),
                web_searches=self.web_searches() if part is passes[-1] else 0,
                price_context=billing.price_context(self.reported),
            )
            for part in passes
            if (usage := self.credible(_usage(part)) if len(passes) == 1 else _usage(part))
        ]

    @classmethod
    def sdk_raises(cls, name: bytes, event: Json) -> bool:
        return name == framing.ERROR

    @classmethod
    def error_type(cls, cause: Cause, status: int) -> str:
        if cause is Cause.OVERLOADED:
            return "overloaded_error"
        # Claude Code takes an in-band rate_limit_error for fatal.
        return "api_error" if status >= 500 or status == 429 else _TYPES.get(status, "invalid_request_error")

    @classmethod
    def error_body(cls, error: Mapping[str, Any]) -> Json:
        return {"type": "error", "error": error}


def _usage(reported: Json) -> Usage | None:
    fresh, written = count(reported.get("input_tokens")), count(reported.get("output_tokens"))
    cache_read = count(reported.get("cache_read_input_tokens")) or 0
    cache_write = count(reported.get("cache_creation_input_tokens")) or 0
    if not (fresh or written or cache_read or cache_write):  # zeros are a placeholder
        return None
    return Usage(None if fresh is None else fresh + cache_read + cache_write, written, cache_read, cache_write)


def _kept_for_an_hour(reported: Json) -> int:
    return count(obj(reported.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
