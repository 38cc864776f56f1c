"""OpenAI Chat Completions, as OpenAI and its many imitators speak it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote, unquote

import msgspec

from tideover.records import Usage
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires import billing, structure
from tideover.wires.base import Wire
from tideover.wires.payloads import Fields, Json, count, obj, objects, printable, text

_AZURE_DEPLOYMENT = re.compile(r"(?<=/openai/deployments/)[^/]+(?=/chat/completions)")
_CUT_ON_PURPOSE = ("length", "max_tokens", "model_length", "model_context_window_exceeded", "content_filter")
_NOT_FINISHED = ("null", "none", "None")
_MAX_CHOICES = 128
_MAX_CALLS = 10_000
_TOO_MANY_CALLS = structure.unusable(f"the answer passed the limit of {_MAX_CALLS:,} tool calls")
_LABELS = frozenset({"role", "type", "index", "id", "format", "channel", "token_id"})


@dataclass(slots=True)
class _Choice:
    reason: str | None = None
    calls: dict[int | None, dict[str, list[str]]] = field(default_factory=dict)
    """The pieces of each call's arguments, by index and then by id. Some servers give every call one index."""


class _Text(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    refusal: None = None
    tool_calls: None = None


class _TextChoice(msgspec.Struct, gc=False):
    index: Literal[0]
    delta: _Text
    finish_reason: None = None
    error: None = None


class _TextChunk(msgspec.Struct, gc=False):
    """A chunk with nothing in it but text or thinking."""

    id: str
    choices: tuple[_TextChoice]
    object: Literal["chat.completion.chunk"] | None = None
    type: None = None
    error: None = None
    usage: None = None
    x_groq: None = None


class Chat(Wire):
    """Neither a finish reason nor ``[DONE]`` is dependable alone. Text or an error can follow the first."""

    name = "openai-chat"
    path = "/chat/completions"
    ending = "a finish reason"
    deltas = msgspec.json.Decoder(list[_TextChunk])

    def __init__(self, needs_finish_reason: bool = True) -> None:
        super().__init__(needs_finish_reason)
        self._choices: dict[int, _Choice] = {}
        self._usage_closes = False
        self._usage_since_finish = False
        self._ids = structure.AnswerIds()
        self._odd_document: Verdict | None = None

    @classmethod
    def model_in(cls, path: str) -> str | None:
        deployment = _AZURE_DEPLOYMENT.search(path)
        return unquote(deployment[0]) if deployment else None

    @classmethod
    def keeps_state(cls, fields: Fields) -> bool:
        return fields["store"] is True

    @classmethod
    def with_model(cls, path: str, body: bytes, model: str) -> tuple[str, bytes]:
        return super().with_model(_AZURE_DEPLOYMENT.sub(quote(model, safe=""), path), body, model)

    def read(self, event: Json) -> bool:
        adds = False
        choices = event.get("choices")
        self._ids.events += bool(choices)
        if event.get("id") != self._ids.current:
            self._read_id(event)
        for choice in choices if type(choices) is list else ():
            if type(choice) is dict:
                adds |= self._read_choice(choice, choice.get("delta"))
        self._usage_closes = False
        if usage := event.get("usage") or ("x_groq" in event and obj(event["x_groq"]).get("usage")):
            self._usage_closes = not choices
            self._usage_since_finish = self._all_finished()
            adds |= self._usage_closes and usage != self.reported
            self.reported = obj(usage)
            self.price_context |= billing.price_context(event)
        return adds

    def read_deltas(self, deltas: Sequence[_TextChunk]) -> int | None:
        answer_id = self._ids.current
        texts = [chunk.choices[0].delta for chunk in deltas if chunk.id == answer_id]
        if len(texts) < len(deltas) or 0 not in self._choices:
            return None
        self._usage_closes = False
        self._ids.events += len(deltas)
        return self.add_all([(part.reasoning_content or "") + (part.content or "") for part in texts])

    def _read_id(self, event: Json) -> None:
        self.price_context |= billing.price_context(event)
        if event.get("id") and (choices := objects(event.get("choices"))):
            opens = self.output and any(obj(choice.get("delta")).get("role") for choice in choices)
            self._ids.take(event["id"], opens=opens, finished=self._all_finished(), output_size=self.output_size)

    def _read_choice(self, choice: Json, delta: object) -> bool:
        if type(index := choice.get("index")) is not int or not 0 <= index < _MAX_CHOICES:
            index = 0
        adds = not self._choices and "role" in obj(delta)  # like another wire's opening event, it shows a start
        state = self._choices.get(index) or self._choices.setdefault(index, _Choice())
        for key, value in delta.items() if type(delta) is dict else ():
            if value and key not in _LABELS:
                adds |= self.add(value) if type(value) is str else self._read_part(state, key, value)
        if (reason := choice.get("finish_reason")) and reason not in _NOT_FINISHED:
            adds |= state.reason is None
            state.reason = text(reason).lower()
            native = choice.get("native_finish_reason")  # OpenRouter's copy of the provider's own
            failed = structure.failed_ending("finish_reason", reason)
            self.error = self.error or failed or structure.failed_ending("native_finish_reason", native)
        if error := choice.get("error"):
            self.error = obj(error) or {"message": text(error)}
        return adds

    def _read_part(self, state: _Choice, key: str, value: object) -> bool:
        """Take in a field of a delta that is not plain text."""
        self.output = True
        if key == "tool_calls":
            if len(calls := objects(value)) > _MAX_CALLS:
                self.broken = _TOO_MANY_CALLS
            return sum(self._read_call(state, call) for call in calls[:_MAX_CALLS]) > 0
        if key == "function_call":
            return self._read_call(state, {"function": value})
        if key == "executed_tools":  # Groq runs these itself
            for tool in objects(value):
                if tool.get("type") == "mcp":
                    self.effect = self.effect or printable(tool.get("name")) or "mcp"
        size, adds, pending = self.output_size, False, [value]
        while pending:
            part = pending.pop()
            if type(part) is dict:
                pending += [inner for name, inner in part.items() if name not in _LABELS]
            elif type(part) is list:
                pending += part
            else:
                adds |= self.add(part)
        if key != "content":  # the others repeat the thinking, or are not text
            self.output_size = size
        return adds

    def _read_call(self, state: _Choice, call: Json) -> bool:
        self.tool_call = True
        function = obj(call.get("function"))
        by_id = state.calls.setdefault(count(call.get("index")), {})
        opens = not by_id or bool(function.get("name") and call.get("id") and text(call["id"]) not in by_id)
        if opens:
            by_id[text(call.get("id"))] = []
        by_id[next(reversed(by_id))].append(arguments := text(function.get("arguments")))
        return self.add(arguments or obj(call.get("custom")).get("input")) or opens

    def read_done(self) -> Verdict | None:
        excused = self._usage_closes or not self.needs_finish_reason
        self.ended = self._all_finished() or (bool(self._choices) and excused)
        if self.ended:
            return None
        return Verdict(
            Cause.TRUNCATED, "a bare [DONE] ended the stream", sign=Sign.BARE_DONE if self._choices else None
        )

    def without_ending(self) -> Verdict:
        if not (self._usage_closes and self.output):
            return super().without_ending()
        return self.check() or structure.doubtful("the stream ended with usage, but with no finish reason or [DONE]")

    def read_document(self, document: Json) -> None:
        for choice in objects(document.get("choices")):
            message = obj(choice.get("message"))
            listed = objects(message.get("tool_calls"))[: _MAX_CALLS + 1]
            calls = [{**call, "index": index} for index, call in enumerate(listed)]
            self._read_choice(choice, {**message, "tool_calls": calls})
        self.reported = obj(document.get("usage"))
        self.price_context = billing.price_context(document)
        if not self._choices:
            self._odd_document = structure.NO_ANSWER
        elif self.needs_finish_reason and not self._all_finished() and self.usage() is None:
            self._odd_document = structure.doubtful("the answer has neither a finish reason nor usage")

    def whole(self, clean: bool) -> bool:
        return self.ended or (self._all_finished() and (clean or self._usage_since_finish))

    def check(self) -> Verdict | None:
        restarted = self._ids.check(self.output_size)
        return structure.worst([self._odd_document, restarted, *map(_check_choice, self._choices.values())])

    def usage(self) -> Usage | None:
        return billing.openai_usage(self.reported, "prompt_tokens", "completion_tokens")

    def _all_finished(self) -> bool:
        return bool(self._choices) and all(choice.reason is not None for choice in self._choices.values())


def _check_choice(choice: _Choice) -> Verdict | None:
    if choice.reason in _CUT_ON_PURPOSE:
        return None
    if choice.reason in ("tool_calls", "function_call") and not choice.calls:
        return structure.NO_TOOL_CALL
    return structure.worst([*map(_check_calls, choice.calls.values()), structure.unclear_ending(choice.reason)])


def _check_calls(by_id: dict[str, list[str]]) -> Verdict | None:
    """The calls at one index. They may be one call, from a server that gives each piece a new id."""
    calls = ["".join(pieces) for pieces in by_id.values()]
    verdict = structure.worst(map(structure.check_arguments, calls))
    return verdict if verdict and structure.check_arguments("".join(calls)) else None
