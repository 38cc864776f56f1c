"""The user's prompts and their answers: which have been given to the agent, and which are still to come. No I/O.

A prompt is ``waiting``, then ``undelivered`` until the agent surely has it, then ``unanswered`` until a whole turn has
followed it. An undelivered prompt is sent again with each launch, so a kill at any moment loses none.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from tideover.budgets import KIB
from tideover.records import Exchange, shortened

_TEXT_KEPT = 16 * KIB


class Queue(Struct, kw_only=True):
    """The saved part. Each number is a prompt's place in the log."""

    waiting: list[int] = []
    told: list[int] = []
    """From ``tideover tell``. These go with a tool's result, if one comes before the next launch."""
    heard: int = 0
    """How many messages have been taken from the ledger."""
    undelivered: list[int | str] = []
    """A text is a notice of ours."""
    unanswered: list[int] = []
    begun: list[int] = []
    open: list[int] = []
    """Those that the next answer is to."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """One line of the log: a prompt, or the latest answer to one."""

    number: int
    prompt: str | None = None
    answer: str | None = None


class Dialogue:
    def __init__(self, queue: Queue, prompts: Sequence[str], log: Iterable[Entry] = ()) -> None:
        self.queue = queue
        self.unsaved: list[Entry] = []
        self._prompts = dict(enumerate(prompts))
        self._answers: dict[int, str] = {}
        for entry in log:
            self._take(entry)

    @property
    def answer(self) -> str | None:
        """The latest."""
        return next((self._answers[each] for each in reversed(self.queue.begun) if each in self._answers), None)

    def text(self, item: int | str) -> str:
        return item if isinstance(item, str) else self._prompts[item]

    def entries(self) -> list[Entry]:
        return [Entry(number, prompt, self._answers.get(number)) for number, prompt in self._prompts.items()]

    def exchanges(self) -> list[Exchange]:
        pairs = ((self._prompts[number], self._answers.get(number)) for number in self.queue.begun)
        return [Exchange(_cut(prompt), answer and _cut(answer)) for prompt, answer in pairs]

    def unsent(self) -> list[str]:
        """What the user said after the task, and that no whole turn has followed."""
        queue = self.queue
        return [self._prompts[number] for number in (*queue.unanswered, *queue.told, *queue.waiting) if number]

    def add(self, text: str) -> int:
        number = max(self._prompts) + 1
        self._log(Entry(number, prompt=text))
        return number

    def begin(self, number: int, *, delivered: bool = False) -> None:
        queue = self.queue
        for line in (queue.waiting, queue.told):
            if number in line:
                line.remove(number)
        still_open = [each for each in queue.open if each not in self._answers]
        queue.open = [*still_open, number]
        queue.begun.append(number)
        queue.unanswered.append(number)
        if not delivered:
            queue.undelivered.append(number)

    def say(self, notice: str) -> None:
        if notice not in self.queue.undelivered:
            self.queue.undelivered.append(notice)

    def answered(self, text: str) -> None:
        for number in self.queue.open:
            self._log(Entry(number, answer=text))

    def take_back(self) -> bool:
        """Drop what the agent may never have had, but for the task. Return whether it now owes no answer."""
        queue = self.queue
        numbers = [each for each in queue.undelivered if isinstance(each, int) and each]
        queue.undelivered = [0] if 0 in queue.undelivered else []
        for line in (queue.begun, queue.open, queue.unanswered):
            line[:] = [each for each in line if each not in numbers]
        queue.waiting[:0] = numbers
        return bool(numbers) and not queue.open

    def _log(self, entry: Entry) -> None:
        self.unsaved.append(entry)
        self._take(entry)

    def _take(self, entry: Entry) -> None:
        if entry.prompt is not None:
            self._prompts[entry.number] = entry.prompt
        if entry.answer is not None:
            self._answers[entry.number] = entry.answer


def _cut(text: str) -> str:
    """At most ``_TEXT_KEPT`` bytes."""
    fits = text.encode(errors="replace")[: _TEXT_KEPT - len("…".encode())].decode(errors="ignore")
    return shortened(text, len(fits))
