"""What a cap counts, with attempts written by hand. tests/relay/test_caps.py has the same through a proxy."""

import asyncio
import time

import pytest

from tests.support.books import attempt, books
from tests.support.virtual import virtual
from tideover.leases import caps
from tideover.ledger import secrets
from tideover.records import Stop

both = pytest.mark.usefixtures("either_ledger")


async def reserve(it, grant, usd=0.1, optional=False, **fields):
    booking = attempt(grant, open=True, reserved_usd=usd, **fields)
    return await it.database.write(caps.reserve, booking, time.time(), optional)


async def call(it, grant, cost):
    """Return whether one whole turn was let through."""
    admission = await it.database.write(caps.admit, secrets.digest(grant.token), True, time.time())
    if isinstance(admission, Stop):
        return False
    name = f"{grant.id}-{admission.turn}"
    if admission.cost_capped and await reserve(it, grant, cost, id=name) is not True:
        return False
    await it.book(attempt(grant, admission.turn, id=name, cost_usd=cost))
    return True


@both
@pytest.mark.parametrize("how", ["a minute passes", "the run is resumed"])
@virtual
async def test_an_attempt_whose_proxy_was_killed_counts_its_estimate(how):
    async with books() as it:
        grant = await it.open(max_cost=1)
        await it.database.write(caps.admit, secrets.digest(grant.token), True, time.time())
        # Its replica's clock is behind, so it seems to begin before its lease.
        assert await reserve(it, grant, 5, estimated_cost_usd=1.5, start=-3, end=-3) is True
        assert await reserve(it, grant) is False
        await asyncio.sleep(61 if how == "a minute passes" else 1)
        if how == "the run is resumed":
            await it.finish(grant, "lost")
            grant = await it.open(resume=grant.id)
        assert (await reserve(it, grant, turn=2)).message == "The lease's cap of $1 is reached."
        await it.report(grant)
        assert (await it.run(grant)).total_cost_usd == 1.5


@both
@virtual
async def test_a_hedge_that_finds_no_room_stops_nothing():
    async with books() as it:
        grant = await it.open(max_cost=1)
        assert [await reserve(it, grant, 0.6, optional=hedge) for hedge in (False, True, True)] == [True, True, False]
        await it.book(attempt(grant, 2, cost_usd=1))
        assert await reserve(it, grant, optional=True) is False
        assert (await it.report(grant)).refusal is None


@both
@pytest.mark.parametrize("cap", [{"max_turns": 1}, {"max_cost": 0.5}, {"max_turns": 1, "max_cost": 0.5}], ids=str)
@virtual
async def test_a_tree_of_runs_shares_three_turns_of_write_up_and_one_is_kept_for_its_root(cap):
    async with books() as it:
        root = await it.open(**cap)
        children = [await it.open(root) for _ in range(3)]
        children += [await it.open(child) for child in children[:2]]
        assert await call(it, root, 1)
        passed = []
        for grant in [*children, root]:
            await it.report(grant, finale=True)
            passed.append(sum([await call(it, grant, 1) for _ in range(4)]))
    assert passed == [2, 0, 0, 0, 0, 1]


@virtual
async def test_within_the_caps_every_child_has_its_own_write_up():
    async with books() as it:
        root = await it.open(max_turns=100, max_cost=100)
        for _ in range(3):
            await it.report(child := await it.open(root), finale=True)
            assert [await call(it, child, 1) for _ in range(4)] == [True, True, True, False]


@both
@virtual
async def test_an_attempt_that_is_written_again_or_resumed_is_counted_once():
    async with books() as it:
        grant = await it.open(max_cost=1)
        paid = attempt(grant, cost_usd=0.6)
        for _ in range(3):
            await it.book(paid)
            assert await reserve(it, grant, 0) is True
        await it.finish(grant, "failed")
        grant = await it.open(resume=grant.id)
        assert [await call(it, grant, 0.4) for _ in range(3)] == [True, False, False]
        assert (await it.report(grant)).refused_calls == 2


@virtual
async def test_the_work_of_a_cap_check_does_not_grow_with_the_attempts():
    def steps_of_a_check(connection, grant):
        steps, sqlite = [], connection.connection.driver_connection
        sqlite.set_progress_handler(lambda: steps.append(1), 1)
        assert caps.reserve(connection, attempt(grant, open=True, reserved_usd=0), time.time()) is True
        sqlite.set_progress_handler(None, 1)
        return len(steps)

    async with books() as it:
        steps = []
        for count in (10, 5000):
            child = await it.open(await it.open(max_cost=1000))
            await it.book(*(attempt(child, turn, cost_usd=0.001) for turn in range(count)))
            for _ in range(3):  # they are tallied in batches
                await reserve(it, child)
            steps.append(await it.database.write(steps_of_a_check, child))
    assert steps[1] < 1.2 * steps[0]
