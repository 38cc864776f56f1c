"""Extending, stopping and watching a run, on the ledger and through a shared proxy."""

import asyncio
import contextlib
import time

import pytest

from tests.support.books import Books, attempt, books
from tests.support.lab import lab
from tests.support.virtual import virtual
from tideover.budgets import DAY
from tideover.errors import TideoverError
from tideover.leases import steering
from tideover.leases.steering import Extension, StopRequest
from tideover.records import Stop
from tideover.verdicts import Cause, Outcome

ADMIN = "a-made-up-admin-token"


@pytest.fixture(params=["own SQLite", "shared PostgreSQL"])
def steered(request, monkeypatch):
    """Yields a lab, its books, and what the commands get from ``steering.connect``."""
    monkeypatch.setenv("TIDEOVER_ADMIN_TOKEN", ADMIN)
    if shared := request.param.startswith("shared"):
        monkeypatch.setenv("TIDEOVER_DATABASE_URL", request.getfixturevalue("postgres").new_database())

    @contextlib.asynccontextmanager
    async def steered(**terms):
        async with lab(admin=ADMIN, **terms) as it:
            async with steering.connect(it.url if shared else None) as runs:
                yield it, Books(it.proxy.shared.database), runs

    return steered


@virtual
async def test_an_extension_moves_the_tokens_expiry_and_tells_the_harness(steered):
    async with steered(kind="run", model="m", lease_seconds=100) as (it, ledger, runs):
        await ledger.mark(it.grant, "lease", 0, 100)
        before = await ledger.report(it.grant)
        assert (await runs.order(it.grant.id[:6], Extension(3600))).lease_seconds == 3700
        after = await ledger.report(it.grant)
        assert (after.expires_at - before.expires_at, after.loop_ends_at - before.loop_ends_at) == (3600, 3600)
        assert [mark.label for mark in after.marks] == ["the lease is extended by 1h, to 1h1m"]
        assert (await runs.details(None)).marks[0].ended_at == after.expires_at
        await asyncio.sleep(3600)
        assert (await it.call()).status == 200
        await asyncio.sleep(100)
        assert (await it.call()).error["code"] == "lease_spent"


@virtual
async def test_an_extension_is_refused_where_it_cannot_work(steered):
    async with steered() as (_, ledger, runs):
        in_finale, ended, stopping, capped, parent = [await ledger.open(lease_seconds=1200) for _ in range(5)]
        child = await ledger.open(parent, lease_seconds=1000)
        await ledger.report(in_finale, finale=True)
        await ledger.finish(ended)
        await runs.order(stopping.id, StopRequest())
        await ledger.report(capped, stop=Stop(Outcome.LIMIT_REACHED, Cause.LIMIT_REACHED, ""))
        for prefix, seconds, why in [
            (in_finale.id, 1, "has begun its write-up"),
            (ended.id, 1, r"has ended \(completed\)"),
            (stopping.id, 1, "was asked to stop"),
            (capped.id, 1, "reached its cap"),
            (child.id, 21, "at most 20s more; extend that run first"),
            (parent.id, 7 * DAY, "at most 7 days"),
            (parent.id, -5, "longer than zero"),
            ("zz", 1, "no run's id begins with 'zz'"),
            (" ", 1, "the run's id is empty"),
            ("../x?", 1, "no run's id begins"),
        ]:
            with pytest.raises(TideoverError, match=why):
                await runs.order(prefix, Extension(seconds))
        await runs.order(parent.id, Extension(60))
        assert (await runs.order(child.id, Extension(79))).lease_seconds == 1079


@virtual
async def test_a_lease_token_cannot_extend(steered, monkeypatch):
    async with steered() as (it, ledger, _):
        monkeypatch.delenv("TIDEOVER_ADMIN_TOKEN")
        monkeypatch.setenv("TIDEOVER_TOKEN", it.grant.token)
        for url in (None, it.url):
            async with steering.connect(url) as runs:
                with pytest.raises(TideoverError, match="a lease token cannot extend"):
                    await runs.order(it.grant.id, Extension(60))
        assert (await ledger.run(it.grant)).lease_seconds == it.grant.lease_seconds


@virtual
async def test_a_stop_lets_the_write_up_through_unless_it_is_now(steered):
    async with steered() as (it, ledger, runs):
        grant = await ledger.open()
        assert (await runs.order(grant.id, StopRequest())).outcome == "running"
        assert (await ledger.report(grant, finale=True)).stop_asked == "write_up"
        assert (await it.call(token=grant.token)).status == 200
        await runs.order(grant.id, StopRequest(now=True))
        await runs.order(grant.id, StopRequest())
        status = await ledger.report(grant)
        assert (status.stop_asked, len(status.marks), (await it.call(token=grant.token)).status) == ("now", 2, 400)

        assert (await runs.order(it.grant.id, StopRequest())).outcome == "stopped"  # it has no harness to end it
        await ledger.finish(grant, "stopped")
        status = await ledger.report(await ledger.open(resume=grant.id))
        assert (status.stop_asked, status.refusal) == (None, None)


@virtual
async def test_a_watcher_gets_the_latest_running_run_and_only_what_is_new(steered):
    async with steered() as (_, ledger, runs):
        running = await ledger.open()
        await ledger.book(
            attempt(running, 1, 0, 5), attempt(running, 2, 10, 60), attempt(running, 3, 70, 99, open=True)
        )
        await ledger.mark(running, "tool", 5, 10)
        await ledger.mark(running, "tool", 60, None)
        await asyncio.sleep(100)
        await ledger.finish(await ledger.open())
        news = await runs.details(None, since=time.time() - 50)
    assert (news.run.id, news.run.turns, len(news.marks)) == (running.id, 3, 1)
    assert ([each.turn for each in news.bookings], [each.turn for each in news.in_flight]) == ([2], [3])


async def test_a_run_is_told_of_others_in_its_folder_but_not_of_its_own_ancestors():
    async with books() as it:
        first, ended = await it.open(directory="/a"), await it.open(directory="/a")
        await it.finish(ended)
        await it.open(directory="/b")
        await it.open(directory="/a", owner="1 1.0 elsewhere")
        child = await it.open(first, directory="/a")
        assert (first.others, child.others) == ([], [])
        assert (await it.open(directory="/a")).others == [first.id, child.id]
