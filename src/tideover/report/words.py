"""Numbers, times and outside text, written for people. The terminal and the pages share them."""

import re
from datetime import date, datetime

from tideover.budgets import format_duration
from tideover.records import Usage, shortened
from tideover.verdicts import Outcome

# Control characters, and the overrides that make text read in another order than it is stored.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {Outcome.COMPLETED: "green", Outcome.RUNNING: "cyan", Outcome.FAILED: "red", Outcome.LOST: "red"}


def safe(text: str) -> str:
    """Escape the characters that could control a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return safe(" ".join(text.split()))


def path(name: str) -> str:
    """A file's name on one line, with its spaces as they are."""
    return safe(name).replace("\n", "\\n")


def brief(text: str, length: int = 100) -> str:
    """The start of a text, on one line."""
    return shortened(one_line(text), length)


def colour_of(outcome: Outcome) -> str:
    return _COLOURS.get(outcome, "yellow")


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "-"
    return f"${amount:,.2f}" if amount >= 1 or amount == 0 else f"${amount:.4f}" if amount >= 0.0001 else "<$0.0001"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def moment(instant: float, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return datetime.fromtimestamp(instant).astimezone().strftime(pattern)


def short_moment(instant: float) -> str:
    return moment(instant, "%b %d %H:%M")


def clock_time(instant: float, *, seconds: bool = True) -> str:
    """The time of day, with the date if it is not today."""
    today = datetime.fromtimestamp(instant).date() == date.today()
    return moment(instant, ("%H:%M:%S %Z" if seconds else "%H:%M %Z") if today else "%b %d %H:%M %Z")


def number(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def tokens(usage: Usage | None) -> str:
    if usage is None:
        return "unknown"
    cached = f" ({usage.cache_read_tokens:,} from cache)" if usage.cache_read_tokens else ""
    return f"{number(usage.input_tokens)} in{cached}, {number(usage.output_tokens)} out"
