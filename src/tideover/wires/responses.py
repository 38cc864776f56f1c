"""OpenAI Responses."""

from collections.abc import Mapping
from typing import Any

from tideover.records import Usage
from tideover.wires import sse
from tideover.wires.base import Wire, openai_usage
from tideover.wires.payloads import Json, dump, obj

_KEEPALIVES = ("response.in_progress", "response.queued")
_EMPTY_ITEMS = ("message", "reasoning")


class Responses(Wire):
    name = "openai-responses"
    path = "/responses"
    ending = "response.completed"

    def read(self, event: Json) -> bool:
        kind = str(event.get("type"))
        if kind.endswith((".delta", ".done")):
            self.output = True
        elif kind == "response.output_item.added":
            self.output |= obj(event.get("item")).get("type") not in _EMPTY_ITEMS
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            response = obj(event.get("response"))
            self.reported = obj(response.get("usage"))
            self.ended = True
            if kind == "response.failed" or response.get("status") == "failed":
                self._fail(response)
        return kind.startswith("response.") and kind not in _KEEPALIVES

    def read_document(self, document: Json) -> None:
        self.read({"type": "response.completed", "response": document})

    def _fail(self, response: Json) -> None:
        self.error = obj(response.get("error")) or {"message": "The response failed."}
        # OpenRouter calls every failure server_error, and names the true cause here.
        if response.get("error_type"):
            self.error = {**self.error, "error_type": response["error_type"]}

    def usage(self) -> Usage | None:
        return openai_usage(self.reported, "input_tokens", "output_tokens")

    @classmethod
    def error_events(cls, error: Mapping[str, Any]) -> bytes:
        """The SDK raises on the nested ``error`` event only, and agents look for ``response.failed``."""
        nested = {"type": "error", "sequence_number": 0, "error": error}
        response: Json = {
            "object": "response",
            "status": "failed",
            "error": error,
            "output": [],
            "usage": None,
        }
        failed = {"type": "response.failed", "sequence_number": 1, "response": response}
        return sse.encode(dump(nested), "error") + sse.encode(dump(failed), "response.failed")
