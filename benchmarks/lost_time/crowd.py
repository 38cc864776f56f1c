"""Many callers wait out an outage. How soon is the last one through, and how many calls are refused on the way?"""

import asyncio
import time
from dataclasses import dataclass

import uvloop

from tests.support import virtual
from tests.support.lab import KEY, lab
from tideover.faults import script
from tideover.faults.model import ANSWER
from tideover.faults.provider import ScriptedProvider
from tideover.lease_messages import LeaseRequest

CALLERS, OUTAGE, ARRIVALS = 200, 45, 5
LIMITS = {"takes 20 a second": 20, "has no limit": None}


@dataclass
class Recovery:
    last_through: float
    """Seconds from the outage's end."""
    refused: int
    """Calls that got a 429."""
    first_burst: int
    """Calls in the busiest 250 ms after the outage."""


async def _recover(provider, per_second, call):
    """``call(number)`` returns once that caller has its whole answer."""

    async def caller(number):
        await asyncio.sleep(ARRIVALS * number / CALLERS)
        await call(number)
        return time.time()

    provider.requests.clear()
    provider.per_second = per_second
    provider.faults.extend(script.parse(f"outage:{OUTAGE}s"))
    through = await asyncio.gather(*map(caller, range(CALLERS)))
    back_at = provider.requests[0].at + OUTAGE
    since = [request.at for request in provider.requests if request.at >= back_at]
    burst = max(sum(start <= at < start + 0.25 for at in since) for start in since)
    return Recovery(max(through) - back_at, len(since) - CALLERS, burst)


async def behind_tideover(per_second):
    """Each caller has a lease of its own, under which the provider has answered once."""
    async with lab() as it:
        grants = [await it.proxy.lease_service.open(LeaseRequest(provider="lab")) for _ in range(CALLERS)]

        async def call(number):
            reply = await it.call(token=grants[number].token)
            assert (reply.status, reply.body.count(b"data: [DONE]")) == (200, 1), reply

        await asyncio.gather(*map(call, range(CALLERS)))
        return await _recover(it.provider, per_second, call)


async def sdk_alone(per_second):
    """The official SDK with its own backoff, and as many retries as it needs."""
    import openai

    provider = ScriptedProvider()
    async with (
        provider.listening() as port,
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=1000) as client,
    ):

        async def call(_):
            stream = await client.chat.completions.create(model="m", messages=[], stream=True)
            pieces = [choice.delta.content or "" async for chunk in stream for choice in chunk.choices]
            assert "".join(pieces) == ANSWER

        await call(0)
        return await _recover(provider, per_second, call)


def after_an_outage(options, results):
    ways = {"tideover": behind_tideover} | ({} if options.quick else {"The openai SDK alone": sdk_alone})
    run = virtual.run if options.quick else uvloop.run
    seen = {(limit, name): run(way(LIMITS[limit])) for limit in LIMITS for name, way in ways.items()}
    rows = [[*key, f"{each.last_through:.1f} s", each.refused, each.first_burst] for key, each in seen.items()]
    results.table(["The provider", "Callers use", "Last one through", "Refused", "Most calls in 250 ms"], rows)
    limited, unlimited = (seen[limit, "tideover"] for limit in LIMITS)
    subject = f"{CALLERS} callers after an outage"
    results.figure(f"{subject}, at 20 a second: last one through", limited.last_through, at_most=20, unit="s")
    results.figure(f"{subject}, at 20 a second: refused", limited.refused, at_most=100)
    results.figure(f"{subject}, with no limit: last one through", unlimited.last_through, at_most=5, unit="s")
