"""What the readers of the five agents' output have in common."""

import hashlib
import json
import re
import time
from collections.abc import Iterator

from tideover.agents.events import AgentEvent, AgentResult, Failed, Said, ToolEnded, ToolStarted, TurnEnded
from tideover.budgets import MINUTE
from tideover.providers import classify
from tideover.verdicts import Cause, Sign, Verdict
from tideover.wires.payloads import Json, count

Events = Iterator[AgentEvent]

QUIET_WORK = 10 * MINUTE  # for a compaction or one of the user's hooks, during which an agent prints nothing
_LABEL_LENGTH = 200
_SUBJECTS = ("command", "file_path", "filePath", "path", "dir_path", "pattern", "url", "query", "description")
_FREE_TEXT = ("description", "justification", "explanation", "instruction")
_VARYING = re.compile(
    r"(?<![\w.])(?:\d+[hm])*\d+(?:[.,]\d+)? ?(?:[nµum]?s|secs?|seconds?)\b"
    r"|\b(?:p?g?pid|pgid|duration_ms|chunk id)\b\W{1,3}[\da-f.]+|\b0x[\da-f]{6,}",
    re.IGNORECASE,
)


class Reader:
    """Turns the output of one launch into events, and keeps how it ended. A record may have any shape."""

    def __init__(self) -> None:
        self.result: AgentResult | None = None
        """How the prompt has ended, if nothing more comes."""
        self.at_rest = False
        """The agent has nothing more to do, and should exit."""
        self.harmful_retry: Failed | None = None
        """An error that the agent is about to try again, and must not."""

    def read(self, record: Json) -> Events:
        """Read a line of standard output."""
        raise NotImplementedError

    def read_stderr(self, line: str) -> Events:
        yield from ()

    def poll(self) -> Events:
        """Read what the agent tells only its session's file."""
        yield from ()

    def finish(self, status: int) -> None:
        """The agent's process has ended."""

    def is_logged(self, record: Json) -> bool:
        """Whether a record belongs in the transcript. The pieces of a reply do not."""
        return True

    def rest(self, result: AgentResult | None) -> None:
        self.result, self.at_rest = result, True


def turn(text: str) -> tuple[AgentEvent, ...]:
    return TurnEnded(), Said(text)


def tool_started(call: object, name: object, arguments: Json, *, shell: str, unit: float = 0) -> ToolStarted:
    """``shell`` is the name of the agent's shell tool, and ``unit`` that of its ``timeout`` argument if it has one."""
    subject = next((arguments[key] for key in _SUBJECTS if arguments.get(key)), "")
    label = " ".join([str(name), *str(subject)[: 10 * _LABEL_LENGTH].split()])[:_LABEL_LENGTH]
    meant = {key: value for key, value in arguments.items() if key not in _FREE_TEXT} or arguments
    asked = arguments.get("timeout")
    timeout = asked * unit if name == shell and unit and isinstance(asked, int | float) and asked > 0 else None
    return ToolStarted(str(call), label, _digest(json.dumps([name, meant], sort_keys=True)), name == shell, timeout)


def tool_ended(call: object, *results: object) -> ToolEnded:
    return ToolEnded(str(call), _digest(_VARYING.sub("", "\n".join(map(_flat, results)))))


def _flat(value: object) -> str:
    """Its texts as they are, since an escaped line ending would hide the start of a word."""
    if isinstance(value, dict | list):
        return "\n".join(map(_flat, value.values() if isinstance(value, dict) else value))
    return str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def failure(words: str, status: int | None = None, otherwise: Cause | None = None) -> Failed:
    """Judge an agent's error. ``status`` is the provider's, and ``otherwise`` is the cause if nothing else tells."""
    verdict = classify.of_text(words if status is None else f"HTTP {status}: {words}", time.time())
    if verdict is None and otherwise is not None:
        verdict = Verdict(otherwise, "the agent reported an error", message=words)
    return Failed(error=words, verdict=verdict)


def refusal(words: str) -> Failed:
    """The model or its provider has declined on grounds of policy."""
    verdict = Verdict(Cause.REJECTED, "refused on grounds of policy", sign=Sign.NO_REMEDY, message=words, final=True)
    return Failed(error=words, verdict=verdict)


def http_status(value: object) -> int | None:
    return status if (status := count(value)) in range(400, 600) else None
