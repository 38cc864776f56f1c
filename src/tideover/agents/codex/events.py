"""Reads ``codex exec --json``. What Codex calls a turn is all of its work on one prompt."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from tideover.agents.oneshot import events
from tideover.agents.oneshot.events import Event
from tideover.agents.protocol import AgentResult
from tideover.agents.spend import Spend, tokens
from tideover.wires.payloads import Json, obj, objects

SHELL = "shell"
_TOOLS = {"command_execution": SHELL, "file_change": "apply_patch", "mcp_tool_call": "mcp", "web_search": "web_search"}
# A call that its rules or its sandbox mode forbid has no event. It is only logged.
_REFUSALS = {
    SHELL: re.compile(r"tools::router: error=.*Rejected\("),
    "apply_patch": re.compile(r"tools::router: error=patch rejected"),
}


class CodexReader(events.Reader):
    """Codex does not mark where a model's reply ends, so each tool call is taken for the end of one."""

    def __init__(self) -> None:
        self._text = ""
        self._started: set[str] = set()

    def read(self, record: Json) -> Iterator[Event]:
        item = obj(record.get("item"))
        match record.get("type"):
            case "thread.started" if isinstance(record.get("thread_id"), str):
                yield events.SessionOpened(record["thread_id"])
            case "item.completed" if item.get("type") == "agent_message":
                self._text = str(item.get("text"))
            case "item.started" | "item.completed" as kind if str(item.get("type")) in _TOOLS:
                yield from self._tool(item, ended=kind == "item.completed")
            case "turn.completed":
                yield events.Spent(_spend(record.get("usage")), whole_session=True)
                yield from self._answer(cut_short=False)
            case "turn.failed":
                words = str(obj(record.get("error")).get("message"))
                if words.endswith("reason: max_output_tokens"):
                    yield from self._answer(cut_short=True)
                else:
                    yield events.failure(words)

    def read_stderr(self, line: str) -> Iterator[Event]:
        for name, refusal in _REFUSALS.items():
            if refusal.search(line):
                yield events.ToolDenied(name)

    def _tool(self, item: Json, *, ended: bool) -> Iterator[Event]:
        call, name = str(item.get("id")), str(item.get("tool") or _TOOLS[item["type"]])
        if call not in self._started:
            self._started.add(call)
            yield from events.turn(self._text)
            self._text = ""
            paths = " ".join(str(change.get("path")) for change in objects(item.get("changes")))
            yield events.ToolStarted(call, name, {"command": _script(item), "path": paths, "query": item.get("query")})
        if ended:
            yield events.ToolEnded(call)
            if item.get("status") == "declined":
                yield events.ToolDenied(name)

    def _answer(self, *, cut_short: bool) -> Iterator[Event]:
        yield from events.turn(self._text)
        yield AgentResult(answer=self._text.strip(), cut_short=cut_short)


def _script(item: Json) -> str:
    """The command as the model wrote it, without the ``bash -lc`` around it."""
    command = str(item.get("command") or "")
    with suppress(ValueError):
        match shlex.split(command):
            case [_, "-lc" | "-c", script]:
                return script
    return command


def _spend(usage: object) -> Spend:
    names = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")
    return Spend(*(tokens(usage, name) for name in names))
