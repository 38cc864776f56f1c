"""Consoles that never read markup, since much of what they print comes from outside."""

from rich.console import Console

from tideover.verdicts import Outcome

STYLES = {Outcome.COMPLETED: "green", Outcome.RUNNING: "cyan", Outcome.FAILED: "red", Outcome.LOST: "red"}


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def style_of(outcome: Outcome) -> str:
    return STYLES.get(outcome, "yellow")
