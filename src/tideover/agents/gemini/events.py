"""Reads ``gemini -o stream-json``, the events that ``preload.cjs`` adds, and its session's file."""

from collections import defaultdict
from datetime import UTC, datetime

from tideover.agents import events
from tideover.agents.events import AgentResult, Answered, Failed, StoppedByUser
from tideover.agents.lines import SessionFile
from tideover.agents.reader import Events, Reader, failure, http_status, refusal, tool_ended, tool_started, turn
from tideover.agents.spend import Spend, tokens
from tideover.verdicts import Cause
from tideover.wires.payloads import Json, obj, printable, text

_SHELL = "run_shell_command"
_NEED_PERMISSION = (_SHELL, "write_file", "replace", "web_fetch")
_EMPTY = ("The model returned an empty response", "The model returned reasoning thoughts but no final response")
_NO_ROOM = "Model response was truncated because it exceeded the token limit"
_TURN_LIMIT = ("Maximum session turns", "Reached max session turns")
_POLICY = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY")


class GeminiReader(Reader):
    """Gemini CLI reports success after a cut stream, a loop, a full context and a stop by a hook."""

    def __init__(self, file: SessionFile) -> None:
        super().__init__()
        self._file = file
        self._launched = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3]
        self._pieces: list[str] = []
        self._calling = False
        self._names: dict[str, str] = {}
        self._chunk: str | None = None
        """The finish reason of the latest chunk: empty if it had none, and ``None`` if we have seen no call."""
        self._finish: str | None = None
        """Likewise for the reply since the last tool result."""
        self._warning = ""
        self._hook_stop = ""
        self._counted: set[str] = set()
        self._spent: defaultdict[str, Spend] = defaultdict(Spend)

    def is_logged(self, record: Json) -> bool:
        # Its replies come only in pieces, so the transcript would have none of the model's words without them.
        return record.get("type") != "tideover.chunk"

    def read(self, record: Json) -> Events:
        call = str(record.get("tool_id"))
        match record.get("type"):
            case "init" if isinstance(record.get("session_id"), str):
                if record["session_id"] != self._file.session:
                    self._file.session, self._file.path = record["session_id"], None
                yield events.SessionOpened(record["session_id"])
            case "tideover.call":
                self._chunk = self._finish = ""
            case "tideover.chunk":
                self._chunk = text(record.get("finish"))
                self._finish, self._hook_stop = self._finish or self._chunk, ""
                yield events.Alive() if self._calling else events.Streamed()
            case "tideover.stop":
                self._hook_stop = f"one of your hooks stopped Gemini CLI: {text(record.get('reason'))}".removesuffix(
                    ": "
                )
            case "message" if record.get("role") == "assistant":
                self._pieces.append(str(record.get("content")))
                self._finish = self._chunk
            case "tool_use":
                if not self._calling:
                    self._calling = True
                    yield from turn("".join(self._pieces))
                self._names[call] = name = str(record.get("tool_name"))
                yield tool_started(call, name, obj(record.get("parameters")), shell=_SHELL)
            case "tool_result":
                yield from self._tool_result(call, record)
            case "error":
                self._warning = str(record.get("message"))
            case "result":
                yield from self._result(record)

    def poll(self) -> Events:
        for record in self._file.new_records():
            message = str(record.get("id"))  # it writes a message again whenever one of its tool calls changes
            if record.get("tokens") and message not in self._counted and text(record.get("timestamp")) > self._launched:
                self._counted.add(message)
                yield from self._add(
                    printable(record.get("model")), _spend(record["tokens"], "input", "output", "total")
                )

    def finish(self, status: int) -> None:
        # It exits with the provider's status, of which only the low byte arrives.
        if isinstance(self.result, Failed) and self._chunk not in _POLICY and (http := http_status(status + 256)):
            self.result = failure(self.result.error, http)

    def _add(self, model: str, spend: Spend) -> Events:
        self._spent[model] += spend
        if spend != Spend():
            yield events.Spent(spend, model=model or None)

    def _tool_result(self, call: str, record: Json) -> Events:
        yield from self.poll()
        self._pieces, self._calling, self._finish, self._warning = [], False, None, ""
        name, error = self._names.pop(call, "unknown"), obj(record.get("error"))
        yield tool_ended(call, record.get("output"), error)
        # A tool that its mode does not allow is not registered at all.
        kind = error.get("type")
        if kind == "policy_violation" or (kind == "tool_not_registered" and name in _NEED_PERMISSION):
            yield events.ToolDenied(name)
        elif kind == "stop_execution":
            self._hook_stop = str(error.get("message"))

    def _result(self, result: Json) -> Events:
        yield from self.poll()
        # The totals also have the calls that are not in the session, such as those of sub-agents.
        for model, stats in obj(obj(result.get("stats")).get("models")).items():
            total, so_far = (
                _spend(stats, "input_tokens", "output_tokens", "total_tokens"),
                self._spent[printable(model)],
            )
            yield from self._add(printable(model), total.at_least(so_far) - so_far)
        if result.get("status") == "success":
            self.rest(self._after_success())
            if isinstance(self.result, Answered):
                yield from turn(self.result.text)
        else:
            if self._calling:  # it announces a call before the stream is whole, and runs it only afterwards
                yield events.TurnTakenBack()
            self.rest(self._after_error(str(obj(result.get("error")).get("message") or self._warning)))

    def _after_error(self, words: str) -> AgentResult:
        if self._chunk in _POLICY:
            return refusal(words)
        if words.startswith((*_EMPTY, _NO_ROOM)):
            return Answered(text="", cut_short=words.startswith(_NO_ROOM))
        if any(limit in words for limit in _TURN_LIMIT):
            return StoppedByUser(words)
        return failure(words, otherwise=Cause.CONTEXT_OVERFLOW if "window will overflow" in words else None)

    def _after_success(self) -> AgentResult:
        answer = "".join(self._pieces).strip()
        if self._warning.startswith("Loop detected"):
            return events.LoopDetected(self._warning)
        if self._hook_stop or self._warning.startswith(_TURN_LIMIT):
            return StoppedByUser(self._hook_stop or self._warning)
        if self._finish in _POLICY:
            return refusal(f"The model stopped with the finish reason {self._finish}.")
        if not answer and self._warning:  # that is how it reports a hook that blocks the prompt or the call
            return StoppedByUser(self._warning)
        if not answer and self._finish is None:
            return failure(
                "Gemini CLI stopped with no answer, as its context is full.", otherwise=Cause.CONTEXT_OVERFLOW
            )
        if self._finish not in ("STOP", "MAX_TOKENS", None):
            return failure("Model stream ended without a finish reason.")
        return Answered(text=answer, cut_short=self._finish == "MAX_TOKENS")


def _spend(counts: object, given: str, output: str, total: str) -> Spend:
    """Only the total includes thinking, which is billed as output."""
    read = tokens(counts, given)
    return Spend(read, max(tokens(counts, total) - read, tokens(counts, output)), tokens(counts, "cached"))
