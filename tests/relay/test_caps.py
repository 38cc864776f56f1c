"""Caps and child leases, on both databases."""

import asyncio
import math
import time

import pytest

from tests.support.lab import CALL_COST, CHAT, MESSAGES, lab, sending
from tests.support.virtual import virtual
from tideover.errors import TideoverError
from tideover.faults.sockets import reset
from tideover.lease_messages import LeaseRequest, Report
from tideover.leases import caps
from tideover.ledger import leases, secrets
from tideover.records import Ending
from tideover.verdicts import Outcome

pytestmark = pytest.mark.usefixtures("either_ledger")


async def carve(it, token=None, **terms):
    parent = await it.proxy.shared.database.read(leases.by_token, secrets.digest(token or it.grant.token))
    return await it.proxy.lease_service.open(LeaseRequest(**terms), parent)


async def test_the_turn_cap_is_exact_under_concurrent_calls_and_retries_are_free():
    async with lab("3xeof", max_turns=7, budgets={"ladder": ["10ms"]}) as it:
        replies = await asyncio.gather(*(it.call() for _ in range(30)))
        assert sorted(reply.status for reply in replies) == [200] * 7 + [400] * 23
        assert len(it.provider.requests) == 7 + 3
        assert {attempt.turn for attempt in await it.attempts()} == set(range(1, 8))


async def test_the_cost_cap_lets_no_more_through_than_one_at_a_time_would():
    async with lab("20xok:50ms", max_cost=0.01) as it:
        replies = await asyncio.gather(*(it.call() for _ in range(20)))
    assert len(it.provider.requests) == math.ceil(0.01 / CALL_COST)
    assert {reply.error["code"] for reply in replies if reply.status != 200} == {"limit_reached"}


@virtual
async def test_calls_far_from_the_cost_cap_run_side_by_side():
    async with lab("5xok:10s", max_cost=100) as it:
        replies = await asyncio.gather(*(it.call() for _ in range(5)))
    assert max(reply.seconds for reply in replies) < 11


@virtual
async def test_the_cost_cap_counts_an_estimate_for_output_without_usage():
    async with lab("19xeof", max_cost=0.001) as it:
        assert (await it.call()).error["code"] == "limit_reached"
        attempts = await it.attempts()
    assert sum(a.estimated_cost_usd for a in attempts[:-1]) < 0.001 <= sum(a.estimated_cost_usd for a in attempts)


async def test_a_cost_cap_is_refused_for_a_model_with_no_price():
    async with lab(max_cost=1) as it:
        assert "needs a price for lab/unheard-of" in (await it.call(model="unheard-of")).error["message"]
        with pytest.raises(TideoverError, match="needs a price"):
            await it.proxy.lease_service.open(LeaseRequest(provider="lab", model="unheard-of", max_cost=1))
        assert it.provider.requests == []
        assert [(a.cause, a.status, a.cost_usd) for a in await it.attempts()] == [("rejected", None, None)]


@virtual
async def test_the_caps_let_three_turns_of_finale_through():
    async with lab(kind="run", model="m", max_turns=1, max_cost=0.0001) as it:
        statuses = [(await it.call()).status for _ in range(2)]
        for _ in range(4):
            await it.proxy.lease_service.report(it.grant.harness_key, Report(finale=True))
            statuses.append((await it.call()).status)
    assert statuses == [200, 400, 200, 200, 200, 400]


@pytest.mark.parametrize("cap", [{"max_turns": 3}, {"max_cost": 2.5 * CALL_COST}], ids=str)
@virtual
async def test_descendants_spend_their_ancestors_caps(cap):
    async with lab(**cap) as it:
        child = await carve(it, max_turns=100)
        grandchild = await carve(it, child.token)
        tokens = [grandchild.token, it.grant.token, child.token] * 2
        assert [(await it.call(token=token)).status for token in tokens] == [200] * 3 + [400] * 3


@virtual
async def test_a_child_gets_no_more_than_is_left_of_its_parents_loop():
    async with lab(kind="run", model="m", lease_seconds=1200, others={"other": {"base_url": "http://127.0.0.1"}}) as it:
        assert (await carve(it, lease_seconds=90)).lease_seconds == 90
        assert (await carve(it, lease_seconds=9000)).lease_seconds == pytest.approx(1200 - 180)
        with pytest.raises(TideoverError, match="only its parent's providers"):
            await carve(it, provider="other")
        await asyncio.sleep(1200 - 180 - 59)
        with pytest.raises(TideoverError, match="child_floor"):
            await carve(it)


@virtual
async def test_a_child_and_its_calls_end_with_its_parent():
    async with lab("hang") as it:
        child = await carve(it)
        call = asyncio.create_task(it.call(token=child.token))
        await asyncio.sleep(1)
        await it.proxy.lease_service.finish(it.grant.harness_key, Ending(outcome=Outcome.COMPLETED))
        ended = time.time()
        assert (await call).error["code"] == "lease_spent"
        assert time.time() - ended < 2
        assert [(run.id, run.outcome) for run in (await it.story()).children] == [(child.id, "stopped")]


@pytest.mark.parametrize("cap", [{"max_turns": 1}, {"max_cost": CALL_COST}], ids=str)
@virtual
async def test_no_child_is_carved_past_a_cap(cap):
    async with lab(**cap) as it:
        await it.call()
        await it.story()
        with pytest.raises(TideoverError, match="is reached"):
            await carve(it, kind="run", model="m")


def _cut(request):
    reset(request.transport)


@pytest.mark.parametrize(
    ("wire", "stream", "pieces"),
    [
        (MESSAGES, True, [b'data: {"type":"message_start","message":{"usage":{"input_tokens":150000}}}\n\n']),
        (
            CHAT,
            True,
            [b'data: {"choices":[{"delta":{"content":"a"}}],"usage":{"prompt_tokens":0,"completion_tokens":0}}\n\n'],
        ),
        (CHAT, False, [b'{"choices":[{"message":{"content":"half', 0.1, _cut]),
    ],
    ids=["input-only", "zero-usage", "half-a-body"],
)
@virtual
async def test_the_cost_cap_counts_every_attempt_that_was_paid_for(wire, stream, pieces):
    async with lab(handler=sending(*pieces), max_cost=0.00001) as it:
        assert (await it.call(wire, stream=stream)).error["code"] == "limit_reached"
        [attempt] = await it.attempts()
    assert attempt.cost_usd is None


@virtual
async def test_a_reservation_that_lands_after_its_caller_gave_up_is_withdrawn(monkeypatch):
    async with lab(max_cost=0.01) as it:
        database = it.proxy.shared.database
        write = database.write

        async def slow_to_say(work, *arguments):
            result = await write(work, *arguments)
            await asyncio.sleep(2 * (work is caps.reserve))
            return result

        monkeypatch.setattr(database, "write", slow_to_say)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.call(), 1)
        assert (await it.call()).seconds < 5
        await asyncio.sleep(100)
        assert await it.causes() == [None]
