"""Consoles that never read markup, since much of what they print comes from outside."""

import os

from rich.console import Console

from tideover.verdicts import Outcome

STYLES = {Outcome.COMPLETED: "green", Outcome.RUNNING: "cyan", Outcome.FAILED: "red", Outcome.LOST: "red"}


class _Remarks(Console):
    """Standard error can go away, with a closed terminal or a ``tee`` that died. A run must still end in order."""

    def on_broken_pipe(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    return (_Remarks if stderr else Console)(stderr=stderr, markup=False, emoji=False, highlight=False)


def style_of(outcome: Outcome) -> str:
    return STYLES.get(outcome, "yellow")
