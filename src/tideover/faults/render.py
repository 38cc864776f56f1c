"""An answer as each wire would send it. Every event is tagged, so that a fault can cut at the right place."""

import json
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from tideover.faults.model import Answer
from tideover.wires import sse
from tideover.wires.payloads import Json, dump

OUTPUT_TOKENS = 70
CACHED_TOKENS = 500


class Part(Enum):
    OPENING = auto()
    TEXT = auto()
    ARGUMENTS = auto()
    STRUCTURE = auto()
    ENDING = auto()


Events = Iterator[tuple[Part, bytes]]


def stream(wire: str, answer: Answer, model: str, serial: int) -> list[tuple[Part, bytes]]:
    return list(_STREAMS[wire](answer, model, serial))


def document(wire: str, answer: Answer, model: str, serial: int) -> bytes:
    return dump(_DOCUMENTS[wire](answer, model, serial))


def _words(answer: Answer) -> list[str]:
    return re.findall(r"\s*\S+\s*", answer.text)


def _arguments(answer: Answer) -> list[str]:
    text = json.dumps(answer.arguments)
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _named(kind: str, **fields: Any) -> bytes:
    return sse.encode(dump({"type": kind, **fields}), kind)


def _chat_document(answer: Answer, model: str, serial: int) -> Json:
    message: Json = {"role": "assistant", "content": answer.text}
    if answer.tool:
        function = {"name": answer.tool, "arguments": json.dumps(answer.arguments)}
        message["tool_calls"] = [{"id": f"call_{serial}", "type": "function", "function": function}]
    reason = "length" if answer.cut_short else "tool_calls" if answer.tool else "stop"
    return {
        "id": f"chatcmpl-{serial}",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": answer.input_tokens + OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        },
    }


def _chat(answer: Answer, model: str, serial: int) -> Events:
    whole = _chat_document(answer, model, serial)
    head = {"id": whole["id"], "object": "chat.completion.chunk", "created": 1, "model": model}

    def chunk(delta: Json, reason: str | None = None) -> bytes:
        return sse.encode(dump({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}))

    yield Part.OPENING, chunk({"role": "assistant", "content": ""})
    for word in _words(answer):
        yield Part.TEXT, chunk({"content": word})
    if answer.tool:
        call = {"index": 0, "id": f"call_{serial}", "type": "function"}
        yield Part.STRUCTURE, chunk({"tool_calls": [{**call, "function": {"name": answer.tool, "arguments": ""}}]})
        for piece in _arguments(answer):
            yield Part.ARGUMENTS, chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    yield Part.ENDING, chunk({}, whole["choices"][0]["finish_reason"])
    yield Part.ENDING, sse.encode(dump({**head, "choices": [], "usage": whole["usage"]}))
    yield Part.ENDING, sse.encode(b"[DONE]")


def _responses_document(answer: Answer, model: str, serial: int) -> Json:
    output: list[Json] = []
    if answer.text:
        text = {"type": "output_text", "text": answer.text, "annotations": []}
        output.append({"id": f"msg_{serial}", "type": "message", "role": "assistant", "content": [text]})
    if answer.tool:
        call = {"call_id": f"call_{serial}", "name": answer.tool, "arguments": json.dumps(answer.arguments)}
        output.append({"id": f"fc_{serial}", "type": "function_call", **call})
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "created_at": 0,
        "model": model,
        "status": "incomplete" if answer.cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_short else None,
        "output": [{**item, "status": "completed"} for item in output],
        "usage": {
            "input_tokens": answer.input_tokens,
            "output_tokens": OUTPUT_TOKENS,
            "total_tokens": answer.input_tokens + OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _responses(answer: Answer, model: str, serial: int) -> Events:
    whole = _responses_document(answer, model, serial)
    numbers = iter(range(10**9))

    def event(kind: str, **fields: Any) -> bytes:
        return _named(f"response.{kind}", sequence_number=next(numbers), **fields)

    yield Part.OPENING, event("created", response={**whole, "status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(whole["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
        begun = {**item, **empty, "status": "in_progress"}
        yield Part.STRUCTURE, event("output_item.added", output_index=index, item=begun)
        if item["type"] == "message":
            at["content_index"] = 0
            yield Part.STRUCTURE, event("content_part.added", **at, part={**item["content"][0], "text": ""})
            for word in _words(answer):
                yield Part.TEXT, event("output_text.delta", **at, delta=word, logprobs=[])
            yield Part.STRUCTURE, event("output_text.done", **at, text=answer.text, logprobs=[])
            yield Part.STRUCTURE, event("content_part.done", **at, part=item["content"][0])
        else:
            for piece in _arguments(answer):
                yield Part.ARGUMENTS, event("function_call_arguments.delta", **at, delta=piece)
            yield Part.STRUCTURE, event("function_call_arguments.done", **at, arguments=item["arguments"])
        yield Part.STRUCTURE, event("output_item.done", output_index=index, item=item)
    yield Part.ENDING, event(whole["status"], response=whole)


def _messages_document(answer: Answer, model: str, serial: int) -> Json:
    content: list[Json] = [{"type": "text", "text": answer.text}] if answer.text else []
    if answer.tool:
        content.append({"type": "tool_use", "id": f"toolu_{serial}", "name": answer.tool, "input": answer.arguments})
    return {
        "id": f"msg_{serial}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": "max_tokens" if answer.cut_short else "tool_use" if answer.tool else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": answer.input_tokens - CACHED_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "cache_read_input_tokens": CACHED_TOKENS,
            "cache_creation_input_tokens": 0,
        },
    }


def _messages(answer: Answer, model: str, serial: int) -> Events:
    whole = _messages_document(answer, model, serial)
    begun: Json = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    yield Part.OPENING, _named("message_start", message=begun)
    for index, block in enumerate(whole["content"]):
        empty: Json = {"text": ""} if block["type"] == "text" else {"input": {}}
        yield Part.STRUCTURE, _named("content_block_start", index=index, content_block={**block, **empty})
        if block["type"] == "text":
            deltas = [(Part.TEXT, {"type": "text_delta", "text": word}) for word in _words(answer)]
        else:
            deltas = [(Part.ARGUMENTS, {"type": "input_json_delta", "partial_json": p}) for p in _arguments(answer)]
        for part, delta in deltas:
            yield part, _named("content_block_delta", index=index, delta=delta)
        yield Part.STRUCTURE, _named("content_block_stop", index=index)
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield Part.ENDING, _named("message_delta", delta=stop, usage={"output_tokens": OUTPUT_TOKENS})
    yield Part.ENDING, _named("message_stop")


_STREAMS: dict[str, Callable[[Answer, str, int], Events]] = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic-messages": _messages,
}
_DOCUMENTS: dict[str, Callable[[Answer, str, int], Json]] = {
    "openai-chat": _chat_document,
    "openai-responses": _responses_document,
    "anthropic-messages": _messages_document,
}
