"""Reads ``claude -p --output-format stream-json``, with its partial messages and the events of its hooks."""

import time

from msgspec.structs import replace

from tideover.agents import events
from tideover.agents.events import AgentResult, Alive, Answered, Failed, StoppedByUser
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
from tideover.budgets import MILLISECOND
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.payloads import Json, load, obj, objects, printable, text

# Claude Code's own names for an error. They decide only where its words and status do not.
_CAUSES = {
    "authentication_failed": Cause.UNAUTHORIZED,
    "billing_error": Cause.OUT_OF_CREDIT,
    "invalid_request": Cause.REJECTED,
    "rate_limit": Cause.RATE_LIMITED,
    "server_error": Cause.OVERLOADED,
}
_USERS_LIMITS = ("error_max_turns", "error_max_budget_usd")
_HOOK_STOPS = ("hook_stopped", "stop_hook_prevented", "tool_deferred")
_PASSING = ("hook_started", "hook_progress", "hook_response", "thinking_tokens", "status")
_BLOCKED = 2  # a hook's exit status


class ClaudeReader(Reader):
    """Each block of a reply is an event of its own. A reply is known to be whole once it calls a tool or ends."""

    def __init__(self) -> None:
        super().__init__()
        self._message: object = None
        self._texts: list[str] = []
        self._whole = False
        self._stop_reason: object = None
        self._error_name = ""
        self._limit: Json = {}
        self._streams: dict[str, Json] = {}
        """The latest message of the main agent and of each sub-agent."""
        self._counted: dict[str, Spend] = {}
        self._denied: set[str] = set()
        self._hooks: set[str] = set()
        """Those that are running."""
        self._hook_stop = ""

    def is_logged(self, record: Json) -> bool:
        return record.get("type") not in ("stream_event", "tool_progress") and record.get("subtype") not in _PASSING

    def read(self, record: Json) -> Events:
        parent, message = text(record.get("parent_tool_use_id")), obj(record.get("message"))
        match record.get("type"):
            case "system":
                yield from self._system(record)
            case "stream_event":
                yield from self._piece(obj(record.get("event")), parent)
            case "rate_limit_event":
                self._limit = limit = obj(record.get("rate_limit_info"))
                if limit.get("isUsingOverage") is True or limit.get("overageInUse") is True:
                    yield events.PaidUsageSeen(positive(limit.get("resetsAt")) or None)
            case "assistant" if record.get("error"):
                self._error_name = str(record["error"])
            case "assistant" if message.get("model") != "<synthetic>":  # that one is Claude Code's own output
                yield from self._spent(message, message.get("usage"))
                yield from self._blocks(message, of_main_agent=not parent)
            case "user":
                for block in objects(message.get("content")):
                    if block.get("type") == "tool_result":
                        yield tool_ended(block.get("tool_use_id"), block.get("content"))
            case "result":
                yield from self._result(record)

    def _system(self, record: Json) -> Events:
        match record.get("subtype"):
            case "init" if isinstance(record.get("session_id"), str):
                yield events.SessionOpened(record["session_id"])
            case "permission_denied":
                yield from self._denial(record)
            case "model_fallback" if record.get("fallback_model"):
                yield events.Noted(f"Claude Code switched to the model {record['fallback_model']} by itself.")
            case "api_retry":
                status = http_status(record.get("error_status"))
                why = f"HTTP {status}" if status else "its connection broke"
                yield events.Retried(why, positive(record.get("retry_delay_ms")) * MILLISECOND)
            case "hook_started":
                self._hooks.add(str(record.get("hook_id")))
                yield Alive(QUIET_WORK)
            case "hook_response":
                self._hooks.discard(str(record.get("hook_id")))
                self._hook_stop = _stop_by(record) or self._hook_stop
                yield Alive(QUIET_WORK if self._hooks else 0)
            case "status" | "compact_boundary":
                yield Alive(QUIET_WORK if record.get("status") == "compacting" else 0)
            case "thinking_tokens":
                yield events.Streamed()

    def _piece(self, event: Json, parent: str) -> Events:
        if event.get("type") == "ping":
            return
        yield Alive() if parent else events.Streamed()
        if event.get("type") == "message_start":
            self._streams[parent] = message = obj(event.get("message"))
            yield from self._spent(message, message.get("usage"))
            if not parent:
                self._begin(message)
        elif event.get("type") == "message_delta":
            yield from self._spent(self._streams.pop(parent, {}), event.get("usage"))
            if not parent:
                self._stop_reason = obj(event.get("delta")).get("stop_reason")
                if self._stop_reason in ("end_turn", "max_tokens"):
                    yield from self._end_turn()

    def _begin(self, message: Json) -> None:
        self._message, self._texts, self._whole = message.get("id", ""), [], False
        self._stop_reason, self._error_name, self._hook_stop = None, "", ""
        self.result, self.at_rest = None, False

    def _spent(self, message: Json, usage: object) -> Events:
        """Several events give a message's counts so far."""
        before = self._counted.get(key := str(message.get("id")), Spend())
        self._counted[key] = now = before.at_least(_message_spend(usage))
        if now != before:
            yield events.Spent(now - before, model=printable(message.get("model")) or None)

    def _blocks(self, message: Json, *, of_main_agent: bool) -> Events:
        if of_main_agent and message.get("id", "") != self._message:
            self._begin(message)
        for block in objects(message.get("content")):
            if block.get("type") == "text" and of_main_agent:
                self._texts.append(str(block.get("text")))
            elif block.get("type") == "tool_use":
                if of_main_agent:
                    yield from self._end_turn()
                arguments = obj(block.get("input"))
                yield tool_started(block.get("id"), block.get("name"), arguments, shell="Bash", unit=MILLISECOND)

    def _end_turn(self) -> Events:
        if not self._whole and self._message is not None:
            self._whole = True
            yield from turn("\n".join(self._texts))

    def _denial(self, denial: Json) -> Events:
        if (call := str(denial.get("tool_use_id"))) not in self._denied:
            self._denied.add(call)
            yield events.ToolDenied(str(denial.get("tool_name")))

    def _result(self, result: Json) -> Events:
        if total := [*map(_model_spend, obj(result.get("modelUsage")).values())]:
            yield events.Spent(sum(total, Spend()), whole_session=True)
        for denial in objects(result.get("permission_denials")):
            yield from self._denial(denial)
        self.rest(self._outcome(result))
        if isinstance(self.result, Answered):
            yield from self._end_turn()

    def _outcome(self, result: Json) -> AgentResult | None:
        errors = "; ".join(map(str, result["errors"])) if isinstance(result.get("errors"), list) else ""
        words, reason = str(result.get("result") or errors or result.get("subtype")), result.get("terminal_reason")
        if reason in _HOOK_STOPS or (self._hook_stop and self._message is None):
            return StoppedByUser(self._hook_stop or "one of your hooks stopped Claude Code")
        if result.get("subtype") in _USERS_LIMITS:
            return StoppedByUser(words)
        if "refusal" in (result.get("stop_reason"), self._stop_reason):
            return refusal(words)
        if self._error_name == "max_output_tokens":
            return Answered(text="\n".join(self._texts).strip(), cut_short=True)
        if result.get("is_error"):  # after a provider's error the subtype is still "success"
            return self._failure(words, http_status(result.get("api_error_status")), reason)
        if not isinstance(answer := result.get("result"), str) or str(reason).startswith("aborted"):
            return None
        if self._message is None and not result.get("num_turns"):
            problem = "Claude Code took the prompt for a command of its own, and asked no model"
            return events.Broken(f"{problem}. Begin it with another character than /. {answer}".strip())
        return Answered(text=answer.strip(), cut_short=result.get("stop_reason") == "max_tokens")

    def _failure(self, words: str, status: int | None, reason: object) -> Failed:
        # With no status, the provider refused nothing: its answer did not arrive.
        lost = Cause.DISCONNECTED if reason == "api_error" and status is None else None
        failed = failure(words, status, _CAUSES.get(self._error_name, lost))
        if (
            status == 429
            and self._limit.get("status") == "rejected"
            and (resets := positive(self._limit.get("resetsAt")))
        ):
            wait = max(resets - time.time(), 0)
            limit = Verdict(Cause.RATE_LIMITED, "usage limit", retry_after=wait, sign=Sign.USAGE_LIMIT, message=words)
            return replace(failed, verdict=limit)
        return failed


def _stop_by(hook: Json) -> str:
    """The reason, if this hook has stopped the agent or blocked its prompt."""
    reply = obj(load(text(hook.get("stdout")).encode()))
    blocks = reply.get("decision") == "block" or hook.get("exit_code") == _BLOCKED
    if reply.get("continue") is not False and not (blocks and hook.get("hook_event") == "UserPromptSubmit"):
        return ""
    said = text(reply.get("stopReason") or reply.get("reason") or hook.get("stderr")).strip()
    return f"your {hook.get('hook_event')} hook stopped Claude Code{': ' if said else ''}{said}"


def _message_spend(usage: object) -> Spend:
    read, write = tokens(usage, "cache_read_input_tokens"), tokens(usage, "cache_creation_input_tokens")
    return Spend(tokens(usage, "input_tokens") + read + write, tokens(usage, "output_tokens"), read, write)


def _model_spend(usage: object) -> Spend:
    read, write = tokens(usage, "cacheReadInputTokens"), tokens(usage, "cacheCreationInputTokens")
    cost = positive(obj(usage).get("costUSD"))
    return Spend(tokens(usage, "inputTokens") + read + write, tokens(usage, "outputTokens"), read, write, cost)
