"""Google's Gemini wire."""

import json

from tideover.faults.formats.base import (
    CACHED_TOKENS,
    OUTPUT_TOKENS,
    UNTIMED_LIMIT,
    Events,
    Format,
    Part,
    Refusal,
    words,
)
from tideover.faults.model import Answer
from tideover.wires.payloads import Json, dump

_THOUGHT_TOKENS = 30
_OVER_QUOTA = "You exceeded your current quota, please check your plan and billing details."
# By fault: the HTTP status, Google's name for it, and the message.
_ERRORS = {
    "overload": (503, "UNAVAILABLE", "The model is overloaded. Please try again later."),
    "outage": (503, "UNAVAILABLE", "The service is currently unavailable."),
    "rate-limit": (429, "RESOURCE_EXHAUSTED", _OVER_QUOTA),
    "usage-limit": (429, "RESOURCE_EXHAUSTED", _OVER_QUOTA),
    "untimed-limit": (403, "PERMISSION_DENIED", UNTIMED_LIMIT),
    "bad-request": (400, "INVALID_ARGUMENT", "Unable to process input image."),
    "no-credit": (429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted."),
    "unauthorized": (400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
    "overflow": (
        400,
        "INVALID_ARGUMENT",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
    ),
}
_QUOTAS = {
    "rate-limit": "GenerateRequestsPerMinutePerProjectPerModel",
    "usage-limit": "GenerateRequestsPerDayPerProjectPerModel",
}
_DETAIL = "type.googleapis.com/google.rpc."


class Gemini(Format):
    wire = "gemini"

    def document(self, answer: Answer, model: str, serial: int) -> Json:
        parts = ([{"text": answer.text}] if answer.text else []) + _calls(answer)
        candidate = _candidate(parts) | {"finishReason": "MAX_TOKENS" if answer.cut_short else "STOP"}
        usage = {
            "promptTokenCount": answer.input_tokens,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS - _THOUGHT_TOKENS,
            "thoughtsTokenCount": _THOUGHT_TOKENS,
            "totalTokenCount": answer.input_tokens + OUTPUT_TOKENS,
        }
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model, "responseId": f"r{serial}"}

    def stream(self, answer: Answer, model: str, serial: int) -> Events:
        """There is no opening event, and a tool call comes whole in one event."""
        whole = self.document(answer, model, serial)
        so_far = {"promptTokenCount": answer.input_tokens, "totalTokenCount": answer.input_tokens}

        def event(candidate: Json, usage: Json) -> bytes:
            return b"data: %b\r\n\r\n" % dump(whole | {"candidates": [candidate], "usageMetadata": usage})

        for word in words(answer):
            yield Part.TEXT, event(_candidate([{"text": word}]), so_far)
        for call in _calls(answer):
            yield Part.ARGUMENTS, event(_candidate([call]), so_far)
        yield Part.ENDING, event(whole["candidates"][0] | _candidate([{"text": ""}]), whole["usageMetadata"])

    def refusal(self, fault: str, wait: float = 0, now: float = 0) -> Refusal:
        status, name, message = _ERRORS[fault]
        error: Json = {"code": status, "message": message, "status": name}
        if fault in _QUOTAS:
            error["details"] = [{"@type": f"{_DETAIL}QuotaFailure", "violations": [{"quotaId": _QUOTAS[fault]}]}]
            if wait:
                error["details"].append({"@type": f"{_DETAIL}RetryInfo", "retryDelay": f"{wait:.3f}s"})
        elif fault == "unauthorized":
            error["details"] = [{"@type": f"{_DETAIL}ErrorInfo", "reason": "API_KEY_INVALID"}]
        return Refusal(status, {"error": error}, {})

    def error_event(self) -> bytes:
        """Google writes the error as plain JSON over several lines, outside any event."""
        return json.dumps(self.refusal("overload").body, indent=2).encode() + b"\n"

    def keepalive(self) -> bytes:
        return b"\r\n"


def _calls(answer: Answer) -> list[Json]:
    call = {"functionCall": {"name": answer.tool, "args": answer.arguments}, "thoughtSignature": "c2NyaXB0ZWQ="}
    return [call] if answer.tool else []


def _candidate(parts: list[Json]) -> Json:
    return {"content": {"parts": parts, "role": "model"}, "index": 0}
