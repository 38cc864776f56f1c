"""The record's totals: time lost, retries, faults survived and cost."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.books import attempt, books, start_of
from tests.support.virtual import virtual
from tideover.errors import TideoverError
from tideover.ledger import losses
from tideover.records import Booking, Reported, Route, Usage
from tideover.verdicts import Cause

both = pytest.mark.usefixtures("either_ledger")
DIRECT = [Route("anthropic", "api.anthropic.com", "direct")]

# Each attempt is (turn, start, end, cause, planned wait). The run ends at 100 s. Then: lost, survived, failed turns.
CASES = {
    "no fault": ([(1, 0, 9, None, None), (2, 20, 30, None, None)], (0, 0, 0)),
    "a cut and its wait": ([(1, 0, 9, "truncated", 2), (1, 11, 30, None, None)], (11, 1, 0)),
    "a wait that an outage made longer": ([(1, 0, 1, "overloaded", 2), (1, 40, 50, None, None)], (40, 1, 0)),
    "a hedge that won": ([(1, 0, 70, "superseded", None), (1, 60, 70, None, None)], (60, 1, 0)),
    "a hedge that lost": ([(1, 0, 90, None, None), (1, 60, 65, "superseded", None)], (0, 0, 0)),
    "both of a hedged pair fail": (
        [(1, 0, 70, "stalled", None), (1, 60, 75, "truncated", 5), (1, 80, 90, None, None)],
        (80, 2, 0),
    ),
    "two turns fail side by side": (
        [(1, 0, 9, "truncated", 1), (2, 5, 14, "truncated", 1), (1, 10, 20, None, None), (2, 15, 20, None, None)],
        (15, 2, 0),
    ),
    "a wait that the ending cut short": ([(1, 91, 92, "rate_limited", 600)], (9, 0, 0)),
    "a wait whose client called anew": ([(1, 0, 1, "overloaded", 30), (2, 4, 9, None, None)], (4, 1, 0)),
    "a whole answer that never arrived": ([(1, 0, 5, None, None), (1, 7, 9, None, None)], (7, 0, 0)),
    "a turn that the lease's end cut": ([(1, 50, 100, "lease_spent", None)], (0, 0, 0)),
    "a refusal": ([(1, 0, 2, "unauthorized", None)], (2, 0, 1)),
}


@both
@virtual
async def test_the_time_lost_is_the_time_that_was_spent():
    async with books() as it:
        for name, (rows, expected) in CASES.items():
            grant, numbers = await it.open(), {}
            for turn, start, end, cause, wait in rows:
                numbers[turn] = numbers.get(turn, 0) + 1
                await it.book(attempt(grant, turn, start, end, cause, wait_seconds=wait, number=numbers[turn]))
            await asyncio.sleep(100)
            await it.finish(grant, "stopped")
            await asyncio.sleep(1000)
            run = await it.run(grant)
            assert (run.lost_seconds, run.faults_survived, run.failed_turns) == expected, name


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9), st.integers(0, 9), st.sampled_from([None, *Cause]))))
def test_the_causes_of_retries_add_up_to_the_retries(rows):
    same = {"run_id": "r", "provider": "p", "model": "m", "wire": "w", "id": "", "open": False}
    attempts = [
        Booking(**same, turn=t, started_at=at, elapsed_seconds=took, cause=cause) for t, at, took, cause in rows
    ]
    assert losses.retry_causes(attempts).total() == len(attempts) - len({each.turn for each in attempts})


@virtual
async def test_no_wait_or_tool_lasts_into_the_time_between_a_kill_and_a_resume():
    async with books() as it:
        grant = await it.open(owner="1 1.0 elsewhere")
        await it.book(failed := attempt(grant, 1, 0, 1, "rate_limited", wait_seconds=600))
        await asyncio.sleep(9)
        await it.mark(grant, "tool", 5, None)
        await it.mark(grant, "wait", 6, 606)
        await asyncio.sleep(300)
        for resumed in (False, True):
            if resumed:
                await it.open(resume=grant.id)
                await asyncio.sleep(50)
            details = await it.details(grant)
            assert (details.waited, details.run.lost_seconds) == ({failed.id: 8}, 9)
            assert [mark.ended_at - start_of(grant) for mark in details.marks] == [9, 9]


@both
@virtual
async def test_a_direct_run_counts_its_harnesss_waits_and_its_agents_report_across_a_resume():
    async with books() as it:
        grant = await it.open(provider=None, model=None, routes=DIRECT, agent="claude")
        await it.mark(grant, "wait", 10, 18)
        await it.mark(grant, "tool", 20, 21)
        await it.mark(grant, "wait", 30, 630)
        await it.report(grant, reported=Reported(turns=1, cost_usd=0.1), notes=["Said once.", "Said once."])
        await asyncio.sleep(40)
        for _ in range(2):
            first = await it.finish(grant, "stopped", reported=Reported(turns=3, usage=Usage(10, 5), cost_usd=0.5))
        again = await it.open(resume=grant.id, routes=DIRECT)
        second = await it.finish(again, reported=Reported(turns=2, usage=Usage(1, 1, 1), cost_usd=0.25))
    assert (grant.provider, first.provider, first.routes, first.notes) == ("", "anthropic", DIRECT, ["Said once."])
    assert (first.lost_seconds, first.faults_survived, first.turns, first.retries) == (18, 1, 3, 0)
    assert (second.agent, second.turns, second.usage, second.total_cost_usd) == ("claude", 5, Usage(11, 6, 1), 0.75)


@both
@virtual
async def test_the_total_cost_has_descendants_and_estimates():
    async with books() as it:
        parent = await it.open()
        child = await it.open(parent)
        grandchild = await it.open(child)
        assert (await it.run(parent)).total_cost_usd is None
        await it.book(
            attempt(parent, cost_usd=1),
            attempt(parent, 2, cause="truncated", estimated_cost_usd=0.5),
            attempt(child, cost_usd=2),
            attempt(grandchild, cause="truncated", estimated_cost_usd=4),
        )
        runs = [await it.run(each) for each in (parent, child, grandchild)]
    assert [(run.cost_usd, run.total_cost_usd) for run in runs] == [(1, 7.5), (2, 6), (None, 4)]


@virtual
async def test_both_attempts_of_a_hedged_turn_are_in_flight_until_their_proxy_goes_quiet():
    async with books() as it:
        grant = await it.open()
        await asyncio.sleep(70)
        await it.book(attempt(grant, 1, 0, 65, open=True), attempt(grant, 1, 60, 65, open=True, number=2))
        details = await it.details(grant)
        assert ([each.elapsed_seconds for each in details.in_flight], details.bookings) == ([70, 10], [])
        await asyncio.sleep(70)
        details = await it.details(grant)
        assert ([each.cause for each in details.bookings], details.in_flight) == (["disconnected"] * 2, [])


@both
async def test_the_record_names_each_route_once_and_a_route_cannot_pass_by_a_cap_or_a_parent():
    async with books() as it:
        grant, relayed = await it.open(), Route("mine", "example.com", "relayed")
        for route in (relayed, relayed, Route("lab", "127.0.0.1", "kept")):
            await it.service.add_route(grant.id, route)
        assert (await it.run(grant)).routes == [Route("lab", "127.0.0.1:9", "kept"), relayed]

        capped = await it.open(max_turns=5)
        child = await it.open(capped, kind="exec")
        for refused in (
            it.open(kind="exec", routes=DIRECT, max_cost=1),
            it.open(capped, kind="exec", routes=DIRECT),
            it.service.add_route(child.id, DIRECT[0]),
        ):
            with pytest.raises(TideoverError, match="a cap cannot be enforced"):
                await refused
        other = Route("other", "127.0.0.1:9", "kept")
        for refused in (it.open(capped, routes=[other]), it.service.add_route(child.id, other)):
            with pytest.raises(TideoverError, match="only its parent's providers"):
                await refused


async def test_a_long_title_is_cut_at_a_word_and_marked():
    async with books() as it:
        title = (await it.run(await it.open(title="Fix it.\n" + "tides " * 50))).title
    assert (title[:14], title[-7:], len(title) <= 200) == ("Fix it.\ntides ", " tides…", True)
