"""``--until``, with real pi, and the check by itself."""

import pytest

from tests.support.clock import LEASE, LOOP_END
from tests.support.machine import alive
from tideover.faults.model import ANSWER, Answer


async def test_a_failed_check_goes_back_to_the_agent_until_it_passes(machine):
    def model(prompt):
        if prompt.tool_results < prompt.raw.count(b"this check passes"):
            return prompt.shell("echo x >> work")
        return Answer(ANSWER)

    check = "echo lines: $(cat work | wc -l) >&2; [ $(cat work | wc -l) = 2 ]"
    async with machine.provider(model=model) as lab:
        done = await machine.run("--until", check)
    expected = {"command": check, "passed": True, "rounds": 3, "passed_before": False, "changed_files": []}
    assert (done.status, done.record["check"]) == (0, expected | {"output": "lines: 2"})
    assert b"lines: 1" in lab.requests[-1].raw
    assert "the check passed in round 3" in done.err


@pytest.mark.agents
async def test_an_agent_that_changes_nothing_fails_and_a_resume_counts_on(machine):
    machine.git("init")
    check = "date +%N > written-by-the-check; echo 1 failed; [ -e fixed ]"
    async with machine.provider():
        failed = await machine.run("--until", check)
        (machine.work / "fixed").touch()
        resumed = await machine.tideover("resume", failed.record["id"], "--json")
    assert (failed.status, failed.record["answer"], failed.record["check"]["rounds"]) == (1, ANSWER, 5)
    assert failed.record["error"]["message"].endswith("5 rounds in a row, and the check exited with status 1: 1 failed")
    assert (failed.record["error"]["cause"], len(failed.record["sessions"])) == ("stuck", 2)
    assert (resumed.status, resumed.record["check"]["passed"], resumed.record["check"]["rounds"]) == (0, True, 6)


async def test_a_check_is_cut_at_the_loop_end_and_the_write_up_follows(machine, clock):
    check = "[ -e seen ] || { touch seen; exit 1; }; echo $$ > check; sleep 300"
    async with machine.provider() as lab:
        running = await machine.start("run", "Do it.", "--json", "--until", check, "--lease", f"{LEASE}s")
        await machine.pid_in("check")
        await clock.approach(LOOP_END)
        done = await running.done()
    assert (done.status, done.record["check"]["passed"], done.record["answer"]) == (124, False, ANSWER)
    assert b"must stop now" in lab.requests[-1].raw
    assert not alive(await machine.pid_in("check"))
