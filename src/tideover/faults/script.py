"""The faults that the scripted provider can play, and how they are written."""

import re
from dataclasses import dataclass

from tideover.budgets import FAULT_OUTAGE, FAULT_SILENCE, SECOND, parse_duration
from tideover.config import suggest
from tideover.errors import TideoverError

FAULTS = {
    "ok": "a whole answer",
    "silence": "a whole answer, with a pause (29s) before any output",
    "eof": "the body ends properly in mid-answer",
    "torn": "the body ends properly inside an event",
    "reset": "a TCP reset in mid-answer",
    "drop": "the connection closes in mid-answer",
    "cut-args": "the body ends inside a tool call's arguments",
    "cut-after-tool": "a TCP reset after a whole tool call",
    "eof-after-tool": "the body ends properly after a whole tool call",
    "bare-done": "[DONE] in mid-answer",
    "hang": "silence for ever, in mid-answer",
    "ping-hang": "only keepalives for ever, in mid-answer",
    "error": "an in-band overload in mid-answer",
    "overload": "HTTP 529, or the vendor's own status for an overload",
    "outage": "HTTP 503 to every request for a time (90s)",
    "rate-limit": "HTTP 429 with a Retry-After (1s)",
    "usage-limit": "HTTP 429 to every request until a reset time, which it names (90s)",
    "untimed-limit": "HTTP 403 to every request for a time (90s): a usage limit that names no reset",
    "extra-usage": "whole answers at paid rates until a reset time (90s); the headers say that the plan is used up",
    "overage-in-use": "the same, but Anthropic's headers say that the plan allows the call",
    "overflow": "HTTP 400: the prompt is too long",
    "bad-request": "HTTP 400: an image in the request cannot be read",
    "no-credit": "HTTP 429: the quota is used up",
    "unauthorized": "HTTP 401",
}
_LIMITS = ("rate-limit", "usage-limit", "untimed-limit")
REFUSALS = ("overload", "outage", *_LIMITS, "overflow", "bad-request", "no-credit", "unauthorized")
"""The faults that are an HTTP status."""
PAID = ("extra-usage", "overage-in-use")
"""The faults that are only headers on a whole answer."""
LASTING = ("outage", "usage-limit", "untimed-limit", *PAID)
"""The faults that strike every request for a time."""
_DEFAULTS = {"silence": FAULT_SILENCE, "rate-limit": SECOND, **dict.fromkeys(LASTING, FAULT_OUTAGE)}


@dataclass(frozen=True, slots=True)
class Fault:
    """``seconds`` is the fault's length if it has one. For any other, it is a wait before the headers."""

    name: str
    seconds: float = 0

    @property
    def delay(self) -> float:
        return 0 if self.name in _DEFAULTS else self.seconds


def parse(*words: str) -> list[Fault]:
    """Read faults such as ``eof``, ``silence:40s`` and ``8xreset``."""
    faults: list[Fault] = []
    for word in words:
        match = re.fullmatch(r"(?:([0-9]{1,6})x)?([^:]*)(?::(.*))?", word.strip().lower(), re.DOTALL)
        assert match is not None
        times, name, duration = match.groups()
        if name not in FAULTS:
            raise TideoverError(f"unknown fault {name!r}{suggest(name, FAULTS)}")
        seconds = _DEFAULTS.get(name, 0) if duration is None else parse_duration(duration, name)
        faults += [Fault(name, seconds)] * int(times or 1)
    return faults
