"""What a run reports of its work, its waits and its agent's own use, and how it is found again."""

import errno
import os
import socket
import time

import psutil
import pytest
from sqlalchemy import func, select

from tests.support.books import attempt, books, start_of
from tests.support.virtual import virtual
from tideover import config
from tideover.ledger import deferred, history, leases, listing, pruning, schema
from tideover.records import LOST, Change, Check, Ending, Exchange, Reported, Session, Work
from tideover.verdicts import Outcome

both = pytest.mark.usefixtures("either_ledger")
CHANGE = Change("tides.py", "modified", 2, 1)
DEAD = "1 1.0 elsewhere"


@both
async def test_each_field_of_the_work_replaces_the_last_and_outlasts_a_resume_but_not_a_prune():
    async with books() as it:
        grant = await it.open(agent="claude")
        sessions = [Session("claude", "first"), Session("codex", "a usage limit")]
        await it.report(grant, work=Work(changes=[CHANGE], diff="+a\0", sessions=sessions, guard="landlock"))
        await it.report(grant, work=Work(changes=[], exchanges=[Exchange("Do it.", f"Use {grant.token}")]))
        await it.report(grant, work=Work(check=Check("make", passed=False, rounds=1)))
        running = await it.details(grant)
        assert (running.run.changes, running.run.agent, running.diff) == ([], "codex", "+a\0")
        assert (running.run.exchanges[0].answer, running.run.check.rounds) == ("Use [redacted]", 1)

        ended = await it.finish(grant, "needs_review", work=Work(changes=[CHANGE]), check=Check("x", True, 9))
        assert (ended.changes, ended.check.command) == ([CHANGE], "make")
        page = await it.steering.page(listing.Filter(outcome=Outcome.NEEDS_REVIEW), 5)
        assert [run.changes for run in page.runs] == [[CHANGE]]
        resumed = await it.open(resume=grant.id)
        assert ((await it.run(resumed)).changes, (await it.run(resumed)).guard) == ([CHANGE], "landlock")

        await it.finish(resumed)
        assert await it.database.write(pruning.delete, grant.id, time.time(), time.time() + 1)
        assert await it.database.read(lambda c: c.scalar(select(func.count()).select_from(schema.work))) == 0


@both
async def test_a_long_list_comes_back_whole_at_any_length():
    async with books() as it:
        grant = await it.open()
        for count in (9, 10, 11, 120, 20, 3, 0):
            exchanges = [Exchange(f"Step {number}.", "Done.") for number in range(count)]
            await it.report(grant, work=Work(exchanges=exchanges))
            assert (await it.run(grant)).exchanges == exchanges


@virtual
async def test_a_running_run_says_until_when_it_waits():
    async with books() as it:
        direct, proxied = await it.open(), await it.open()
        await it.mark(direct, "wait", 0, 900)
        await it.report(direct, reported=Reported(turns=2, retries=3, lost_seconds=60))
        await it.book(attempt(proxied, 1, 0, 0, "rate_limited", wait_seconds=600))
        assert ((await it.run(direct)).waiting_until, (await it.run(direct)).retries) == (start_of(direct) + 900, 3)
        assert (await it.run(proxied)).waiting_until == start_of(proxied) + 600
        await it.book(attempt(proxied, 2, 0.001, 0.001))
        assert (await it.run(proxied)).waiting_until is None
        ended = await it.finish(direct, "stopped")
        assert (ended.waiting_until, ended.lost_seconds) == (None, round(60 + ended.elapsed_seconds, 3))
        assert (await it.steering.totals(listing.Filter())).unpriced == 2


@both
async def test_what_is_only_reserved_is_in_no_total_of_a_running_or_lost_run():
    async with books() as it:
        parent = await it.open()
        for grant in (parent, await it.open(parent)):
            await it.book(attempt(grant, 1, cost_usd=0.25), attempt(grant, 2, open=True, estimated_cost_usd=1.5))
        assert (await it.run(parent)).total_cost_usd == 0.5
        alone = await it.open()
        await it.book(attempt(alone, 1, cost_usd=0.25), attempt(alone, 2, open=True, estimated_cost_usd=1.5))
        assert (await it.finish(alone, "lost")).total_cost_usd == 0.25


@both
async def test_with_no_id_the_latest_run_of_this_repository_comes_first(tmp_path):
    root = tmp_path.resolve() / "ti%es"
    (root / ".git").mkdir(parents=True)
    async with books() as it:
        ours = await it.open(directory="/worktrees/a", origin=str(root / "src"))
        await it.open(directory=f"{root}-fork")
        latest = await it.open(directory=str(tmp_path.resolve() / "tides"))
        for folder, found in [(root / "docs", ours), (root, ours), (tmp_path / "other", latest), (None, latest)]:
            assert (await it.database.read(leases.by_prefix, None, folder)).id == found.id
            assert await it.database.read(history.latest_running, time.time(), folder) == found.id


async def test_changes_that_are_out_of_date_are_unknown_until_a_later_ending_brings_them():
    async with books() as it:
        grant = await it.open()
        await it.report(grant, work=Work(changes=[], diff="old"))
        await it.finish(grant, "stopped", work=Work(changes_known=False))
        assert ((await it.run(grant)).changes, (await it.details(grant)).diff) == (None, None)
        login = "sk-ant-oat01-" + "made_up-" * 4
        run = await it.finish(grant, "lost", salvage="a-ref", work=Work(changes=[CHANGE], diff=f"+{login}\n"))
        assert (run.outcome, run.salvage, run.changes) == ("stopped", "a-ref", [CHANGE])
        assert (await it.details(grant)).diff == "+[redacted]\n"


async def test_the_lost_runs_of_this_host_are_found_at_once_after_a_reboot(monkeypatch):
    async with books() as it:
        killed, alive, ended = await it.open(), await it.open(), await it.open()
        contained = await it.open(owner=f"1 5@another-boot {socket.gethostname()}/1")
        for grant in (killed, await it.open(owner=DEAD), await it.open(kind="exec"), await it.open(alive)):
            await it.finish(grant, "lost")
        await it.finish(ended, "stopped")

        async def found(later=0):
            return [run.id for run in await it.database.read(history.resumable, time.time() + later)]

        wait = await it.database.read(history.undecided_for, time.time())
        assert (await found(), await found(wait + 1)) == ([killed.id], [killed.id, contained.id])
        assert await found(killed.lease_seconds) == []
        monkeypatch.setattr(psutil, "boot_time", time.time)
        assert await found() == [killed.id, contained.id]
        assert await it.database.read(history.undecided_for, time.time()) == 0


@pytest.mark.parametrize("size", [10, 1_000_000])
async def test_an_ending_outlives_a_full_disk_and_a_later_word_that_the_run_was_lost(monkeypatch, size):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with books() as it:
        grant = await it.open()
        deferred.reserve(grant.harness_key)
        done = Work(changes=[CHANGE], diff="+" * size)
        with monkeypatch.context() as patch:
            patch.setattr(deferred, "write_atomic", full)
            deferred.defer(grant.id, grant.harness_key, Ending(outcome=Outcome.COMPLETED, answer="Done.", work=done))
        deferred.defer(grant.id, grant.harness_key, Ending.of(LOST))
        await it.finish(grant, "lost")
    async with books() as it:
        run = await it.run(grant)
    assert (run.outcome, run.error, run.answer, run.changes) == ("completed", None, "Done.", [CHANGE])
    assert list((config.home() / "endings").iterdir()) == []
