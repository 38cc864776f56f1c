"""The order in which tools and checks are shown."""

import asyncio
import math

import pytest

from tests.support.virtual import virtual
from tideover.budgets import SYNC
from tideover.run.timeline import Timeline


@pytest.mark.parametrize("kinds", [["tool"], ["check", "note"]])
@pytest.mark.parametrize("turn_is_booked", [True, False])
@virtual
async def test_a_tool_or_check_is_shown_when_its_turn_is_booked_or_soon_in_any_case(kinds, turn_is_booked):
    marks = Timeline(skew=0)
    added = [marks.add(kind, "make test") for kind in kinds]
    assert marks.take_unshown(hold_tools_after=0) == []
    if not turn_is_booked:
        await asyncio.sleep(SYNC)
    assert marks.take_unshown(hold_tools_after=math.inf if turn_is_booked else 0) == added


def test_a_note_alone_is_shown_at_once():
    marks = Timeline(skew=0)
    note = marks.add("note", "the hook is off")
    assert marks.take_unshown(hold_tools_after=0) == [note]
