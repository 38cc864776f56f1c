"""One random run on virtual time: the real conductor, judge, lease client, turn machine, driver and ledger.

Only the two ends are stand-ins: the ``agent`` and the ``provider``.
"""

import asyncio
import contextlib
import random
import signal
import time
from unittest import mock

from tests.simulation.agent import Agent
from tests.simulation.provider import Provider
from tideover import config as settings
from tideover.ledger import history
from tideover.ledger.database import open_ledger
from tideover.records import LeaseRequest
from tideover.relay.server import Proxy
from tideover.run.closing import Closing
from tideover.run.conductor import Conductor
from tideover.run.lease_client import LeaseClient
from tideover.run.listener import ProgressListener
from tideover.run.recovery import Recovery
from tideover.run.stop_signal import StopSignal
from tideover.wires import WIRES

CONFIG = settings.parse(
    {
        "providers": {"lab": {"base_url": "http://127.0.0.1", "models": {"m": {"price": {"input": 3, "output": 15}}}}},
        "budgets": {
            "hedge_after": "2s",
            "upstream_idle": "4s",
            "progress_idle": "9s",
            "ladder": ["500ms", "2s", "5s"],
            "max_discards": 5,
        },
    }
)


@contextlib.asynccontextmanager
async def proxy():
    """A proxy with no sockets. The harness does not poll the ledger or the clocks, for speed."""
    with (
        mock.patch.multiple("tideover.run.lease_client", VERDICT_POLL=0.5, SYNC=10**6),
        mock.patch("tideover.deadline._CLOCK_CHECK", 10**6),
    ):
        async with open_ledger() as database:
            made = Proxy(CONFIG, database)
            await made.shared.upstream.close()
            books = asyncio.create_task(made.shared.books.run())
            try:
                yield made
            finally:
                books.cancel()
                await asyncio.wait([books])


class World:
    """A run, and all that its two ends saw. ``scale`` multiplies the length of its task and of its lease."""

    def __init__(self, seed, proxy, scale=1):
        self.proxy, self.signalled_at = proxy, None
        self.chance = chance = random.Random(seed)
        random.seed(seed)
        wire, steps = chance.choice(list(WIRES)), chance.choice([0, 1, 2, 3, 4, 12])
        self.provider = Provider(wire, chance, steps=steps * scale, fault_rate=chance.choice([0, 0.1, 0.3, 0.6, 0.95]))
        self.requests = self.provider.requests
        self.terms = LeaseRequest(
            kind="run",
            provider="lab",
            model="m",
            lease_seconds=chance.choice([8, 16, 40, 200]) * scale,
            delivery=chance.choice(["hold", "live"]),
            max_turns=chance.choice([None, None, None, 2 * scale]),
            max_cost=chance.choice([0.007 * scale, 100]) if chance.random() < 0.3 / scale**0.5 else None,
        )

    async def play(self):
        shared, service, halt, chance = self.proxy.shared, self.proxy.lease_service, StopSignal(), self.chance
        shared.upstream, self.began = self.provider, time.time()
        self.grant = await service.open(self.terms)
        self.agent = Agent(shared, self.grant, self.provider, chance)
        self.loop_end = self.began + self.grant.lease_seconds - self.grant.write_up
        # Whole and half seconds, so that a signal often lands on the very instant of something else.
        delay = chance.randint(0, 24) / 2 if chance.random() < 0.2 else 10**6
        timer = asyncio.get_running_loop().call_later(delay, self._signal, halt)
        async with LeaseClient(service, self.grant, halt, ProgressListener()).following() as lease:
            recovery = Recovery(self.agent, lease, halt, name="pi", tags_calls=True)
            prompts = ["task", *["more"] * chance.randint(0, 1)]
            ending = await Conductor(self.agent, recovery, lease, halt, prompts).conduct()
            timer.cancel()
            self.record = await Closing(lease, halt, self.terms, None).close(ending, self.agent.close)
        self.ended = time.time()
        self.booked = (await shared.database.read(history.details, self.grant.id, self.ended)).bookings
        self.attempts = list(filter(self._was_sent, self.booked))
        await asyncio.sleep(1)

    def _was_sent(self, attempt):
        """An attempt can be ended in the very instant in which it begins, before its request has gone."""
        if attempt.elapsed_seconds or attempt.status is not None:
            return True
        return any(abs(request.at - attempt.started_at) < 1e-4 for request in self.provider.by_call[attempt.call])

    def _signal(self, halt):
        self.signalled_at = time.time()
        halt.on_signal(signal.SIGTERM)
