"""Reads a final answer for signs that the task is not done."""

import re

from tideover.agents.events import Answered
from tideover.run import notices
from tideover.run.diagnosis import Diagnosis
from tideover.run.remedies import Trouble
from tideover.verdicts import Cause

MAX_QUESTIONS = 3
"""So many get a reply, if the model calls tools between them but changes no file."""
_FENCED = re.compile(r"^\s*(```|~~~).*?^\s*\1", re.MULTILINE | re.DOTALL)
_BLOCKED = re.compile(r"(?:^[ \t#*_`>-]*|[.!] +[*_`]*)BLOCKED[*_`]*:[*_`]*\s*(.*)", re.MULTILINE)
_QUESTION = re.compile(r"(?<![:=] )[?？؟]\W*(\(?y(es)?/no?\)?\W*)?$", re.IGNORECASE)
_LIST_ITEM = re.compile(r"\s*([-*•]|\w[.)])\s")
_PERSON = re.compile(r"\b(you|I|we|which)\b", re.IGNORECASE)
_END_READ = 300


def poor(answer: Answered) -> Diagnosis:
    """For an answer that is empty or cut short."""
    words = "hit its output limit" if answer.cut_short else "was empty"
    return Diagnosis(
        trouble=Trouble.POOR_ANSWER,
        cause=Cause.AGENT_FAILED,
        message=f"The model's turn {words} 3 times in a row.",
        words=f"the model's turn {words}",
        notice=notices.CUT_SHORT if answer.cut_short else notices.EMPTY,
        answer=answer.text or None,
    )


def blocked_on(answer: str) -> str | None:
    """The reason after ``BLOCKED:``, which the model was told to give if it cannot go on."""
    found = _BLOCKED.search(_FENCED.sub("", answer))
    return found and (found[1].strip() or "it gave no reason")


def question_in(answer: str) -> str | None:
    """The question that the answer ends on, perhaps with a list of choices after it."""
    lines = [line.strip()[-_END_READ:] for line in _FENCED.sub("code.", answer).splitlines() if line.strip()]
    if lines and _QUESTION.search(lines[-1]) and not lines[-1].endswith(("`", "`.")):
        return lines[-1]
    before_choices = next((line for line in reversed(lines) if not _LIST_ITEM.match(line)), "")
    is_heading = before_choices.startswith("#") or before_choices is (lines or [""])[-1]
    asks = not is_heading and _QUESTION.search(before_choices) and _PERSON.search(before_choices)
    return before_choices if asks else None
