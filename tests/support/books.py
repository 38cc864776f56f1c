"""A real ledger and lease service with no proxy. Attempts are written by hand, in seconds from the lease's start."""

import contextlib
import time
import uuid

from tideover import config
from tideover.lease_messages import LeaseRequest, Report
from tideover.leases.service import LeaseService
from tideover.leases.steering import LedgerSteering
from tideover.ledger import bookings, history, leases, owners, secrets
from tideover.ledger.database import open_ledger
from tideover.records import Booking, Ending, Mark
from tideover.verdicts import Cause, Outcome

PRICED = {"base_url": "http://127.0.0.1:9/v1", "models": {"m": {"price": {"input": 3, "output": 15}}}}
CONFIG = config.parse({"providers": {"lab": PRICED, "other": PRICED}})


def start_of(grant):
    return grant.expires_at - grant.lease_seconds


def attempt(grant, turn=1, start=0, end=0, cause=None, **fields):
    same = {"id": uuid.uuid4().hex, "provider": "lab", "model": "m", "wire": "openai-chat", "open": False}
    return Booking(
        **same | fields,
        run_id=grant.id,
        turn=turn,
        started_at=start_of(grant) + start,
        elapsed_seconds=end - start,
        cause=cause and Cause(cause),
    )


class Books:
    def __init__(self, database):
        self.database = database
        self.service = LeaseService(CONFIG, database)
        self.steering = LedgerSteering(database)

    async def open(self, inside=None, **terms):
        """By default, a run whose harness is this process."""
        parent = inside and await self.database.read(leases.by_token, secrets.digest(inside.token))
        usual = {"kind": "run", "provider": "lab", "model": "m", "owner": owners.this_process()}
        return await self.service.open(LeaseRequest(**usual | terms), parent)

    async def book(self, *attempts):
        await self.database.write(bookings.save, list(map(bookings.to_row, attempts)))

    async def mark(self, grant, kind, start, end):
        at = start_of(grant)
        await self.report(
            grant,
            marks=[Mark(id=uuid.uuid4().hex, kind=kind, label="", started_at=at + start, ended_at=end and at + end)],
        )

    async def report(self, grant, **news):
        return await self.service.report(grant.harness_key, Report(**news))

    async def finish(self, grant, outcome="completed", **ending):
        return await self.service.finish(grant.harness_key, Ending(outcome=Outcome(outcome), **ending))

    async def details(self, grant):
        return await self.database.read(history.details, grant.id, time.time())

    async def run(self, grant):
        return (await self.details(grant)).run


@contextlib.asynccontextmanager
async def books():
    async with open_ledger() as database:
        yield Books(database)
