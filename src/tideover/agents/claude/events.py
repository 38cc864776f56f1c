"""Reads ``claude -p --output-format stream-json``."""

import time
from collections.abc import Iterator
from dataclasses import replace

from tideover.agents.oneshot import events
from tideover.agents.oneshot.events import Event
from tideover.agents.protocol import AgentResult
from tideover.agents.spend import Spend, price, tokens
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.payloads import Json, obj, objects

# Claude Code's own names for an error. They decide only where its words and status do not.
_CAUSES = {
    "authentication_failed": Cause.UNAUTHORIZED,
    "billing_error": Cause.OUT_OF_CREDIT,
    "invalid_request": Cause.REJECTED,
    "rate_limit": Cause.RATE_LIMITED,
    "server_error": Cause.OVERLOADED,
}


class ClaudeReader(events.Reader):
    """Each block of a reply is an event of its own. A reply is known to be whole once it calls a tool or answers."""

    def __init__(self) -> None:
        self._message: object = None
        self._texts: list[str] = []
        self._whole = False
        self._error_name = ""
        self._limit: Json = {}

    def read(self, record: Json) -> Iterator[Event]:
        match record.get("type"), record.get("subtype"):
            case "system", "init" if isinstance(record.get("session_id"), str):
                yield events.SessionOpened(record["session_id"])
            case "system", "permission_denied":
                yield events.ToolDenied(str(record.get("tool_name")))
            case "system", "model_fallback" if record.get("fallback_model"):
                yield events.Noted(f"Claude Code switched to the model {record['fallback_model']} by itself.")
            case "rate_limit_event", _:
                self._limit = obj(record.get("rate_limit_info"))
            case "assistant", _ if record.get("error"):
                self._error_name = str(record["error"])
            case "assistant", _:
                yield from self._reply(obj(record.get("message")), record.get("parent_tool_use_id") is None)
            case "user", _:
                for block in objects(obj(record.get("message")).get("content")):
                    if block.get("type") == "tool_result":
                        yield events.ToolEnded(str(block.get("tool_use_id")))
            case "result", _:
                yield from self._result(record)

    def _reply(self, message: Json, of_main_agent: bool) -> Iterator[Event]:
        if of_main_agent and message.get("id") != self._message:
            self._message, self._texts, self._whole = message.get("id"), [], False
            # Its count of output is not final, but it is all that we get if the process is killed.
            yield events.Spent(_message_spend(message.get("usage")))
        for block in objects(message.get("content")):
            if block.get("type") == "text" and of_main_agent:
                self._texts.append(str(block.get("text")))
            elif block.get("type") == "tool_use":
                if of_main_agent and not self._whole:
                    self._whole = True
                    yield from events.turn("\n".join(self._texts))
                yield events.ToolStarted(str(block.get("id")), str(block.get("name")), obj(block.get("input")))

    def _result(self, result: Json) -> Iterator[Event]:
        yield events.Spent(sum(map(_model_spend, obj(result.get("modelUsage")).values()), Spend()), whole_session=True)
        for denial in objects(result.get("permission_denials")):
            yield events.ToolDenied(str(denial.get("tool_name")))
        # After a provider's error the subtype is still "success".
        if not result.get("is_error") and isinstance(answer := result.get("result"), str):
            yield from events.turn(answer)
            yield AgentResult(answer=answer.strip(), cut_short=result.get("stop_reason") == "max_tokens")
        elif self._error_name == "max_output_tokens":
            yield from events.turn(answer := "\n".join(self._texts))
            yield AgentResult(answer=answer.strip(), cut_short=True)
        elif result.get("is_error"):
            yield self._failure(result)

    def _failure(self, result: Json) -> AgentResult:
        errors = "; ".join(map(str, result["errors"])) if isinstance(result.get("errors"), list) else ""
        words = str(result.get("result") or errors or result.get("subtype"))
        status = events.http_status(result.get("api_error_status"))
        # With no status, the provider refused nothing: its answer did not arrive.
        lost = Cause.DISCONNECTED if result.get("terminal_reason") == "api_error" and status is None else None
        settled = events.failure(words, status, _CAUSES.get(self._error_name, lost))
        resets_at = self._limit.get("resetsAt")
        if status == 429 and self._limit.get("status") == "rejected" and isinstance(resets_at, int | float):
            wait = max(resets_at - time.time(), 0)
            limit = Verdict(Cause.RATE_LIMITED, "usage limit", retry_after=wait, sign=Sign.USAGE_LIMIT, message=words)
            return replace(settled, verdict=limit)
        return settled


def _message_spend(usage: object) -> Spend:
    read, write = tokens(usage, "cache_read_input_tokens"), tokens(usage, "cache_creation_input_tokens")
    return Spend(tokens(usage, "input_tokens") + read + write, tokens(usage, "output_tokens"), read, write)


def _model_spend(usage: object) -> Spend:
    read, write = tokens(usage, "cacheReadInputTokens"), tokens(usage, "cacheCreationInputTokens")
    cost = price(obj(usage).get("costUSD"))
    return Spend(tokens(usage, "inputTokens") + read + write, tokens(usage, "outputTokens"), read, write, cost)
