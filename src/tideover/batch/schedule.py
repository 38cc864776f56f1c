"""Decides which task is next, and for how long. No I/O: the time and the tasks' standing go in.

A task may take twice its even share of the time that is left, but must leave each task behind it a reserve: half the
even share that it had at the start. Twice the share alone would leave nothing for the last task. Once every task has
had a turn, those that ran out of time share the rest by the same rule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tideover.budgets import MINUTE, SECOND

SHORTEST_TURN = SECOND
SHORTEST_LATER_TURN = MINUTE
"""Less is not worth the start of an agent that has already run out of time once, unless all turns are short."""


@dataclass(frozen=True)
class Waiting:
    """A task that is neither finished nor at work."""

    number: int
    turns: int = 0
    """How often it has run out of time."""
    used: float = 0
    """The time that it worked in a turn which a usage limit cut short."""
    not_before: float = 0
    """When the first of its agents is free of a usage limit."""


@dataclass(frozen=True)
class Start:
    number: int
    seconds: float


@dataclass(frozen=True)
class Wait:
    until: float


def reserve_for(tasks: int, jobs: int, seconds: float) -> float:
    return seconds / math.ceil(max(tasks, 1) / jobs) / 2


def choose(
    waiting: Sequence[Waiting], *, now: float, deadline: float, jobs: int, reserve: float
) -> Start | Wait | None:
    """What one free job does next. ``None`` if no task can start before the deadline."""
    shortest = [SHORTEST_TURN, max(SHORTEST_TURN, min(SHORTEST_LATER_TURN, reserve))]
    able = [task for task in waiting if deadline - max(now, task.not_before) >= shortest[task.turns > 0]]
    if not able:
        return None
    task = min(able, key=lambda task: (task.turns, task.number))
    if task.not_before > now:
        return Wait(task.not_before)
    left, rounds = deadline - now, math.ceil(sum(other.turns == task.turns for other in able) / jobs)
    reserve = min(reserve, left / rounds)
    share = min(2 * left / rounds, left - (rounds - 1) * reserve)
    return Start(task.number, max(share - task.used, reserve, shortest[task.turns > 0]))
