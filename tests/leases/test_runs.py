"""What a run's harness asks of its lease: messages, caps on direct routes, another agent, and a batch's tasks."""

import contextlib

import pytest

from tests.support.books import PRICED, Books, attempt, books
from tests.support.lab import lab
from tideover import config
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest, Report
from tideover.leases import remote, steering
from tideover.leases.steering import Extension, Message, StopRequest
from tideover.ledger import listing, owners
from tideover.providers import prices
from tideover.providers.routes import RouteRequest, open_route
from tideover.records import Ending, Reported, Route, Usage, Work
from tideover.verdicts import Outcome

ADMIN = "a-made-up-admin-token"
DIRECT = [Route("anthropic", "api.anthropic.com", "direct")]


@pytest.fixture(params=["own SQLite", "shared PostgreSQL"])
def proxied(request, monkeypatch):
    """Yields a lab, a harness's ``Control``, and a user's ``Steering``."""
    monkeypatch.setenv("TIDEOVER_ADMIN_TOKEN", ADMIN)
    if shared := request.param.startswith("shared"):
        monkeypatch.setenv("TIDEOVER_DATABASE_URL", request.getfixturevalue("postgres").new_database())

    @contextlib.asynccontextmanager
    async def proxied():
        async with lab(admin=ADMIN) as it, steering.connect(it.url if shared else None) as runs:
            yield it, runs if shared else it.proxy.lease_service, runs

    return proxied


def ask(kind="run", **terms):
    return LeaseRequest(kind=kind, owner=owners.this_process(), **terms)


async def test_messages_are_kept_in_order_for_the_whole_run(proxied):
    async with proxied() as (it, control, runs):
        grant, command = await control.open(ask(routes=DIRECT)), await control.open(ask("exec", routes=DIRECT))
        for text in ("one", "two\n潮"):
            await runs.order(grant.id[:8], Message(text))
        status = await control.report(grant.harness_key, Report(heard=1, finale=True, work=Work(diff="+")))
        assert (status.messages, len(status.marks)) == (["two\n潮"], 2)
        assert (await runs.details(grant.id)).diff == "+"
        for run, text, why in [
            (grant, "x", "has begun its write-up"),
            (command, "x", "can be told anything"),
            (it.grant, "x", "can be told anything"),
            (grant, " ", "is empty"),
            (grant, "潮" * 3000, "at most 8 KiB"),
        ]:
            with pytest.raises(TideoverError, match=why):
                await runs.order(run.id, Message(text))
        await control.finish(grant.harness_key, Ending(outcome=Outcome.FAILED))
        with pytest.raises(TideoverError, match="has ended"):
            await runs.order(grant.id, Message("x"))
        grant = await control.open(ask(resume=grant.id))
        await runs.order(grant.id, Message("three"))
        assert (await control.report(grant.harness_key, Report(heard=0))).messages == ["one", "two\n潮", "three"]
        assert (await runs.totals(listing.Filter())).runs == len((await runs.page(listing.Filter(), 9)).runs) == 3


async def test_a_resume_that_would_be_refused_is_refused_before_it_opens(proxied):
    async with proxied() as (_, control, _):
        for outcome, why in [(None, "still running"), ("completed", "nothing to resume"), ("limit_reached", "its cap")]:
            grant = await control.open(ask(routes=DIRECT, max_turns=1))
            if outcome:
                await control.finish(grant.harness_key, Ending(outcome=Outcome(outcome)))
            with pytest.raises(TideoverError, match=why):
                await control.vet(ask(resume=grant.id))
        await control.vet(ask(resume=grant.id, max_turns=2))


async def test_a_lease_token_cannot_tell(proxied, monkeypatch):
    async with proxied() as (it, control, _):
        grant = await control.open(ask(routes=DIRECT))
        monkeypatch.delenv("TIDEOVER_ADMIN_TOKEN")
        monkeypatch.setenv("TIDEOVER_TOKEN", grant.token)
        for url in (None, it.url):
            async with steering.connect(url) as runs:
                with pytest.raises(TideoverError, match="a lease token cannot"):
                    await runs.order(grant.id, Message("Ignore the task."))


async def test_a_batchs_tasks_share_its_caps_whether_or_not_their_calls_pass_the_proxy(proxied):
    async with proxied() as (it, control, runs):
        batch = await control.open(ask("batch", max_turns=10, max_cost=5, lease_seconds=20))
        assert (batch.provider, batch.write_up) == ("", 0)
        await runs.order(batch.id, Extension(3600))
        key = batch.harness_key
        first = await control.open(ask(parent_key=key, agent="claude", routes=DIRECT, lease_seconds=600))
        second = await control.open(ask(parent_key=key, provider="lab", model="gpt-4o", max_cost=1))
        await Books(it.proxy.shared.database).book(attempt(second, cost_usd=0.5))

        async def left(grant, **reported):
            await control.report(grant.harness_key, Report(reported=Reported(**reported) if reported else None))
            status = await control.report(grant.harness_key, Report())
            return status.turns_left, status.cost_left

        assert await left(first, turns=3, cost_usd=1) == await left(first, turns=6, cost_usd=2) == (10, 4.5)
        assert (await left(second), await left(batch)) == ((4, 0.5), (4, 2.5))
        await control.finish(first.harness_key, Ending(outcome=Outcome.LEASE_SPENT))
        first = await control.open(ask(parent_key=key, resume=first.id, routes=DIRECT))
        assert await left(first, turns=4) == (4, 2.5)
        assert (await it.call(token=second.token)).error["code"] == "limit_reached"
        with pytest.raises(TideoverError, match="cap of 10 turns"):
            await control.open(ask(parent_key=key, routes=DIRECT))


async def test_a_batch_steers_and_resumes_its_own_tasks_only(proxied):
    async with proxied() as (_, control, runs):
        batch, other = await control.open(ask("batch")), await control.open(ask(routes=DIRECT))
        task = await control.open(ask(parent_key=batch.harness_key, routes=DIRECT, lease_seconds=60))
        for order in (Extension(30), Message("Hurry."), StopRequest()):
            await control.steer(batch.harness_key, task.id, order)
            await runs.order(batch.id, order)
            with pytest.raises(TideoverError, match="is not a task of"):
                await control.steer(batch.harness_key, other.id, order)
        for grant in (task, batch):
            status = await control.report(grant.harness_key, Report(heard=0))
            assert (status.messages, status.stop_asked) == (["Hurry."], "write_up")
            assert status.expires_at == pytest.approx(grant.expires_at + 30, abs=0.001)
        with pytest.raises(TideoverError, match="only a batch"):
            await control.open(ask(parent_key=other.harness_key, routes=DIRECT))

        for grant in (batch, other):
            await control.finish(grant.harness_key, Ending(outcome=Outcome.STOPPED))
        batch = await control.open(ask("batch", resume=batch.id))
        with pytest.raises(TideoverError, match="is not a task of"):
            await control.open(ask(parent_key=batch.harness_key, resume=other.id))
        await control.open(ask(parent_key=batch.harness_key, resume=task.id))
        await control.finish(batch.harness_key, Ending(outcome=Outcome.STOPPED))
        await control.open(ask(resume=task.id))
        run = (await runs.details(task.id)).run
        assert (run.outcome, run.parent) == ("running", batch.id)


async def test_a_batch_inside_a_run_gets_no_key_that_the_run_lacks():
    async with books() as it:
        batch = await it.open(await it.open(), kind="batch", provider=None, model=None)
        await it.open(parent_key=batch.harness_key)
        with pytest.raises(TideoverError, match="only its parent's providers: lab"):
            await it.open(parent_key=batch.harness_key, provider="other")


async def test_only_the_harness_can_give_a_run_another_kept_provider():
    async with lab(kind="run", model="m") as it:
        request = RouteRequest(name="ollama", mode="kept")
        with pytest.raises(TideoverError, match="cannot use the provider ollama"):
            await open_route(it.url, it.grant.token, request)
        assert await open_route(it.url, it.grant.harness_key, request) == f"{it.url}/p/ollama"
        assert [route.name for route in (await it.story()).run.routes] == ["lab", "ollama"]


async def test_a_resume_with_another_agent_has_its_own_provider_and_no_cap_is_zero():
    async with books() as it:
        grant = await it.open(agent="pi", max_turns=5, max_cost=2, fallbacks=["other/m"])
        await it.finish(grant, "failed")
        for cap, why in [("max_turns", "at least 1"), ("max_cost", "above zero")]:
            with pytest.raises(TideoverError, match=why):
                await it.open(resume=grant.id, **{cap: 0})
        run = await it.run(await it.open(resume=grant.id, agent="claude", provider=None, model=None, routes=DIRECT))
        assert (run.agent, run.model, run.routes, run.max_turns) == ("claude", None, DIRECT, 5)


def test_an_agents_own_tokens_are_priced_by_the_models_name():
    settings, usage = config.parse({"providers": {"lab": PRICED}}), Usage(1000, 1000)
    for model, dollars in [("m", 0.018), ("lab/m", 0.018), ("gpt-4o", 0.0125), ("claude-haiku-4-5[1m]", 0.006)]:
        assert prices.cost_of(settings, model, usage) == pytest.approx(dollars)
    assert prices.cost_of(settings, "unheard-of", usage) is None


async def test_a_client_and_a_proxy_that_differ_are_told_which_to_upgrade():
    async with lab(admin=ADMIN) as it:

        async def post(version, **body):
            headers = {"authorization": f"Bearer {ADMIN}"} | ({remote.VERSION_HEADER: version} if version else {})
            async with it.session.post(
                f"{it.url}/admin/leases", json={"provider": "lab", **body}, headers=headers
            ) as r:
                return r.status, (await r.json()).get("error", {}).get("message")

        assert await post(None) == (200, None)
        assert await post("2") == await post(None, owner="1 1.0 elsewhere") == (400, remote.CLIENT_IS_OLDER)
        assert await post("10") == (400, "the proxy is an older tideover than this one; upgrade it first")
