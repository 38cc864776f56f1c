"""Reads the output of ``pi --mode rpc``."""

import re
import time
from collections.abc import Callable

from msgspec.structs import replace

from tideover.agents import events
from tideover.agents.events import AgentResult, Failed
from tideover.agents.reader import (
    QUIET_WORK,
    Events,
    Reader,
    failure,
    http_status,
    refusal,
    tool_ended,
    tool_started,
    turn,
)
from tideover.agents.spend import Spend, positive, tokens
from tideover.budgets import MILLISECOND, SECOND
from tideover.providers import classify
from tideover.verdicts import Cause, Verdict
from tideover.wires.payloads import Json, load, obj, objects, printable, text

_DIALOGS = ("select", "confirm", "input", "editor")
_LOGGED = ("message_end", "compaction_start", "compaction_end", "extension_error", "agent_settled")
_SUMMARY_FAILED = "ummarization failed: "  # it begins a sentence or follows "Turn prefix"
_NO_FINISH_REASON = "Stream ended without finish_reason"
_POLICY = re.compile(r"Provider (finish_reason|stopped with): (content_filter|refusal|SAFETY|PROHIBITED_CONTENT)")
_POLICY_REASONS = ("refusal", "content_filter", "incomplete.content_filter", "SAFETY", "PROHIBITED_CONTENT")
# Its words for a broken hop between it and the proxy. They decide only where the ledger has no verdict.
_BROKEN_HOP = re.compile(
    "|".join(
        [
            _NO_FINISH_REASON,
            "OpenAI Responses stream ended before a terminal response event",
            "Anthropic stream ended (before message_stop|without a stop reason)",
            "This operation was aborted",
            # A hop can end the body inside a line.
            r"Error reading response: malformed server-sent event JSON\.",
            "Could not parse Anthropic SSE event .*",
            "terminated(: .*)?",
            r"(Connection error|Request timed out)\.(: .*)?",
            # A balancer with no replica to offer, or a replica that is draining or has lost its ledger.
            r"([\w.-]+ API error \(50[234]\)|50[234])[: ].*",
            ".*tideover: connection lost, .*",
        ]
    ),
    re.DOTALL | re.IGNORECASE,
)


class PiReader(Reader):
    """It serves each prompt of one process. ``send`` writes to pi."""

    def __init__(self, session: str, send: Callable[[Json], None], *, direct: bool) -> None:
        super().__init__()
        self.session = session
        self._send, self._direct = send, direct
        self.responses: dict[str, Json] = {}
        self.begin()

    def begin(self) -> None:
        self.result = None
        self.call: str | None = None
        self.compaction_began = False
        self.compaction_was_cut = False
        self._last: Json = {}
        self._status: int | None = None
        """That of the latest response, if it was an error."""
        self._headers: dict[str, str] = {}

    def is_logged(self, record: Json) -> bool:
        return record.get("type") in _LOGGED

    def read(self, record: Json) -> Events:
        match record.get("type"):
            case "response":
                self.responses[str(record.get("id"))] = record
            case "message_update":
                yield events.Streamed()
            case "message_end":
                yield from self._message(obj(record.get("message")))
            case "tool_execution_start":
                call, name = record.get("toolCallId"), record.get("toolName")
                yield tool_started(call, name, obj(record.get("args")), shell="bash", unit=SECOND)
            case "tool_execution_end":
                yield tool_ended(record.get("toolCallId"), obj(record.get("result")).get("content"))
            case "extension_ui_request" if record.get("statusKey") == "tideover-call":
                self.call = text(record.get("statusText")) or None
            case "turn_start":
                self._status = None
            case "extension_ui_request" if record.get("statusKey") == "tideover-response":
                response = obj(load(text(record.get("statusText")).encode()))
                self._status = http_status(response.get("status"))
                self._headers = {name.lower(): str(value) for name, value in obj(response.get("headers")).items()}
                if self._status is None:
                    yield from _paid_usage(self._headers)
            case "extension_ui_request" if record.get("method") in _DIALOGS:
                self._send({"type": "extension_ui_response", "id": record.get("id"), "cancelled": True})
                yield events.Noted(f"One of pi's extensions asked a question, and was declined: {record.get('title')}")
            case "auto_retry_start":
                yield events.Retried(text(record.get("errorMessage")), positive(record.get("delayMs")) * MILLISECOND)
            case "compaction_start":
                self.compaction_began = True
                yield events.Alive(QUIET_WORK)
            case "compaction_end":
                yield from self._compacted(record)
            case "agent_settled" if record.get("aborted"):  # after an abort of ours, nobody waits for the result
                self.result = events.StoppedByUser("one of your extensions stopped pi")
            case "agent_settled":
                self.result = self.result_of(self._last)
            case "extension_error" if record.get("event") in ("send_user_message", "send_message"):
                self.result = failure(str(record.get("error")))

    def result_of(self, message: Json) -> AgentResult:
        """How things stand if this is the model's last message."""
        if message.get("rawStopReason") in _POLICY_REASONS:
            return replace(refusal(str(message.get("errorMessage"))), call=self.call)
        if not is_whole(message):
            return self.failed(str(message.get("errorMessage") or "pi gave no answer"))
        if message.get("stopReason") == "toolUse":
            return events.StoppedByUser("one of your extensions stopped pi after a tool call")
        return events.Answered(text=_text_of(message).strip(), cut_short=message.get("stopReason") == "length")

    def failed(self, error: str) -> Failed:
        error = error.rpartition(_SUMMARY_FAILED)[2]
        if _POLICY.match(error):
            return replace(refusal(error), call=self.call)
        verdict = failure(error).verdict if self._direct else None
        if self._direct and self._status is not None:
            body = error[max(error.find("{"), 0) :].encode()
            verdict = classify.of_response(self._status, self._headers, body, time.time())
        # The whole message must match: any of these words may stand inside a provider's refusal.
        if verdict is None and _BROKEN_HOP.fullmatch(error.strip()):
            verdict = Verdict(Cause.DISCONNECTED, "the connection to the proxy broke")
        advice = "If the provider never sends one, set finish_reason = false for it."
        return Failed(error=error, verdict=verdict, advice=advice if _NO_FINISH_REASON in error else "", call=self.call)

    def _message(self, message: Json) -> Events:
        if message.get("role") == "user":  # the session's file exists from now on
            yield from (events.SessionOpened(self.session), events.PromptKept())
        elif message.get("role") == "assistant":
            self._last = message
            yield events.Spent(_spend(message.get("usage")), model=printable(message.get("model")) or None)
            if is_whole(message):
                yield from turn(_text_of(message))

    def _compacted(self, record: Json) -> Events:
        error = text(record.get("errorMessage"))
        if record.get("reason") == "overflow" and _SUMMARY_FAILED in error and self._last.get("stopReason") != "stop":
            # pi compacts only once for an overflow, and would now settle on the provider's 400.
            self.compaction_was_cut = True
            self._last = {"stopReason": "error", "errorMessage": error}
        if usage := obj(record.get("result")).get("usage"):
            yield events.Spent(_spend(usage), model=printable(self._last.get("model")) or None)
        yield events.Alive()


def _paid_usage(headers: dict[str, str]) -> Events:
    """From a call that has succeeded on a Claude or a ChatGPT subscription."""

    def number(name: str) -> float:
        return float(found[0]) if (found := re.match(r"\d+", headers.get(name, ""))) else 0

    claude = "anthropic-ratelimit-unified-"
    full = [each for each in ("x-codex-primary-", "x-codex-secondary-") if number(f"{each}used-percent") >= 100]
    if headers.get(f"{claude}status") == "rejected" or headers.get(f"{claude}overage-in-use") == "true":
        yield events.PaidUsageSeen(number(f"{claude}reset") or None)
    elif full and headers.get("x-codex-credits-has-credits", "").lower() == "true":
        yield events.PaidUsageSeen(max(number(f"{each}reset-at") for each in full) or None)


def is_whole(message: Json) -> bool:
    return message.get("stopReason") not in (None, "error", "aborted")


def _text_of(message: Json) -> str:
    return "\n".join(str(part.get("text")) for part in objects(message.get("content")) if part.get("type") == "text")


def _spend(usage: object) -> Spend:
    read, write = tokens(usage, "cacheRead"), tokens(usage, "cacheWrite")
    cost = positive(obj(obj(usage).get("cost")).get("total"))
    return Spend(tokens(usage, "input") + read + write, tokens(usage, "output"), read, write, cost)
