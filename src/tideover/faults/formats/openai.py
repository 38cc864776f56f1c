"""OpenAI's two wires: Chat Completions and Responses."""

import json
import math
from typing import Any

from tideover.faults.formats.base import (
    CACHED_TOKENS,
    OUTPUT_TOKENS,
    UNTIMED_LIMIT,
    Events,
    Format,
    Part,
    Refusal,
    argument_pieces,
    named_event,
    retry_after,
    words,
)
from tideover.faults.model import Answer
from tideover.wires import sse
from tideover.wires.payloads import Json, dump

# By fault: the status, the type, the code and the message.
_LAST_BALANCE = 100
_ERRORS = {
    "overload": (529, "server_error", "server_is_overloaded", "Overloaded"),
    "outage": (503, "server_error", "server_error", "Service unavailable"),
    "rate-limit": (429, "rate_limit_error", "rate_limit_exceeded", "Rate limit reached"),
    "usage-limit": (429, "usage_limit_reached", None, "The usage limit has been reached"),
    "untimed-limit": (403, "access_terminated_error", None, UNTIMED_LIMIT),
    "bad-request": (400, "invalid_request_error", "image_parse_error", "You uploaded an unsupported image."),
    "no-credit": (429, "billing_error", "insufficient_quota", "You exceeded your current quota"),
    "unauthorized": (401, "authentication_error", "invalid_api_key", "Incorrect API key provided"),
    "overflow": (
        400,
        "invalid_request_error",
        "context_length_exceeded",
        "prompt is too long: 250000 tokens > 200000 maximum",
    ),
}


class _OpenAI(Format):
    def refusal(self, fault: str, wait: float = 0, now: float = 0) -> Refusal:
        status, kind, code, message = _ERRORS[fault]
        error: Json = {"type": kind, "code": code, "message": message}
        if fault == "usage-limit":
            error |= {"plan_type": "plus", "resets_at": math.ceil(now + wait), "resets_in_seconds": math.ceil(wait)}
        return Refusal(status, {"error": error}, retry_after(fault, wait))

    def paid_headers(self, fault: str, wait: float, now: float) -> dict[str, str]:
        """Codex's plan is used up, and its credits fall as the reset comes nearer."""
        plan = {"used-percent": "100", "window-minutes": "300", "reset-at": str(math.ceil(now + wait))}
        credit = {"has-credits": "true", "unlimited": "false", "balance": f"{_LAST_BALANCE + wait:.3f}"}
        groups = {"primary": plan, "credits": credit}
        return {f"x-codex-{group}-{name}": value for group, each in groups.items() for name, value in each.items()}


class Chat(_OpenAI):
    wire = "openai-chat"

    def document(self, answer: Answer, model: str, serial: int) -> Json:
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

    def stream(self, answer: Answer, model: str, serial: int) -> Events:
        whole = self.document(answer, model, serial)
        head = {"id": whole["id"], "object": "chat.completion.chunk", "created": 1, "model": model}

        def chunk(delta: Json, reason: str | None = None) -> bytes:
            return sse.encode(dump({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}))

        yield Part.OPENING, chunk({"role": "assistant", "content": ""})
        for word in words(answer):
            yield Part.TEXT, chunk({"content": word})
        if answer.tool:
            call = {"index": 0, "id": f"call_{serial}", "type": "function"}
            yield Part.STRUCTURE, chunk({"tool_calls": [{**call, "function": {"name": answer.tool, "arguments": ""}}]})
            for piece in argument_pieces(answer):
                yield Part.ARGUMENTS, chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
        yield Part.ENDING, chunk({}, whole["choices"][0]["finish_reason"])
        yield Part.ENDING, sse.encode(dump({**head, "choices": [], "usage": whole["usage"]}))
        yield Part.ENDING, sse.encode(b"[DONE]")


class Responses(_OpenAI):
    wire = "openai-responses"

    def document(self, answer: Answer, model: str, serial: int) -> Json:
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

    def stream(self, answer: Answer, model: str, serial: int) -> Events:
        whole = self.document(answer, model, serial)
        numbers = iter(range(10**9))

        def event(kind: str, **fields: Any) -> bytes:
            return named_event(f"response.{kind}", sequence_number=next(numbers), **fields)

        yield Part.OPENING, event("created", response={**whole, "status": "in_progress", "output": [], "usage": None})
        for index, item in enumerate(whole["output"]):
            at = {"item_id": item["id"], "output_index": index}
            empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
            begun = {**item, **empty, "status": "in_progress"}
            yield Part.STRUCTURE, event("output_item.added", output_index=index, item=begun)
            if item["type"] == "message":
                at["content_index"] = 0
                yield Part.STRUCTURE, event("content_part.added", **at, part={**item["content"][0], "text": ""})
                for word in words(answer):
                    yield Part.TEXT, event("output_text.delta", **at, delta=word, logprobs=[])
                yield Part.STRUCTURE, event("output_text.done", **at, text=answer.text, logprobs=[])
                yield Part.STRUCTURE, event("content_part.done", **at, part=item["content"][0])
            else:
                for piece in argument_pieces(answer):
                    yield Part.ARGUMENTS, event("function_call_arguments.delta", **at, delta=piece)
                yield Part.STRUCTURE, event("function_call_arguments.done", **at, arguments=item["arguments"])
            yield Part.STRUCTURE, event("output_item.done", output_index=index, item=item)
        yield Part.ENDING, event(whole["status"], response=whole)

    def error_event(self) -> bytes:
        error = self.refusal("overload").body["error"]
        response = {"object": "response", "status": "failed", "error": error, "output": [], "usage": None}
        failed = named_event("response.failed", sequence_number=1, response=response)
        return named_event("error", sequence_number=0, error=error) + failed
