import asyncio
import time

import pytest
from aiohttp import web

from tests.support.lab import CHAT, lab, sending, whole
from tests.support.virtual import virtual
from tideover.budgets import Budgets
from tideover.lease_messages import LeaseRequest


async def arriving(it, count, over):
    async def one(index):
        await asyncio.sleep(over * index / count)
        reply = await it.call()
        assert reply.body.endswith(b"data: [DONE]\n\n")
        return time.time()

    return await asyncio.gather(*map(one, range(count)))


def separate_ladder(outage):
    """The requests that one caller on its own sends into an outage, at the longest jitter."""
    at, sent = 0, 0
    while at < outage:
        sent += 1
        at += Budgets().rung(sent, jitter=1)
    return sent


@virtual
async def test_200_callers_in_a_30s_outage_share_one_probe():
    async with lab("outage:30s") as it:
        finished = await arriving(it, 200, over=1)
    began = it.provider.requests[0].at
    during = [request for request in it.provider.requests if request.at < began + 30]
    assert len(during) < 200 * separate_ladder(30) / 10
    assert len(it.provider.requests) == len(during) + 200
    assert max(finished) < began + 33


@virtual
async def test_callers_share_a_retry_after():
    async with lab("3xrate-limit:20s") as it:
        await arriving(it, 30, over=3)
    times = [request.at for request in it.provider.requests]
    assert times[3] - times[2] >= 19.99
    assert len(times) == 33


@virtual
async def test_one_callers_bad_request_holds_up_nobody():
    failures = []

    async def handler(request):
        if b"poison" in await request.read():
            failures.append(request)
            return web.Response(status=500, headers={"retry-after": "20"})
        return await sending(whole(CHAT, 1))(request)

    async with lab(handler=handler, lease_seconds=70) as it:
        poisoned = asyncio.create_task(it.call(poison=True))
        for _ in range(20):
            await asyncio.sleep(3)
            assert (await it.call()).seconds < 0.1
        await poisoned
    assert len(failures) == 4


@virtual
async def test_a_probe_that_thinks_for_long_still_lets_the_others_go():
    async with lab("outage:5s", "silence:200s") as it:
        start = time.time()
        finished = sorted(await arriving(it, 10, over=1))
    assert finished[-2] - start < 15


@pytest.mark.parametrize(("own_lease", "within"), [(False, 0.1), (True, 61)])
@virtual
async def test_several_bad_requests_of_one_lease_starve_nobody(own_lease, within):
    async def handler(request):
        if b"poison" in await request.read():
            return web.Response(status=429, headers={"retry-after": "60"})
        return await sending(whole(CHAT, 1))(request)

    async with lab(handler=handler, lease_seconds=200) as it:
        other = await it.proxy.lease_service.open(LeaseRequest(provider="lab"))
        poisoned = asyncio.gather(*(it.call(poison=True) for _ in range(3)))
        await asyncio.sleep(1)
        assert (await it.call(token=None if own_lease else other.token)).seconds < within
        await poisoned


@virtual
async def test_a_shared_retry_after_outlives_a_failure_that_has_none():
    async with lab("3xrate-limit:20s", "overload:2s") as it:
        await arriving(it, 4, over=0)
    assert it.provider.requests[4].at - it.provider.requests[0].at >= 19.99
