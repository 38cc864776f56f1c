import asyncio
import contextlib
import json

import aiohttp
import psycopg
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.fleet.conftest import READ_TIMEOUT
from tests.support.lab import CHAT, KEY, lab, serving, whole
from tests.support.machine import COUNT, until
from tests.support.marks import slow
from tests.support.virtual import virtual
from tideover.budgets import parse_duration
from tideover.errors import TideoverError
from tideover.faults.model import ANSWER, runs
from tideover.providers.routes import RouteRequest, open_route
from tideover.relay.server import Proxy


@contextlib.asynccontextmanager
async def provider_that_waits(machine, *bodies, **budgets):
    """Yields the requests so far and an event. The nth request gets the nth body, once the event is set."""
    requests, go = [], asyncio.Event()

    async def handler(request):
        body = bodies[len(requests)]
        requests.append(await request.read())
        await go.wait()
        return web.Response(body=body, content_type="text/event-stream")

    async with serving(handler) as port:
        machine.configure(port, **budgets)
        yield requests, go


@pytest.mark.parametrize("delivery", ["hold", slow("live")])
async def test_pi_survives_nginxs_timeout_and_the_death_of_its_replica(fleet, machine, delivery):
    async def second_turn_is_booked():
        details = await fleet.admin("/harness/details")
        return [attempt["turn"] for attempt in details["in_flight"]] == [2]

    async with machine.provider("silence:6s", "hang", model=runs(COUNT), hedge_after="off") as provider:
        await fleet.start()
        with fleet.nginx(read_timeout="5s") as nginx:
            nothing = {"LAB_KEY": None, "TIDEOVER_CONFIG": None}  # no key, no config and no database
            options = ["-m", "lab/m", "--delivery", delivery, "--proxy", f"http://127.0.0.1:{nginx.port}", "--json"]
            admin = {"TIDEOVER_ADMIN_TOKEN": fleet.env["TIDEOVER_ADMIN_TOKEN"]}
            running = await machine.start("run", "Do it.", *options, env=nothing | admin)
            await until(lambda: len(provider.requests) == 2)
            await asyncio.sleep(0.5)  # A keepalive is then due, after which nginx cannot try the other replica.
            while not await second_turn_is_booked() or len(carriers := await fleet.carriers()) > 1:
                await asyncio.sleep(0.05)
            carriers[0].process.kill()
            done = await running.done()
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 1)
    assert [(a["turn"], a["cause"]) for a in done.record["attempts"]] == [(1, None), (2, "disconnected"), (2, None)]
    assert provider.requests[1].raw == provider.requests[2].raw
    assert not (machine.root / "state/ledger.db").exists()


async def test_a_long_call_that_does_not_stream_is_made_once_behind_nginx(fleet, machine):
    """A second here stands for a minute."""
    async with machine.provider("silence:2s") as provider:
        await fleet.start()
        lease = await fleet.lease()
        with fleet.nginx(read_timeout=f"{parse_duration(READ_TIMEOUT, '') / 60:.0f}s") as nginx:
            reply = await fleet.client.call(url=f"http://127.0.0.1:{nginx.port}", token=lease["token"], stream=False)
    assert (reply.status, reply.seconds > 2, len(provider.requests)) == (200, True, 1)


async def test_60_calls_over_two_replicas_reach_the_provider_25_times(fleet, machine):
    async with machine.provider("25xok:200ms") as provider:
        await fleet.start()
        lease = await fleet.lease("--max-turns", "25")
        replies = await asyncio.gather(*(fleet.call(lease, number % 2) for number in range(60)))
    assert sorted(reply.status for reply in replies) == [200] * 25 + [400] * 35
    assert len(provider.requests) == 25


async def test_a_revocation_ends_the_calls_on_every_replica(fleet, machine):
    async with machine.provider("2xhang", hedge_after="off") as provider:
        await fleet.start()
        lease = await fleet.lease()
        calls = asyncio.gather(fleet.call(lease, 0), fleet.call(lease, 1))
        await until(lambda: len(provider.requests) == 2)
        assert [listed["id"] for listed in await fleet.admin("/admin/leases")] == [lease["id"]]
        await fleet.admin(f"/admin/leases/{lease['id']}", "DELETE")
        assert [reply.error["code"] for reply in await calls] == ["lease_spent"] * 2
        assert ((await fleet.call(lease, 1)).status, await fleet.admin("/admin/leases")) == (400, [])


@virtual
async def test_a_revocation_reaches_another_replica_within_2s():
    async with lab("hang") as it:
        call = asyncio.create_task(it.call())
        await until(lambda: it.provider.requests)
        other = Proxy(it.proxy.shared.config, it.proxy.shared.database)
        await other.lease_service.revoke(it.grant.id)
        async with asyncio.timeout(2):
            assert (await call).error["code"] == "lease_spent"


async def test_sigterm_refuses_new_calls_and_lets_those_in_flight_finish(fleet, machine):
    async with provider_that_waits(machine, whole(CHAT, 1), drain="10m") as (requests, go):
        await fleet.start(1)
        [replica], lease = fleet.replicas, await fleet.lease()
        finishing = asyncio.create_task(fleet.call(lease))
        await until(lambda: requests)
        replica.process.terminate()
        await replica.says("draining")
        assert (await fleet.health(), (await fleet.call(lease)).status) == (503, 503)
        go.set()
        assert ((await finishing).body, (await replica.done()).status) == (whole(CHAT, 1), 0)
    assert (await machine.tideover("show", "--json", env=fleet.env)).causes == [None]


async def test_a_call_that_outlasts_the_drain_is_cut_and_booked(fleet, machine):
    async with machine.provider("hang", drain="200ms") as provider:
        await fleet.start(1)
        [replica], lease = fleet.replicas, await fleet.lease()
        hanging = asyncio.create_task(fleet.call(lease))
        await until(lambda: provider.requests)
        replica.process.terminate()
        assert ((await hanging).error["code"], (await replica.done()).status) == ("disconnected", 0)
    assert (await machine.tideover("show", "--json", env=fleet.env)).causes == ["disconnected"]


async def test_while_the_database_is_away_calls_finish_and_new_ones_are_refused(fleet, machine, postgres):
    cut = b"".join(whole(CHAT, 1).splitlines(keepends=True)[:4])
    async with provider_that_waits(machine, cut, whole(CHAT, 2), hedge_after="off") as (requests, go):
        await fleet.start(1)
        [replica], lease = fleet.replicas, await fleet.lease()
        in_flight = asyncio.create_task(fleet.call(lease))
        await until(lambda: requests)
        await asyncio.to_thread(postgres.stop)
        try:
            refused = await fleet.call(lease)
            assert await fleet.health() == 503
            go.set()
            assert (await in_flight).body == whole(CHAT, 2)
            await replica.says("are booked when it is back")
        finally:
            await asyncio.to_thread(postgres.start)
        assert (refused.status, refused.headers["retry-after"], len(requests)) == (503, "1", 2)
        await replica.says("The ledger is back")
        record = f"/admin/runs/{lease['id']}"
        while await fleet.health() != 200 or len(attempts := (await fleet.admin(record))["attempts"]) < 2:
            await asyncio.sleep(0.05)
    assert [attempt["cause"] for attempt in attempts] == ["truncated", None]


async def test_a_lease_token_carves_a_child_over_http_and_opens_nothing_else(fleet, machine):
    async with machine.provider():
        await fleet.start(1)
        lease = await fleet.lease("--lease", "10m", "--max-turns", "1")
        elsewhere = RouteRequest(name="mine", mode="relayed", base_url=fleet.urls[0])
        with pytest.raises(TideoverError, match="only the providers in its own config"):
            await open_route(fleet.urls[0], lease["token"], elsewhere)
        call = """curl -sf -H "x-api-key: $OPENAI_API_KEY" -d '{}' $OPENAI_BASE_URL/chat/completions"""
        env = {"TIDEOVER_TOKEN": lease["token"], "LAB_KEY": None}
        assert (await machine.tideover("exec", "--proxy", fleet.urls[0], "sh", "-c", call, env=env)).status == 0
        assert (await fleet.call(lease)).error["code"] == "limit_reached"
    child, _ = await fleet.admin("/admin/runs")
    assert (child["parent"], child["outcome"], child["lease_seconds"] < 600) == (lease["id"], "completed", True)
    for path in ("/metrics", "/runs", f"/runs/{lease['id']}", "/admin/runs", f"/admin/runs/{lease['id']}"):
        async with fleet.session.get(
            fleet.urls[0] + path, headers={"authorization": f"Bearer {lease['token']}"}
        ) as answer:
            assert answer.status == 401
    browser = {"authorization": aiohttp.encode_basic_auth("any", fleet.env["TIDEOVER_ADMIN_TOKEN"])}
    async with fleet.session.get(fleet.urls[0], headers=browser) as page:
        assert f'href="runs/{child["id"]}"' in await page.text()
    async with fleet.session.post(f"{fleet.urls[0]}/admin/leases", headers=browser, json={}) as forged:
        assert forged.status == 401
    assert "Children" in await fleet.admin(f"/runs/{lease['id']}")


async def test_metrics_log_lines_and_spans_tell_of_each_attempt_and_hold_no_secret(fleet, machine):
    exported = []

    async def collector(request):
        exported.append(await request.read())
        return web.Response()

    def spans():
        batches = [batch for body in exported for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
        return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]

    async with machine.provider("eof", "overload", "ok", "unauthorized") as provider, serving(collector) as port:
        await fleet.start(
            1, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
        )
        lease = await fleet.lease()
        await fleet.call(lease, messages=["a private prompt"])
        await fleet.call(lease, model="made-up-by-the-client")
        await fleet.admin(f"/admin/leases/{lease['id']}", "DELETE")
        metrics = await fleet.admin("/metrics")
        await until(lambda: len(spans()) >= 5)
        fleet.replicas[0].process.terminate()
        log = (await fleet.replicas[0].done()).err

    for line in [
        'tideover_attempts_total{cause="truncated",model="m",provider="lab",wire="openai-chat"} 1.0',
        'tideover_attempts_total{cause="unauthorized",model="other",provider="lab",wire="openai-chat"} 1.0',
        'tideover_retries_total{model="m",provider="lab"} 2.0',
        'tideover_tokens_total{kind="output",model="m",provider="lab"} 70.0',
        'tideover_cost_usd_total{model="m",provider="lab"} 0.003',
        'tideover_ttft_seconds_count{model="m",provider="lab"} 2.0',
        "tideover_open_streams 0.0",
    ]:
        assert line in metrics.splitlines()
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert [line["cause"] for line in lines] == ["truncated", "overloaded", None, "unauthorized"]

    *attempts, run = spans()
    assert [span.name for span in (attempts[0], run)] == ["chat m", "invoke_agent"]
    assert [(span.trace_id, span.parent_span_id) for span in attempts] == [(run.trace_id, run.span_id)] * 4
    assert {pair.key: pair.value.int_value for pair in attempts[2].attributes}["gen_ai.usage.output_tokens"] == 70

    with psycopg.connect(fleet.env["TIDEOVER_DATABASE_URL"]) as database:
        rows = [database.execute(f"SELECT * FROM {table}").fetchall() for table in ("runs", "attempts", "marks")]
    for secret in (KEY, lease["token"], fleet.env["TIDEOVER_ADMIN_TOKEN"], "a private prompt", ANSWER):
        assert secret not in str([metrics, log, exported, rows])
    assert len(provider.requests) == len(rows[1])
