"""Reads ``gemini -o stream-json``."""

from collections.abc import Callable, Iterator

from tideover.agents.oneshot import events
from tideover.agents.oneshot.events import Event
from tideover.agents.protocol import AgentResult
from tideover.agents.spend import Spend, tokens
from tideover.wires.payloads import Json, obj

SHELL = "run_shell_command"
_NEED_PERMISSION = (SHELL, "write_file", "replace", "web_fetch")
_NO_FINISH_REASON = "Model stream ended without a finish reason."
_EMPTY = ("The model returned an empty response", "The model returned reasoning thoughts but no final response")
_NO_ROOM = "Model response was truncated because it exceeded the token limit"


class GeminiReader(events.Reader):
    """After a tool's result, Gemini CLI takes a stream that was cut for a whole answer, and reports success.

    Its events do not show that, so ``finish_reason`` asks our hook.
    """

    def __init__(self, finish_reason: Callable[[], str | None]) -> None:
        self._finish_reason = finish_reason
        self._pieces: list[str] = []
        self._calling = False
        self._names: dict[str, str] = {}
        self._error = ""
        self._result: Json | None = None

    def read(self, record: Json) -> Iterator[Event]:
        call = str(record.get("tool_id"))
        match record.get("type"):
            case "init" if isinstance(record.get("session_id"), str):
                yield events.SessionOpened(record["session_id"])
            case "message" if record.get("role") == "assistant":
                self._pieces.append(str(record.get("content")))
            case "tool_use":
                if not self._calling:
                    self._calling = True
                    yield from events.turn("".join(self._pieces))
                self._names[call] = str(record.get("tool_name"))
                yield events.ToolStarted(call, self._names[call], obj(record.get("parameters")))
            case "tool_result":
                self._pieces, self._calling = [], False
                name = self._names.pop(call, "unknown")
                yield events.ToolEnded(call)
                # A tool that its mode does not allow is not registered at all.
                kind = obj(record.get("error")).get("type")
                if kind == "policy_violation" or (kind == "tool_not_registered" and name in _NEED_PERMISSION):
                    yield events.ToolDenied(name)
            case "error":
                self._error = str(record.get("message"))
            case "result":
                self._result = record
                yield events.Spent(_spend(record.get("stats")))

    def finish(self, status: int) -> Iterator[Event]:
        if self._result is None:
            return
        reason = self._finish_reason()
        if self._result.get("status") != "success":
            words = str(obj(self._result.get("error")).get("message") or self._error)
            if self._calling:  # it announces a call before the stream is whole, and runs it only afterwards
                yield events.TurnTakenBack()
            if words.startswith((*_EMPTY, _NO_ROOM)):
                yield AgentResult(answer="", cut_short=words.startswith(_NO_ROOM))
            else:
                # It exits with the provider's status, of which only the low byte arrives.
                yield events.failure(words, events.http_status(status + 256))
        elif self._error.startswith(("Loop detected", "Maximum session turns")):
            yield AgentResult(error=self._error)
        elif reason == "":
            yield events.failure(_NO_FINISH_REASON)
        else:
            answer = "".join(self._pieces).strip()
            yield from events.turn(answer)
            yield AgentResult(answer=answer, cut_short=reason == "MAX_TOKENS")


def _spend(stats: object) -> Spend:
    # Only the total includes thinking, which is billed as output.
    given = tokens(stats, "input_tokens")
    output = max(tokens(stats, "total_tokens") - given, tokens(stats, "output_tokens"))
    return Spend(given, output, tokens(stats, "cached"))
