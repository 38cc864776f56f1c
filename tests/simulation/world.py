"""One random run on virtual time: the run's machine, driver and finish, the lease client, the proxy and the ledger.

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
from tideover.lease_messages import LeaseRequest
from tideover.ledger import history
from tideover.ledger.database import open_ledger
from tideover.relay.server import Proxy
from tideover.run.driver import Driver
from tideover.run.events import Checkpointed
from tideover.run.finish import Closing, Finisher, finish
from tideover.run.lease_client import LeaseClient
from tideover.run.listener import ProgressListener
from tideover.run.machine import Machine
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.run.terms import Terms, Traits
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
        mock.patch("tideover.deadline.CLOCK_CHECK", 10**6),
        mock.patch("tideover.run.driver.CLOCK_CHECK", 10**6),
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


class NoFiles:
    """The surroundings of a run that has an agent and nothing else."""

    def __init__(self, agent):
        self._agent = agent
        self.save = self.started = self.has_child_run = lambda: False
        self.blank = str

    async def session(self, _name, emit):
        self._agent.emit = emit
        return self._agent

    async def checkpoint(self, _reason, _by):
        return Checkpointed(None, None)

    async def fingerprint(self):
        return None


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
            store = Store.new(RunSpec(directory=None, prompts=["task", *["more"] * chance.randint(0, 1)]))
            traits = Traits(title="pi", direct=False, tags_calls=True, reports_deltas=True)
            terms = Terms(spec=store.spec, agents={"pi": traits}, budgets=CONFIG.budgets, write_up=self.grant.write_up)
            driver = Driver(Machine(terms, store.state, store.dialogue), NoFiles(self.agent), lease, halt)
            ending = await driver.drive()
            timer.cancel()
            finisher = Finisher(
                deadline=lease.deadline,
                stop_signal=halt,
                listener=ProgressListener(),
                end_processes=lambda _: driver.close(),
                book=lambda ending: lease.finish(ending, 0),
                let_go=None,
            )
            closing = Closing(run_id=self.grant.id, request=self.terms, grant=self.grant)
            self.record = await finish(closing, None, ending, finisher)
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
