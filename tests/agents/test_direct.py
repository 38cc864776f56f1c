"""Real agents on a direct route, where their own errors stand in for the proxy's verdicts."""

import re

import pytest

from tests.support.driven import AGENTS, SUBSCRIPTION, driven
from tests.support.machine import COUNT
from tideover.faults.model import ANSWER, runs

pytestmark = pytest.mark.agents


async def test_claude_code_with_a_subscription_finishes_through_7_eofs_and_a_usage_limit(machine):
    faults = ["ok", "7xeof", "usage-limit:8s"]
    async with driven(machine, "claude", *faults, model=runs(COUNT), direct=True) as agent:
        done = await agent.run()
    record, requests = done.record, agent.lab.requests
    assert (done.status, record["answer"], machine.ran()) == (0, ANSWER, 1), done.err
    assert ([route["mode"] for route in record["routes"]], record["attempts"]) == (["direct"], [])
    assert all(request.headers["authorization"] == f"Bearer {SUBSCRIPTION}" for request in requests)
    # One request met the limit, and the next came after its reset.
    assert len(requests) == 10
    assert requests[-1].at - requests[-2].at >= 8
    assert record["turns"] == 2
    assert record["usage"]["output_tokens"] >= 140
    assert record["cost_usd"] > 0


@pytest.mark.parametrize("name", AGENTS)
async def test_cut_streams_run_no_tool_twice_and_leave_a_whole_answer(machine, name):
    faults = ["eof", "ok", "3xeof", "ok", "overload", "eof"]
    async with driven(machine, name, *faults, model=runs(COUNT, COUNT), direct=True) as agent:
        done = await agent.run()
    record = done.record
    assert (done.status, record["answer"], machine.ran()) == (0, ANSWER, 2), done.err
    assert (record["routes"][0]["mode"], record["attempts"]) == ("direct", [])
    assert b"Do the task." in agent.lab.requests[-1].raw
    assert record["turns"] == 3
    assert record["usage"]["input_tokens"] >= 3300


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("fault", ["cut-after-tool", "eof-after-tool"])
async def test_a_stream_cut_after_a_whole_tool_call_does_not_run_it_twice(machine, name, fault):
    async with driven(machine, name, fault, model=runs(COUNT), direct=True) as agent:
        done = await agent.run()
    assert (done.status, done.record["answer"]) == (0, ANSWER), done.err
    # OpenCode starts a tool before the stream has ended. A reset can abort it, and the model is then told so.
    last = agent.lab.requests[-1]
    was_aborted = name == "opencode" and re.search(rb"Tool execution (aborted|was interrupted)", last.raw)
    assert machine.ran() in ((0, 1) if was_aborted else (1,))


@pytest.mark.parametrize("name", AGENTS)
async def test_a_refused_login_fails_the_run(machine, name):
    async with driven(machine, name, "999xunauthorized", direct=True) as agent:
        done = await agent.run("--lease", "90s")
    assert (done.status, done.record["error"]["cause"]) == (1, "unauthorized"), done.err


@pytest.mark.parametrize("name", AGENTS)
async def test_a_usage_limit_that_outlasts_the_lease_ends_it_now(machine, name):
    async with driven(machine, name, "ok", "usage-limit:2d", model=runs(COUNT), direct=True) as agent:
        done = await agent.run()
    record = done.record
    assert (record["outcome"], record["error"]["cause"]) == ("lease_spent", "rate_limited"), done.err
    assert "takes no call until" in record["error"]["message"]
    assert len(agent.lab.requests) == (7 if name == "opencode" else 2)  # it retries five times before it tells
