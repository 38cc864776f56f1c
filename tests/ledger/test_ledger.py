"""The ledger, on SQLite and on a real PostgreSQL."""

import asyncio
import contextlib
import json
import sqlite3
import time
from pathlib import Path

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tests.support.lab import CHAT, lab, whole
from tests.support.machine import until
from tideover import config
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest, Report
from tideover.ledger import bookings, history, migrations, schema
from tideover.ledger.database import Database, _url, open_ledger
from tideover.providers import prices
from tideover.providers.routes import configured
from tideover.records import Booking, Ending, Mark, Usage
from tideover.telemetry.observers import Observer
from tideover.verdicts import Outcome
from tideover.wires.billing import Charge

FIXTURES = Path(__file__).with_name("fixtures")
RENAMED = {"estimate_usd": "estimated_cost_usd"}  # the dumps of 0001 have the name that this field had then
both = pytest.mark.usefixtures("either_ledger")


def differences(connection):
    return compare_metadata(MigrationContext.configure(connection), schema.metadata), migrations.revision(connection)


@both
async def test_the_migrations_lead_to_todays_schema():
    with contextlib.closing(Database(_url())) as database:
        await database.write(migrations.upgrade)
        assert await database.read(differences) == ([], schema.REVISION)


@both
async def test_processes_that_start_together_migrate_once():
    async def start():
        async with open_ledger() as database:
            return await database.read(differences)

    assert await asyncio.gather(*(start() for _ in range(6))) == [([], schema.REVISION)] * 6


@both
async def test_a_ledger_from_a_later_version_is_left_alone():
    async with open_ledger() as database:
        await database.write(
            lambda connection: connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        )
    with pytest.raises(TideoverError, match="format 9999, which is newer"):
        async with open_ledger():
            pass


@pytest.mark.parametrize("dump", sorted(FIXTURES.glob("*.sql")), ids=lambda path: path.stem)
async def test_a_ledger_from_each_release_opens_whole(dump):
    config.home().mkdir()
    with contextlib.closing(sqlite3.connect(config.home() / "ledger.db")) as connection:
        connection.executescript(dump.read_text())
    expected = json.loads(dump.with_suffix(".json").read_text())
    async with open_ledger() as database:
        assert await database.read(differences) == ([], schema.REVISION)
        assert len(await database.read(history.latest, time.time(), None)) == len(expected)
        for then in expected:
            now = json.loads(msgspec.json.encode(await database.read(history.details, then["run"]["id"], time.time())))
            assert holds(now, then)


def holds(now, then):
    """Later versions may add fields, but lose none."""
    if isinstance(then, dict):
        return all(holds(now[RENAMED.get(key, key)], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_there_is_a_fixture_of_todays_format():
    assert (FIXTURES / f"{schema.REVISION}.sql").exists()


@both
async def test_an_attempt_written_twice_is_booked_once_and_never_reopened():
    async with lab() as it:
        same = {"id": "a", "run_id": it.grant.id, "turn": 1, "provider": "lab", "model": "m", "wire": CHAT}
        opened = Booking(**same, started_at=time.time())
        closed = Booking(**same, started_at=opened.started_at, open=False, usage=Usage(5, None), silences=[(0, 2.5)])
        for booking, seen in [(opened, []), (closed, [closed]), (closed, [closed]), (opened, [closed])]:
            await it.proxy.shared.database.write(bookings.save, [bookings.to_row(booking)])
            assert await it.attempts() == seen


@both
async def test_any_text_can_be_stored():
    odd = "nul\0 '; DROP TABLE runs; -- %s 😀"
    async with lab(title=odd) as it:
        key = it.grant.harness_key
        await it.proxy.lease_service.report(key, Report(marks=[Mark(id="m", kind="tool", label=odd, started_at=1)]))
        await it.call(model=odd)
        await it.proxy.lease_service.finish(key, Ending(outcome=Outcome.COMPLETED, answer=odd))
        story = await it.story()
        for prefix in ("%", "_", odd):
            with pytest.raises(TideoverError, match="no run's id begins"):
                await it.story(prefix)
    assert (story.run.answer, len(story.bookings)) == (odd, 1)
    assert story.run.title == story.marks[0].label == odd.replace("\0", "\N{REPLACEMENT CHARACTER}")


@both
async def test_of_many_resumes_at_once_one_wins_and_the_old_secrets_die():
    async with lab(kind="run", model="m") as it:
        lease_service = it.proxy.lease_service
        await lease_service.finish(it.grant.harness_key, Ending(outcome=Outcome.FAILED))
        tries = await asyncio.gather(
            *(lease_service.open(LeaseRequest(resume=it.grant.id)) for _ in range(6)), return_exceptions=True
        )
        [won] = [result for result in tries if not isinstance(result, TideoverError)]
        assert ((await it.call()).status, (await it.call(token=won.token)).status) == (401, 200)
        with pytest.raises(TideoverError, match="no longer holds its run"):
            await lease_service.finish(it.grant.harness_key, Ending(outcome=Outcome.COMPLETED))


@both
async def test_a_harness_on_another_machine_is_lost_when_its_heartbeat_stops():
    async with lab(owner="1 1.0 elsewhere") as it:
        for later, outcome in [(50, "running"), (70, "lost")]:
            story = await it.proxy.shared.database.read(history.details, None, time.time() + later)
            assert story.run.outcome == outcome


async def test_a_locked_ledger_stalls_no_stream_and_the_user_is_told(caplog, monkeypatch):
    monkeypatch.setattr("tideover.ledger.database.LEDGER_WAIT", 1)
    async with lab("eof:300ms", budgets={"ladder": ["10ms"]}) as it:
        call = asyncio.create_task(it.call())
        await until(lambda: it.provider.requests)
        with contextlib.closing(sqlite3.connect(config.home() / "ledger.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            assert (await call).body == whole(CHAT, 2)
            assert (await it.call()).status == 503
            await until(lambda: "are booked when it is back" in caplog.text)
        assert await it.causes() == ["truncated", None]


def test_where_a_price_comes_from():
    priced = {"models": {"gpt-4o": {"price": {"input": 1, "output": 2, "cache_write": 4}}}}
    settings = config.parse({"providers": {"lab": {"base_url": "http://127.0.0.1", **priced}}})
    usage = Usage(1_000_000, 1_000_000, 200_000, 100_000)
    assert prices.cost(configured(settings, "lab"), "gpt-4o", usage) == pytest.approx(0.7 + 2 + 0.2 + 0.4)
    assert prices.cost(configured(settings, "openai"), "gpt-4o", Usage(1000, 1000)) == pytest.approx(0.0125)
    assert prices.cost(configured(settings, "openai"), "gpt-4o", Usage(0, 1000, 1000)) == pytest.approx(0.01125)
    assert prices.cost(configured(settings, "lab"), "unheard-of", usage) is None
    assert prices.cost(configured(settings, "ollama"), "gpt-4o", usage) is None

    stated = Booking(id="a", run_id="r", turn=1, provider="lab", model="gpt-4o", wire=CHAT, started_at=0, cost_usd=0.0)
    stated = prices.settle(stated, prices.Bill(configured(settings, "lab"), [Charge(usage)], usage))
    assert (stated.cost_usd, stated.estimated_cost_usd) == (0, None)


@both
async def test_neither_a_deleted_run_nor_broken_telemetry_stops_the_booking():
    class Broken(Observer):
        def attempt(self, booking):
            raise BrokenPipeError

    async with lab(observers=[Broken()]) as it:
        deleted = await it.proxy.lease_service.open(LeaseRequest(provider="lab"))
        await it.call(token=deleted.token)
        deletion = schema.runs.delete().where(schema.runs.c.id == deleted.id)
        await it.proxy.shared.database.write(lambda connection: connection.execute(deletion))
        await it.call()
        assert await it.causes() == [None]
