"""Anthropic's Messages wire, as server-sent events and in Bedrock's binary frames."""

import base64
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
from tideover.wires import eventstream
from tideover.wires.payloads import Json, dump

# By fault: the status, the type and the message.
_ERRORS = {
    "overload": (529, "overloaded_error", "Overloaded"),
    "outage": (503, "api_error", "Service unavailable"),
    "rate-limit": (429, "rate_limit_error", "Rate limit reached"),
    "usage-limit": (429, "rate_limit_error", "This request would exceed your account's rate limit."),
    "untimed-limit": (403, "permission_error", UNTIMED_LIMIT),
    "bad-request": (400, "invalid_request_error", "Could not process image"),
    "no-credit": (429, "billing_error", "You exceeded your current quota"),
    "unauthorized": (401, "authentication_error", "Incorrect API key provided"),
    "overflow": (400, "invalid_request_error", "prompt is too long: 250000 tokens > 200000 maximum"),
}
_BEDROCK_ERRORS = {
    "overload": (503, "ServiceUnavailableException", "Bedrock is unable to process your request."),
    "outage": (500, "InternalServerException", "The system encountered an unexpected error during processing."),
    "rate-limit": (429, "ThrottlingException", "Too many requests, please wait before trying again."),
    "usage-limit": (429, "ThrottlingException", "Too many tokens per day, please wait before trying again."),
    "untimed-limit": (403, "AccessDeniedException", UNTIMED_LIMIT),
    "bad-request": (400, "ValidationException", "Could not process image"),
    "no-credit": (403, "AccessDeniedException", "Model access is denied due to INVALID_PAYMENT_INSTRUMENT."),
    "unauthorized": (403, "UnrecognizedClientException", "The security token included in the request is invalid."),
    "overflow": (400, "ValidationException", "Input is too long for requested model."),
}
# By fault: what the headers say of a subscription.
_PLANS = {
    "usage-limit": {"status": "rejected"},
    "extra-usage": {"status": "rejected", "overage-status": "allowed"},
    "overage-in-use": {"status": "allowed", "overage-status": "allowed", "overage-in-use": "true"},
}


def _plan_headers(fault: str, reset: float) -> dict[str, str]:
    plan = _PLANS[fault] | {"reset": str(math.ceil(reset)), "representative-claim": "five_hour"}
    return {f"anthropic-ratelimit-unified-{name}": value for name, value in plan.items()}


class Messages(Format):
    wire = "anthropic-messages"

    def document(self, answer: Answer, model: str, serial: int) -> Json:
        content: list[Json] = [{"type": "text", "text": answer.text}] if answer.text else []
        if answer.tool:
            content.append(
                {"type": "tool_use", "id": f"toolu_{serial}", "name": answer.tool, "input": answer.arguments}
            )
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

    def stream(self, answer: Answer, model: str, serial: int) -> Events:
        whole = self.document(answer, model, serial)
        begun: Json = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
        yield Part.OPENING, self.event("message_start", message=begun)
        for index, block in enumerate(whole["content"]):
            empty: Json = {"text": ""} if block["type"] == "text" else {"input": {}}
            yield Part.STRUCTURE, self.event("content_block_start", index=index, content_block={**block, **empty})
            if block["type"] == "text":
                deltas = [(Part.TEXT, {"type": "text_delta", "text": word}) for word in words(answer)]
            else:
                deltas = [
                    (Part.ARGUMENTS, {"type": "input_json_delta", "partial_json": p}) for p in argument_pieces(answer)
                ]
            for part, delta in deltas:
                yield part, self.event("content_block_delta", index=index, delta=delta)
            yield Part.STRUCTURE, self.event("content_block_stop", index=index)
        stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield Part.ENDING, self.event("message_delta", delta=stop, usage={"output_tokens": OUTPUT_TOKENS})
        yield Part.ENDING, self.event("message_stop")

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_event(kind, **fields)

    def refusal(self, fault: str, wait: float = 0, now: float = 0) -> Refusal:
        status, kind, message = _ERRORS[fault]
        headers = _plan_headers(fault, now + wait) if fault == "usage-limit" else retry_after(fault, wait)
        return Refusal(status, {"type": "error", "error": {"type": kind, "message": message}}, headers)

    def paid_headers(self, fault: str, wait: float, now: float) -> dict[str, str]:
        return _plan_headers(fault, now + wait)


class BedrockInvoke(Messages):
    wire = "bedrock-invoke"
    content_type = eventstream.CONTENT_TYPE

    def event(self, kind: str, **fields: Any) -> bytes:
        payload = dump({"bytes": base64.b64encode(dump({"type": kind, **fields})).decode()})
        return eventstream.encode(
            {":event-type": "chunk", ":content-type": "application/json", ":message-type": "event"}, payload
        )

    def keepalive(self) -> bytes:
        return self.event("ping")

    def refusal(self, fault: str, wait: float = 0, now: float = 0) -> Refusal:
        status, kind, message = _BEDROCK_ERRORS[fault]
        return Refusal(status, {"message": message}, {"x-amzn-errortype": kind, **retry_after(fault, wait)})

    def error_event(self) -> bytes:
        headers = {
            ":exception-type": "serviceUnavailableException",
            ":content-type": "application/json",
            ":message-type": "exception",
        }
        return eventstream.encode(headers, dump(self.refusal("overload").body))
