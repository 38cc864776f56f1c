"""Real pi at the end of its lease: P7, P10 and P12."""

import asyncio
import json
import signal
import time

import pytest

from tests.support.clock import LEASE, LOOP_END, WARNING
from tests.support.driven import WRITE_UP, in_finale, writes_up
from tests.support.lab import CHAT, MESSAGES, RESPONSES
from tests.support.machine import BIN, COUNT, alive, until
from tests.support.marks import WIRES_AND_DELIVERIES, slow
from tideover.faults.model import ANSWER, Answer, runs

STUCK = "echo half > work.txt; setsid sleep 300 >/dev/null 2>&1 & echo $! > daemon; echo $$ > shell; sleep 300"


def start(machine, *options):
    return machine.start("run", "Do the task.", "--json", "--lease", f"{LEASE}s", *options)


async def test_a_stuck_run_ends_on_time_with_a_write_up_a_snapshot_and_no_survivor(machine, clock):
    machine.git("init")
    async with machine.provider(model=writes_up(runs(STUCK)), write_up="30s"):
        running = await start(machine, "--output", "out", "--follow-up", "Then this.")
        await machine.pid_in("shell")
        loop_end = await clock.approach(LEASE - 30)
        done = await running.done()
    record = done.record
    assert (done.status, record["outcome"], record["answer"], record["retries"]) == (124, "lease_spent", WRITE_UP, 0)
    assert loop_end < clock.now() < record["started_at"] + LEASE + 5
    assert not alive(await machine.pid_in("daemon"))
    assert not alive(await machine.pid_in("shell"))
    assert machine.git("show", f"{record['salvage']}:work.txt") == "half"
    assert record["unsent_follow_ups"] == ["Then this."]
    assert f"worktree add --detach ~/tideover-{record['id']} {record['salvage']}" in done.err
    out = machine.work / "out"
    assert json.loads((out / "run.json").read_text()) == record
    assert (out / "answer.md").read_text() == WRITE_UP + "\n"
    assert "+half" in (out / "changes.patch").read_text()
    assert WRITE_UP in (out / "transcript.jsonl").read_text()


@pytest.mark.parametrize(("wire", "delivery"), WIRES_AND_DELIVERIES)
async def test_a_deliberate_cut_is_not_retried_and_a_cut_finale_is(machine, clock, wire, delivery):
    async with machine.provider("hang", "eof", model=writes_up(runs()), wire=wire) as lab:
        running = await start(machine, "--delivery", delivery)
        await until(lambda: lab.requests)
        await clock.approach(LOOP_END)
        done = await running.done()
    assert (done.status, done.record["answer"]) == (124, WRITE_UP)
    assert [in_finale(request) for request in lab.requests] == [False, True, True]
    assert lab.requests[1].raw == lab.requests[2].raw
    assert done.causes[0] in ("client_gone", "lease_spent")


@pytest.mark.parametrize(
    ("wire", "delivery", "fault"), [(CHAT, "hold", "eof"), slow(RESPONSES, "live", "eof"), (MESSAGES, "live", "hang")]
)
async def test_a_signal_in_a_ladder_wait_or_a_stream_is_not_retried(machine, wire, delivery, fault):
    async with machine.provider(fault, wire=wire, ladder=["1m" if fault == "eof" else "20ms"]) as lab:
        running = await start(machine, "--delivery", delivery)
        await (running.says("retry in") if fault == "eof" else until(lambda: lab.requests))
        running.process.terminate()
        done = await running.done()
    assert (done.status, done.record["outcome"], len(lab.requests)) == (143, "stopped", 1)


async def test_an_outage_that_outlasts_the_loop_ends_on_time_and_blames_the_provider(machine, clock):
    async with machine.provider("ok", "outage:1h", model=runs(COUNT), ladder=["300ms"], write_up="2s"):
        running = await start(machine)
        await running.says("retry in")
        await clock.approach(LEASE - 2)
        done = await running.done()
    record = done.record
    assert (done.status, record["outcome"], record["error"]["cause"]) == (124, "lease_spent", "overloaded")
    assert "rovider lab" in record["error"]["message"]
    assert LEASE - 1 < record["elapsed_seconds"] < LEASE + 5
    assert record["answer"] == "I will run a command."
    assert "No write-up could be had" in record["notes"][0]


async def test_the_warning_reaches_the_model_once_with_a_tool_result(machine, clock):
    def model(prompt):
        return Answer(ANSWER) if b"Time is nearly up" in prompt.raw else prompt.shell("sleep 0.2")

    async with machine.provider(model=model) as lab:
        running = await start(machine)
        await until(lambda: lab.requests)
        await clock.approach(WARNING - 1)
        done = await running.done()
    assert (done.status, done.record["answer"]) == (0, ANSWER)
    assert [message["role"] for message in lab.requests[-1].messages[-2:]] == ["tool", "user"]
    assert lab.requests[-1].raw.count(b"Time is nearly up") == 1
    assert done.record["elapsed_seconds"] > WARNING


async def test_a_hung_command_costs_the_tool_timeout_and_the_model_is_told(machine):
    async with machine.provider(model=runs("sleep 300"), tool_timeout="1s") as lab:
        done = await machine.run()
    assert done.status == 0
    assert "timed out after 1 seconds" in lab.requests[1].messages[-1]["content"]


async def test_follow_ups_share_the_session_and_background_jobs_end_with_a_completed_run(machine):
    job = "env -i setsid sleep 300 >/dev/null 2>&1 & echo $! > daemon"
    async with machine.provider(model=runs(job)) as lab:
        done = await machine.tideover("run", "--json", "--follow-up", "Two.", "--follow-up", "Two.", stdin=b"One.\n")
    asked = [message["content"][0]["text"] for message in lab.requests[-1].messages if message["role"] == "user"]
    assert (done.status, asked, done.record["unsent_follow_ups"]) == (0, ["One.", "Two.", "Two."], [])
    assert done.record["salvage"] is None
    assert not alive(await machine.pid_in("daemon"))


@pytest.mark.parametrize("cap", [["--max-turns", "2"], slow(["--max-cost", "0.005"])], ids=str)
async def test_a_cap_ends_in_the_finale_and_a_higher_one_resumes(machine, cap):
    async with machine.provider(model=writes_up(runs(*[COUNT] * 3))):
        done = await machine.run(*cap)
        assert (done.status, done.record["outcome"], done.record["answer"]) == (124, "limit_reached", WRITE_UP)
        assert (done.record["turns"], machine.ran()) == (3, 2)
        assert "higher --max-turns" in (await machine.tideover("resume", done.record["id"])).err
        resumed = await machine.tideover("resume", done.record["id"][:6], cap[0], "50", "--json")
    assert (resumed.status, resumed.record["answer"], resumed.record["turns"], machine.ran()) == (0, ANSWER, 5, 3)


async def test_a_finale_that_insists_on_tools_runs_none_and_gets_three_turns(machine):
    async with machine.provider(model=lambda prompt: prompt.shell(COUNT)) as lab:
        done = await machine.run("--max-turns", "1")
    assert (done.status, len(lab.requests), machine.ran()) == (124, 4, 1)
    assert "Tools are off" in lab.requests[-1].messages[-1]["content"]
    assert "No write-up" in done.record["notes"][0]


@pytest.mark.parametrize("number", [signal.SIGINT, slow(signal.SIGTERM)])
async def test_a_signal_salvages_reaps_and_exits_within_5s(machine, number):
    machine.git("init")
    bystander = await asyncio.create_subprocess_exec("sleep", "60")
    async with machine.provider(model=runs(f"trap '' TERM; {STUCK}")) as lab:
        running = await machine.start("run", "Do it.", "--json")
        await machine.pid_in("shell")
        everyone, sent = running.descendants(), time.monotonic()
        running.process.send_signal(number)
        done = await running.done()
    assert time.monotonic() - sent < 5
    assert (done.status, done.record["outcome"], len(lab.requests)) == (128 + number, "stopped", 1)
    assert machine.git("show", f"{done.record['salvage']}:work.txt") == "half"
    assert [process for process in everyone if alive(process.pid)] == []
    assert alive(bystander.pid)
    bystander.kill()
    await bystander.wait()


@pytest.mark.parametrize(
    ("victim", "moment"),
    [("tideover", "mid-tool"), slow("tideover", "mid-stream"), slow("pi", "mid-tool"), ("pi", "mid-stream")],
)
async def test_kill_9_loses_no_finished_turn_and_repeats_no_tool(machine, victim, moment):
    second = f"{COUNT}; {STUCK}" if moment == "mid-tool" else COUNT
    async with machine.provider("ok", "hang" if moment == "mid-stream" else "ok", model=runs(COUNT, second)) as lab:
        running = await machine.start("run", "Do it.", "--json")
        await (machine.pid_in("shell") if moment == "mid-tool" else until(lambda: len(lab.requests) == 2))
        await until(lambda: machine.attempts_booked() == 2)
        everyone = running.descendants()
        (running.agent() if victim == "pi" else running.process).kill()
        done = await running.done()
        await until(lambda: not any(alive(process.pid) for process in everyone), within=5)
        if victim == "tideover":
            lost = await machine.latest()
            assert (lost["outcome"], len(lost["attempts"])) == ("lost", 2)
            done = await machine.tideover("resume", lost["id"], "--json")
    assert (done.status, done.record["answer"], machine.ran()) == (0, ANSWER, 2)
    assert len(done.record["attempts"]) == len(lab.requests)
    if moment == "mid-stream":
        assert lab.requests[1].raw == lab.requests[2].raw
    else:
        assert "its result is unknown" in lab.requests[2].messages[-1]["content"]


@pytest.mark.agents
async def test_of_two_resumes_only_one_starts(machine):
    async with machine.provider("unauthorized", "silence:5s") as lab:
        failed = (await machine.run()).record
        with (machine.root / "state/runs" / failed["id"] / "prompts.jsonl").open("a") as log:
            log.write('\n{"number": 1, "prompt": "torn')
        both = await asyncio.gather(*(machine.tideover("resume", failed["id"]) for _ in range(2)))
        again = await machine.tideover("resume", failed["id"])
    assert sorted(done.status for done in both) == [0, 2]
    assert (len(lab.requests), lab.requests[0].raw) == (2, lab.requests[1].raw)
    assert (again.status, "nothing to resume" in again.err) == (2, True)


async def test_a_run_inside_a_run_is_a_child_and_needs_no_key(machine):
    def model(prompt):
        if b"The child's task." in prompt.raw and b"Do the task." not in prompt.raw:
            return Answer("The child's answer.")
        return runs('tideover run "The child\'s task." --lease 9h --json > child.json')(prompt)

    async with machine.provider("ok", "silence:1.5s", model=model, tool_timeout="1s"):  # which is not for children
        done = await machine.run("--lease", "10m")
    child = json.loads((machine.work / "child.json").read_text())
    assert (child["parent"], child["answer"]) == (done.record["id"], "The child's answer.")
    assert 400 < child["lease_seconds"] < 450
    assert (await machine.latest())["id"] == done.record["id"]


async def test_a_revoked_run_stops(machine):
    async with machine.provider(model=runs(STUCK)):
        running = await machine.start("run", "Do it.", "--json")
        await machine.pid_in("shell")
        await machine.tideover("lease", "revoke", (await machine.latest())["id"])
        done = await running.done()
    assert (done.status, done.record["error"]["message"]) == (1, "The lease was revoked.")
    assert not alive(await machine.pid_in("daemon"))


async def test_a_run_ends_in_order_though_its_standard_error_is_gone(machine):
    machine.git("init")
    command = f"{BIN}/tideover run Go. --max-turns 1 --output . 2>&1 >/dev/null | head -1"
    async with machine.provider(model=writes_up(runs(COUNT))):
        await (await asyncio.create_subprocess_shell(command, env=machine.env, cwd=machine.work)).wait()
    record = await machine.latest()
    assert (record["outcome"], record["answer"]) == ("limit_reached", WRITE_UP)
    assert machine.git("ls-tree", "--name-only", record["salvage"]) == "count"  # the output's folder holds the work
    assert "+ran" in (machine.work / "changes.patch").read_text()


@pytest.mark.agents
async def test_resume_keeps_the_runs_config_and_gets_past_an_empty_turn(machine):
    async with machine.provider(model=lambda prompt: Answer("Half a pair: \ud83d" * (b"or cut short" in prompt.raw))):
        failed = await machine.run("--config", machine.config, env={"TIDEOVER_CONFIG": None})
        done = await machine.tideover("resume", failed.record["id"], env={"TIDEOVER_CONFIG": None})
    assert (failed.status, done.status, done.out) == (1, 0, "Half a pair: ?\n")


@pytest.mark.agents
async def test_a_follow_up_that_a_cap_refused_is_named(machine):
    async with machine.provider(model=writes_up(runs())):
        done = await machine.run("--max-turns", "2", "--follow-up", "Two.", "--follow-up", "Three.")
    assert (done.status, done.record["unsent_follow_ups"]) == (124, ["Three."])


async def test_a_relaunch_that_cannot_work_ends_the_run_in_order(machine):
    async with machine.provider(model=runs("mv ../work ../moved; kill -9 $PPID")):
        done = await machine.run("--allow-write", "/")
    assert (done.status, done.record["outcome"]) == (1, "failed")
    assert "pi would not start" in done.record["error"]["message"]
