"""OpenAI Responses."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tideover.records import Usage
from tideover.verdicts import Verdict
from tideover.wires import billing, sse, structure
from tideover.wires.base import Wire
from tideover.wires.payloads import Fields, Json, count, dump, obj, objects, printable, text

_KEEPALIVES = ("response.in_progress", "response.queued")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_ARGUMENTS = "response.function_call_arguments.delta"
_PENDING = ("queued", "in_progress")
_EMPTY_ITEMS = ("message", "reasoning")
_CLIENT_CALLS = (
    *("function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call", "apply_patch_call"),
    "mcp_approval_request",
)
_POSITION = ("output_index", "content_index", "summary_index", "annotation_index", "partial_image_index")
# A stored prompt can offer tools that the request does not show.
_STATE = ("conversation", "previous_response_id", "background", "store", "prompt")


@dataclass(slots=True)
class _Item:
    """One output item: a message, some reasoning or a tool call."""

    kind: str
    id: str
    size_before: int
    """The response's ``output_size`` when the item was added."""
    done: bool = False
    arguments: list[str] = field(default_factory=list)


class _Delta(msgspec.Struct, gc=False):
    type: Literal[
        "response.output_text.delta",
        "response.reasoning_text.delta",
        "response.reasoning_summary_text.delta",
        "response.custom_tool_call_input.delta",
        "response.function_call_arguments.delta",
    ]
    delta: str
    output_index: int | None = None
    error: None = None
    object: None = None


class Responses(Wire):
    """A response is ``response.created``, items that are each added and done, and one of several endings."""

    name = "openai-responses"
    path = "/responses"
    opening = "response.created"
    ending = "response.completed"
    deltas = msgspec.json.Decoder(list[_Delta])
    keepalive_event = sse.encode(b'{"type":"keepalive"}', "keepalive")

    def __init__(self, needs_finish_reason: bool = True) -> None:
        super().__init__(needs_finish_reason)
        self._id: str | None = None
        self._created_again = False
        self._items: dict[int | None, _Item] = {}
        self._seen: set[tuple[object, ...]] = set()
        self._searches = 0
        self._final: Json = {}
        self._incomplete = False
        self._odd: Verdict | None = None

    @classmethod
    def keeps_state(cls, fields: Fields) -> bool:
        return any(fields[name] for name in _STATE)

    def read(self, event: Json) -> bool:
        kind = text(event.get("type"))
        if kind.endswith(".delta"):
            return self._read_delta(kind, event)
        if kind.endswith(".done"):
            self.output = True
        if kind in ("response.output_item.added", "response.output_item.done"):
            self._read_item(count(event.get("output_index")), obj(event.get("item")), done=kind.endswith(".done"))
        elif kind == "response.created":
            self._create(text(obj(event.get("response")).get("id")))
        elif kind in _ENDINGS:
            self._end(kind, obj(event.get("response")))
        elif kind.startswith("response.mcp_call"):
            self.effect = self.effect or "mcp_call"
        step = (kind, *(count(event.get(name)) for name in _POSITION))
        if step in self._seen or kind in _KEEPALIVES or not kind.startswith("response."):
            return False
        self._seen.add(step)
        return True

    def _read_delta(self, kind: str, event: Json) -> bool:
        self.output = True
        delta = event.get("delta")
        if kind == _ARGUMENTS:
            self._add_arguments(event.get("output_index"), text(delta))
        return self.add(delta) if type(delta) is str else bool(delta)

    def read_deltas(self, deltas: Sequence[_Delta]) -> int | None:
        arguments = [event for event in deltas if event.type == _ARGUMENTS]
        if arguments and not self.tool_call:
            return None
        for event in arguments:
            self._add_arguments(event.output_index, event.delta)
        return self.add_all([event.delta for event in deltas])

    def _add_arguments(self, index: object, piece: str) -> None:
        self.tool_call = True
        if item := self._items.get(count(index)):
            item.arguments.append(piece)

    def _create(self, response_id: str) -> None:
        self._created_again = self._id is not None
        if self._created_again and response_id != self._id:
            self.broken = structure.SECOND_ANSWER
        self._id = response_id

    def _read_item(self, index: int | None, item: Json, done: bool) -> None:
        kind = self._note(item)
        if not done and index in self._items and self._created_again and self.output:
            self.broken = structure.SECOND_ANSWER
        new = _Item(kind, text(item.get("call_id") or item.get("id")), self.output_size)
        state = self._items.setdefault(index, new)
        if done:
            self._odd = structure.worst([self._odd, _check_status(item)])
        elif not state.done and (state.arguments or (state.kind, state.id) != (new.kind, new.id)):
            self._odd = structure.worst([self._odd, _check_replaced(state)])
            state = self._items[index] = new
        state.done = done
        if done and self.output_size == state.size_before:  # it came with no deltas
            self._add_whole(item)
        if done and kind == "function_call" and (arguments := text(item.get("arguments"))):
            state.arguments = [arguments]
        self._searches += done and _is_search(item)

    def _add_whole(self, item: Json) -> None:
        self.add(item.get("arguments") or item.get("input"))
        for part in objects(item.get("content")) + objects(item.get("summary")):
            self.add(part.get("text"))

    def _note(self, item: Json) -> str:
        """Note what an item means for replay and delivery, and return its type."""
        kind = text(item.get("type"))
        self.opened = True
        self.output |= kind not in _EMPTY_ITEMS
        self.tool_call |= kind in _CLIENT_CALLS or item.get("execution") == "client"
        if kind == "mcp_call":
            self.effect = self.effect or printable(item.get("name")) or kind
        return kind

    def _end(self, kind: str, response: Json) -> None:
        self.ended, self._final = True, response
        self.reported = obj(response.get("usage"))
        self.price_context = billing.price_context(response)
        items = objects(response.get("output"))
        had_output = self.output_size > 0
        for item in items:
            self._note(item)
            if not had_output:
                self._add_whole(item)
        self._searches = max(self._searches, sum(map(_is_search, items)))
        self._incomplete = kind == "response.incomplete" or response.get("status") == "incomplete"
        reason = obj(response.get("incomplete_details")).get("reason")
        self.error = (
            obj(response.get("error"))
            or structure.failed_ending("incomplete_details.reason", reason)
            or structure.failed_ending("status", response.get("status"))
            or structure.failed_ending("status", kind.removeprefix("response."))
        )
        # OpenRouter calls every failure server_error, and names the true cause here.
        if self.error and response.get("error_type"):
            self.error = {**self.error, "error_type": response["error_type"]}

    def read_done(self) -> Verdict | None:
        items = self._items.values()
        if all(item.done for item in items) and any(item.kind != "reasoning" for item in items):
            return structure.unusable("[DONE] came in place of response.completed")
        return super().read_done()

    def read_document(self, document: Json) -> None:
        self._end("response.completed", document)
        if document.get("background") is True:  # the client will poll for the answer
            self._incomplete = True
        elif "output" not in document:
            self._odd = structure.NO_ANSWER
        elif document.get("status") in _PENDING:
            self._odd = structure.doubtful("the response is still in progress")

    def check(self) -> Verdict | None:
        if self._incomplete:
            return structure.unclear_ending(obj(self._final.get("incomplete_details")).get("reason"))
        final = objects(self._final.get("output"))
        calls = [text(item.get("arguments")) for item in final if item.get("type") == "function_call"]
        streamed = [item for item in self._items.values() if item.kind == "function_call"]
        calls += ["".join(item.arguments) for item in streamed]
        found = [self._odd, *map(structure.check_arguments, calls), *map(_check_status, final)]
        listed = Counter(text(item.get("type")) for item in final if item.get("status") in (None, "completed"))
        unlisted = Counter(item.kind for item in self._items.values()) - listed
        for item in self._items.values():
            if not item.done and item.kind in unlisted and item.kind in ("message", *_CLIENT_CALLS):
                judge = structure.doubtful if item.kind == "message" or item.arguments else structure.unusable
                found.append(judge("response.completed came while an item was open"))
        return structure.worst(found)

    def usage(self) -> Usage | None:
        return billing.openai_usage(self.reported, "input_tokens", "output_tokens")

    def web_searches(self) -> int:
        stated = count(obj(obj(self._final.get("tool_usage")).get("web_search")).get("num_requests"))
        return stated or super().web_searches() or self._searches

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


def _check_status(item: Json) -> Verdict | None:
    """An item can say that it was cut, in a response that calls itself completed."""
    if item.get("status") != "incomplete":
        return None
    if item.get("type") == "message":
        return structure.doubtful("a message of a completed response is incomplete")
    return structure.CUT_CALL if item.get("type") in _CLIENT_CALLS else None


def _check_replaced(item: _Item) -> Verdict | None:
    """The verdict on an item that was still open when another took its index. Clients keep both."""
    if item.kind == "function_call":
        return structure.check_arguments("".join(item.arguments))
    return structure.CUT_CALL if item.kind in _CLIENT_CALLS else None


def _is_search(item: Json) -> bool:
    """Opening a page and finding text in it are calls of the same tool, and are free."""
    return item.get("type") == "web_search_call" and obj(item.get("action")).get("type") in (None, "search")
