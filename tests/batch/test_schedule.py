"""Which task is next, and for how long."""

import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tideover.batch.schedule import SHORTEST_LATER_TURN, Start, Wait, Waiting, choose, reserve_for

HOUR = 3600
NEEDS = st.lists(st.floats(1, 10 * HOUR) | st.just(math.inf), min_size=1, max_size=30)


def night(needs, jobs, deadline, limit=(0, 0)):
    """Play a batch whose tasks need so much work, with no model to be had during ``limit``. Gives every turn."""
    needs, waiting = list(needs), {number: Waiting(number) for number in range(len(needs))}
    now, busy, turns, reserve = 0, [], [], reserve_for(len(needs), jobs, deadline)
    while True:
        known = [replace(task, not_before=limit[1] if now >= limit[0] else 0) for task in waiting.values()]
        step = choose(known, now=now, deadline=deadline, jobs=jobs, reserve=reserve) if len(busy) < jobs else None
        if isinstance(step, Start):
            task, cut = waiting.pop(step.number), limit[0] - now if now < limit[0] < limit[1] else math.inf
            worked = min(needs[task.number], step.seconds, cut)
            peers = 1 + sum(other.turns == task.turns for other in waiting.values())
            turns.append((task, now, step.seconds, peers))
            needs[task.number] -= worked
            after = replace(task, used=task.used + worked) if worked == cut else Waiting(task.number, task.turns + 1)
            busy.append((limit[0] if worked == cut else now + worked, task.number, after))
        elif busy:
            now, number, after = busy.pop(busy.index(min(busy)))
            waiting |= {number: after} if needs[number] > 0 else {}
        elif isinstance(step, Wait):
            now = step.until
        else:
            return turns, now, needs


@settings(max_examples=150)
@given(NEEDS, st.integers(1, 4), st.floats(HOUR, 12 * HOUR))
def test_no_task_is_starved_and_none_overruns(needs, jobs, deadline):
    turns, end, undone = night(needs, jobs, deadline)
    first = [(task.number, seconds) for task, _, seconds, _ in turns if not task.turns]
    assert [number for number, _ in first] == list(range(len(needs)))
    assert min(seconds for _, seconds in first) >= deadline / math.ceil(len(needs) / jobs) / 2 - 1e-6
    for _, at, seconds, peers in turns:
        assert at + seconds <= deadline + 1e-6
        assert seconds <= max(2 * (deadline - at) * jobs / peers, SHORTEST_LATER_TURN) + 1e-6
    assert not any(undone) or deadline - end < SHORTEST_LATER_TURN


@settings(max_examples=150)
@given(NEEDS, st.integers(1, 4), st.floats(1, 4 * HOUR), st.floats(1, 3 * HOUR))
def test_a_usage_limit_starves_no_task(needs, jobs, begins, lasts):
    turns, _, _ = night(needs, jobs, 8 * HOUR, (begins, begins + lasts))
    assert {task.number for task, *_ in turns} == set(range(len(needs)))
    assert all(at + seconds <= 8 * HOUR + 1e-6 and not begins <= at < begins + lasts for _, at, seconds, _ in turns)


def test_a_wait_for_a_limit_is_nobodys_share():
    turns, _, _ = night([math.inf] * 4, 1, 10 * HOUR, (HOUR, 3 * HOUR))
    hours = [(task.number, at / HOUR, seconds / HOUR) for task, at, seconds, _ in turns]
    assert hours[:2] == [(0, 0, 5), (0, 3, 2.25)]


def test_a_task_whose_agents_are_limited_for_the_whole_night_holds_up_no_other():
    waiting = [Waiting(1, not_before=9 * HOUR), Waiting(2)]
    assert choose(waiting, now=0, deadline=8 * HOUR, jobs=1, reserve=HOUR) == Start(2, 8 * HOUR)
