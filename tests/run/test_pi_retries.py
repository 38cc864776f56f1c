"""Real pi through stream faults: P5 to P9 and P11."""

import asyncio
import contextlib
import json

import pytest

from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES, sending, serving
from tests.support.machine import COUNT, until
from tests.support.marks import WIRES_AND_DELIVERIES, slow
from tests.support.services import free_port
from tideover import config as settings
from tideover.budgets import MAX_LEASE, milliseconds
from tideover.faults.hop import Hop
from tideover.faults.model import ANSWER, Answer, runs
from tideover.lease_messages import LeaseRequest
from tideover.ledger.database import open_ledger
from tideover.relay.server import Proxy
from tideover.run.agent_run import run_agent
from tideover.run.connection import ProxyConnection
from tideover.run.listener import ProgressListener
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store

FAULTS = {
    "eof": "truncated",
    "torn": "truncated",
    "cut-args": "truncated",
    "bare-done": "truncated",
    "reset": "disconnected",
    "drop": "disconnected",
    "cut-after-tool": "disconnected",
    "error": "overloaded",
    "overload": "overloaded",
    "rate-limit:100ms": "rate_limited",
    "hang": "stalled",
    "ping-hang": "stalled",
}


@pytest.mark.parametrize(("wire", "delivery"), WIRES_AND_DELIVERIES)
async def test_a_run_survives_each_fault_with_the_same_request_and_one_tool_run(machine, wire, delivery):
    faults = [*FAULTS, "silence:600ms", "eof", "reset"]
    async with machine.provider(*faults, model=runs(COUNT), wire=wire, upstream_idle="2s", progress_idle="3s") as lab:
        done = await machine.run("--delivery", delivery)
    record, first = done.record, len(FAULTS) + 1
    assert (done.status, record["outcome"], record["answer"]) == (0, "completed", ANSWER)
    assert done.causes == [*FAULTS.values(), None, "truncated", "disconnected", None]
    assert (record["turns"], record["retries"], machine.ran()) == (2, len(FAULTS) + 2, 1)
    assert len({request.raw for request in lab.requests[:first]}) == 1
    assert len({request.raw for request in lab.requests[first:]}) == 1
    assert "turn 1  stalled: no byte for 2s; retry in" in done.err


async def test_the_harness_retries_an_openai_stream_that_ends_without_finish_reason(machine):
    async with machine.provider("ok", "eof", model=runs(COUNT)) as lab:
        done = await machine.run("--delivery", "live")
    assert (done.status, done.causes, machine.ran()) == (0, [None, "truncated", None], 1)
    assert lab.requests[1].raw == lab.requests[2].raw
    session = (machine.root / "state/runs" / done.record["id"] / "events.jsonl").read_text()
    assert "without a finish reason" in session  # pi saw the cut, so it was not the proxy that retried


@contextlib.asynccontextmanager
async def behind_a_hop(machine, monkeypatch, idle, **terms):
    """The harness runs in this process, so that a hop can stand between pi and its proxy."""
    monkeypatch.setattr("os.environ", machine.env)
    config = settings.load()
    async with open_ledger() as database:
        proxy = Proxy(config, database)
        async with proxy.listening() as url, (hop := Hop(int(url.rpartition(":")[2]), idle)).listening() as port:
            store = Store.new(RunSpec(prompts=["Do the task."], directory=str(machine.work)))
            link = ProxyConnection(f"http://127.0.0.1:{port}", proxy.lease_service)
            yield (
                hop,
                asyncio.create_task(
                    run_agent(store, LeaseRequest(**terms), config, StopSignal(), ProgressListener(), connection=link)
                ),
            )


@pytest.mark.parametrize(("wire", "delivery"), [slow(CHAT, "live"), (RESPONSES, "hold"), slow(MESSAGES, "live")])
async def test_the_hop_between_pi_and_the_proxy_is_cut_mid_stream(machine, monkeypatch, wire, delivery):
    async with machine.provider("ok", "hang", model=runs(COUNT), wire=wire) as lab:
        async with behind_a_hop(machine, monkeypatch, 60, delivery=delivery) as (hop, run):
            await until(lambda: len(lab.requests) == 2)
            await asyncio.sleep(0.5)
            hop.cut()
            record = await run
    assert [(attempt.turn, attempt.cause) for attempt in record.attempts] == [(1, None), (2, "client_gone"), (2, None)]
    assert (record.answer, machine.ran(), lab.requests[1].raw) == (ANSWER, 1, lab.requests[2].raw)


@pytest.mark.parametrize(("keepalive", "causes"), [("300ms", [None]), slow("1h", ["client_gone"] * 2 + [None])])
async def test_pis_silent_turn_gets_through_a_hop_only_with_keepalives(machine, monkeypatch, keepalive, causes):
    """The silence is twice as long as the hop allows."""
    async with machine.provider("2xsilence:4s", keepalive=keepalive):
        async with behind_a_hop(machine, monkeypatch, 2) as (_, run):
            assert [attempt.cause for attempt in (await run).attempts] == causes


async def test_an_abort_by_the_users_own_extension_is_a_deliberate_stop(machine):
    extension = machine.root / "abort.js"
    extension.write_text(
        "let once = true;\n"
        "export default (pi) => pi.on('message_update', (_, ctx) => { if (once) ctx.abort(); once = false; });"
    )
    async with machine.provider("hang", wire=MESSAGES) as lab:
        done = await machine.run("--delivery", "live", "--", "-e", extension)
    assert (done.status, done.record["outcome"], len(lab.requests)) == (1, "stopped", 1)


@pytest.mark.parametrize("compaction", [slow(True), False])
async def test_a_hang_ends_as_stalled_while_pis_own_bounds_stay_the_lease(machine, compaction):
    async with machine.provider("silence:1h", upstream_idle="2s", top=f"compaction = {json.dumps(compaction)}"):
        done = await machine.run("--lease", "45m", "--delivery", "live")
    assert done.causes == ["stalled", None]
    written = json.loads((machine.root / "state/runs" / done.record["id"] / "agents/pi/pi/settings.json").read_text())
    # The lease can be extended, so pi's bounds are those of the longest one.
    assert written["httpIdleTimeoutMs"] == written["retry"]["provider"]["timeoutMs"] == milliseconds(MAX_LEASE)
    assert (written["retry"]["enabled"], written["compaction"]["enabled"]) == (False, compaction)


def compacting(prompt):
    """Enough history to compact, then an answer. A request without tools is the compaction's."""
    if not prompt.body.get("tools"):
        return Answer("A summary of the work so far.")
    if b"A summary of the work so far." in prompt.raw or prompt.tool_results >= 3:
        return Answer(ANSWER)
    return prompt.shell(f"{COUNT}; head -c 30000 /dev/urandom | base64")


@pytest.mark.parametrize(
    ("wire", "delivery"), [slow(CHAT, "hold"), slow(CHAT, "live"), (RESPONSES, "live"), slow(MESSAGES, "live")]
)
async def test_a_compaction_call_that_is_cut_is_retried(machine, wire, delivery):
    async with machine.provider("3xok", "overflow:400ms", "eof", "reset", model=compacting, wire=wire) as lab:
        done = await machine.run("--delivery", delivery)
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 3)
    assert done.causes == [None, None, None, "context_overflow", "truncated", "disconnected", None, None]
    assert [attempt["turn"] for attempt in done.record["attempts"]][4:7] == [5, 5, 5]
    assert lab.requests[4].raw == lab.requests[6].raw


async def test_a_permanent_error_fails_at_once_with_the_providers_words(machine):
    async with machine.provider("no-credit") as lab:
        done = await machine.run()
    assert (done.status, done.record["error"]["cause"], len(lab.requests)) == (1, "out_of_credit", 1)
    assert "You exceeded your current quota" in done.err


@pytest.mark.parametrize(
    ("answer", "words"), [(Answer(""), "was empty"), (Answer("Half", cut_short=True), "output limit")]
)
async def test_a_last_turn_that_is_empty_or_cut_short_is_not_completed(machine, answer, words):
    async with machine.provider(model=lambda _: answer):
        done = await machine.run()
    assert (done.status, done.record["outcome"]) == (1, "failed")
    assert words in done.record["error"]["message"]


@pytest.mark.agents
async def test_three_whole_answers_that_pi_rejects_end_the_run_and_name_the_fix(machine):
    stream = (
        b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
        b'data: {"choices":[],"usage":{"prompt_tokens":1,"completion_tokens":1}}\n\ndata: [DONE]\n\n'
    )
    async with serving(sending(stream)) as port:
        machine.configure(port)
        done = await machine.run()
        assert (done.status, done.causes, done.record["turns"]) == (1, [None] * 3, 1)
        assert "finish_reason = false" in done.err
        machine.configure(port, entry="finish_reason = false")
        assert (await machine.run()).record["answer"] == "Hi"


async def test_a_mistyped_url_ends_the_run_with_the_fix(machine):
    machine.configure(free_port(), first_contact="300ms")
    done = await machine.run()
    assert (done.status, done.record["outcome"]) == (1, "failed")
    assert "Check its base_url" in done.err


async def test_the_agent_gets_no_key_and_the_ledger_holds_no_secret(machine):
    async with machine.provider(model=runs("env > env.txt", f"echo {KEY}", answer=f"The key is {KEY}")):
        done = await machine.run(
            env={"A_COPY": f"x{KEY}", "TIDEOVER_ADMIN_TOKEN": "the-admin-token", "HTTP_PROXY": "http://127.0.0.1:1"}
        )
    seen = dict(line.split("=", 1) for line in (machine.work / "env.txt").read_text().splitlines())
    assert (done.status, seen["TIDEOVER_RUN"]) == (0, done.record["id"])
    assert KEY not in str(seen)
    assert "the-admin-token" not in str(seen)
    stored = b"".join(file.read_bytes() for file in (machine.root / "state").glob("ledger.db*"))
    assert done.record["id"].encode() in stored
    assert KEY.encode() not in stored
    assert seen["TIDEOVER_TOKEN"].encode() not in stored


@pytest.mark.parametrize(
    ("model", "path", "limit"),
    [
        ("anthropic/claude-sonnet-5", "/v1/messages", "max_tokens"),
        ("openrouter/anthropic/claude-sonnet-5", "/v1/messages", "max_tokens"),
    ],
)
async def test_built_in_providers_keep_pis_catalogue(machine, model, path, limit):
    name = model.partition("/")[0]
    async with machine.provider() as lab:
        machine.config.write_text(f'[providers.{name}]\nbase_url = "http://127.0.0.1:{lab.port}/v1"')
        done = await machine.run("-m", model, env={f"{name.upper()}_API_KEY": KEY})
    [request] = lab.requests
    assert (done.status, request.url.partition("?")[0], request.headers["x-api-key"]) == (0, path, KEY)
    assert request.body[limit] > 16384  # pi's default for a model that it does not know
    assert done.record["cost_usd"] > 0  # from genai-prices


@pytest.mark.parametrize("prompt", ["/tideover {}", "--version is broken", "@notes.txt 修复 \u2028 😀 العربية"])
async def test_a_prompt_reaches_the_model_as_text(machine, prompt):
    folder = machine.work / "папка 目录"
    folder.mkdir()
    async with machine.provider(model=lambda _: Answer(prompt)) as lab:
        done = await machine.tideover("run", prompt, "-C", folder)
    assert lab.requests[0].messages[-1]["content"] == [{"type": "text", "text": prompt}]
    assert (done.status, done.out) == (0, prompt + "\n")


async def test_pi_that_will_not_start_fails_at_once(machine):
    async with machine.provider():
        done = await machine.run("--", "--no-such-option")
    assert (done.status, done.record["error"]["cause"]) == (1, "agent_failed")
    assert "--no-such-option" in done.record["error"]["message"]
