"""Anthropic Messages."""

from collections.abc import Mapping
from typing import Any

from tideover.records import Usage
from tideover.verdicts import Cause
from tideover.wires.base import Wire
from tideover.wires.payloads import Json, count, obj

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class Messages(Wire):
    name = "anthropic-messages"
    path = "/messages"
    ending = "message_stop"

    def read(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            self.output = True
        elif kind == "content_block_start":
            block = obj(event.get("content_block"))
            self.output |= block.get("type") not in ("text", "thinking") or bool(block.get("text"))
        elif kind == "message_start":
            # Its output count is a placeholder. A stream that is cut has written an unknown amount.
            self.reported = {**obj(obj(event.get("message")).get("usage")), "output_tokens": None}
        elif kind == "message_delta":
            # Counts are cumulative: overwrite, never add.
            self.reported |= {key: value for key, value in obj(event.get("usage")).items() if value is not None}
        elif kind == "message_stop":
            self.ended = True
        return str(kind).startswith(("message_", "content_block_"))

    def read_document(self, document: Json) -> None:
        self.reported = obj(document.get("usage"))

    def usage(self) -> Usage | None:
        return _usage(self.reported)

    def billed(self) -> list[tuple[str | None, Usage]]:
        """Compaction and advisor passes are missing from the totals, and listed as iterations."""
        iterations = self.reported.get("iterations")
        passes = map(obj, iterations if isinstance(iterations, list) else [])
        parts = [(str(part.get("model") or "") or None, usage) for part in passes if (usage := _usage(part))]
        return parts or super().billed()

    @classmethod
    def sdk_raises(cls, name: bytes, event: Json) -> bool:
        return name == b"error"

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
