"""Reads ``codex exec --json``, and its session's file. What Codex calls a turn is all of its work on one prompt."""

import re
import shlex
from contextlib import suppress

from tideover.agents import events
from tideover.agents.codex.subagents import Subagents
from tideover.agents.lines import SessionFile
from tideover.agents.reader import Events, Reader, failure, refusal, tool_ended, tool_started
from tideover.agents.spend import Spend, positive, tokens
from tideover.wires.payloads import Json, obj, objects, printable, text

_SHELL = "shell"
_TOOLS = {"command_execution": _SHELL, "file_change": "apply_patch", "mcp_tool_call": "mcp", "web_search": "web_search"}
# A call that its rules or its sandbox mode forbid has no event. It is only logged.
_REFUSALS = {
    _SHELL: re.compile(r"tools::router: error=.*Rejected\("),
    "apply_patch": re.compile(r"tools::router: error=patch rejected"),
}
_NO_SANDBOX = re.compile(r"(bwrap|sandbox-exec): .*")
_FILTERED = "reason: content_filter"
_FULL = 100  # per cent of a plan's limit


class CodexReader(Reader):
    """Its output does not show where a model's reply ends, nor what it cost. Its session's file does."""

    def __init__(self, file: SessionFile, subagents: Subagents) -> None:
        super().__init__()
        self._file, self._subagents = file, subagents
        self._text = ""
        self._running: set[str] = set()
        self._replies = 0
        """Those that the file shows to have called a tool or ended."""
        self._in_reply = False
        self._turns = 0
        self._has_prompt = self._has_usage = False
        self._sandbox_error = ""
        """That of the latest command."""

    def read(self, record: Json) -> Events:
        yield from self.poll()
        item = obj(record.get("item"))
        match record.get("type"):
            case "thread.started" if isinstance(record.get("thread_id"), str):
                self._file.session = record["thread_id"]
                yield events.SessionOpened(record["thread_id"])
            case "item.started" | "item.completed" as kind if str(item.get("type")) in _TOOLS:
                yield from self._tool(item, ended=kind == "item.completed")
            case "item.started" | "item.updated" | "item.completed":
                self._text = str(item.get("text")) if item.get("type") == "agent_message" else self._text
                yield events.Streamed()
            case "error" if (words := text(record.get("message"))).startswith("Reconnecting"):
                self._text = ""
                if _FILTERED in words:
                    self.harmful_retry = refusal(words.partition("(")[2].removesuffix(")"))
                else:
                    yield events.Retried(words)
            case "turn.completed":
                if not self._has_usage:
                    yield events.Spent(_spend(record.get("usage")), whole_session=True)
                yield from self._answer(cut_short=False)
            case "turn.failed":
                words = str(obj(record.get("error")).get("message"))
                if words.endswith("reason: max_output_tokens"):
                    yield from self._answer(cut_short=True)
                else:
                    self.rest(refusal(words) if _FILTERED in words else failure(words))

    def read_stderr(self, line: str) -> Events:
        for name, refused in _REFUSALS.items():
            if refused.search(line):
                yield events.ToolDenied(name)

    def poll(self) -> Events:
        for record in self._subagents.new_records(self._file.session):
            yield _call_spent(record) if record.get("type") == "token_usage_record" else events.Alive()
        for record in self._file.new_records():
            payload = obj(record.get("payload"))
            if record.get("type") == "token_usage_record":
                self._replies, self._in_reply = self._replies + (not self._in_reply), False
                self._has_usage = True
                yield _call_spent(record)
            elif record.get("type") == "response_item" and str(payload.get("type")).endswith("_call"):
                self._replies, self._in_reply = self._replies + (not self._in_reply), True
            elif str(payload.get("type")).endswith("_call_output"):
                self._in_reply = False
            elif obj(payload.get("item")).get("type") == "UserMessage":
                self._has_prompt = True
                yield events.PromptKept()
            elif payload.get("type") == "token_count":
                yield from _paid_usage(obj(payload.get("rate_limits")))
        if not self._running:  # a turn is reported before its tools, and a call that only polls a command waits for it
            yield from self._count(self._replies)

    def _count(self, turns: int) -> Events:
        while self._turns < turns:
            self._turns += 1
            yield events.TurnEnded()

    def _end_turn(self, *, in_file: bool) -> Events:
        """If the file does not show this reply, each tool call is taken for the end of one."""
        yield from self._count(self._replies if in_file else self._turns + 1)
        yield events.Said(self._text)
        self._text = ""

    def _tool(self, item: Json, *, ended: bool) -> Events:
        call, name, script = str(item.get("id")), str(item.get("tool") or _TOOLS[item["type"]]), _script(item)
        if call not in self._running:
            self._running.add(call)
            yield from self._end_turn(in_file=self._replies > 0)
            paths = " ".join(str(change.get("path")) for change in objects(item.get("changes")))
            arguments = {"command": script, "path": paths, "query": item.get("query"), "more": item.get("arguments")}
            yield tool_started(call, name, arguments, shell=_SHELL)
        if ended:
            self._running.discard(call)
            yield tool_ended(call, *map(item.get, ("aggregated_output", "exit_code", "status", "result", "error")))
            if item.get("status") == "declined":
                yield events.ToolDenied(name)
            if name == _SHELL:
                found = _NO_SANDBOX.match(text(item.get("aggregated_output"))) if item.get("exit_code") else None
                self._sandbox_error = found[0] if found and found[1] not in script else ""

    def _answer(self, *, cut_short: bool) -> Events:
        answer = self._text.strip()
        if self._file.path and not (self._has_prompt or self._replies or answer):
            self.rest(events.StoppedByUser("one of your hooks kept the prompt from Codex's model"))
            return
        yield from self._end_turn(in_file=self._has_usage)
        if self._sandbox_error:
            self.rest(events.Broken(f"Codex's sandbox could not start a command: {self._sandbox_error}"))
        else:
            self.rest(events.Answered(text=answer, cut_short=cut_short))


def _paid_usage(limits: Json) -> Events:
    """Once a window of the plan is full, calls that still succeed are paid from credits."""
    windows = [obj(limits.get(name)) for name in ("primary", "secondary")]
    resets = [positive(each.get("resets_at")) for each in windows if positive(each.get("used_percent")) >= _FULL]
    credits = obj(limits.get("credits"))
    if resets and credits.get("has_credits") is True and credits.get("unlimited") is not True:
        yield events.PaidUsageSeen(max(resets) or None)


def _script(item: Json) -> str:
    """The command as the model wrote it, without the ``bash -lc`` around it."""
    command = str(item.get("command") or "")
    with suppress(ValueError):
        match shlex.split(command):
            case [_, "-lc" | "-c", script]:
                return script
    return command


def _call_spent(record: Json) -> events.Spent:
    call = obj(record.get("payload"))
    return events.Spent(_spend(call.get("usage")), model=printable(call.get("model")) or None)


def _spend(usage: object) -> Spend:
    names = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
    return Spend(*(tokens(usage, name) for name in names))
