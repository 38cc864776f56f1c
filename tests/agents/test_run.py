"""``tideover run --agent``: one short case on each real agent, and what is refused or cannot be read."""

import sys

import pytest

from tests.support.clock import LEASE, LOOP_END, WARNING
from tests.support.driven import AGENTS, SUBSCRIPTION, WRITE_UP, driven, in_finale
from tests.support.lab import MESSAGES
from tests.support.machine import COUNT, until
from tideover.faults.model import ANSWER, Answer


@pytest.mark.parametrize("name", AGENTS)
async def test_the_agent_works_on_its_own_set_up_and_writes_up_with_tools_off(machine, name):
    def model(prompt):
        if in_finale(prompt):
            return Answer(WRITE_UP) if b"Tools are off: this run" in prompt.raw else prompt.shell(COUNT)
        return Answer("The first part is done.") if prompt.tool_results else prompt.shell(COUNT)

    async with driven(machine, name, "eof", model=model) as agent:
        settings = {file: file.read_bytes() for file in machine.home.rglob("*") if file.is_file()}
        done = await agent.run("--max-turns", "1")
    record = done.record
    assert (done.status, record["answer"], machine.ran()) == (124, WRITE_UP, 1), done.err
    assert (record["agent"], record["retries"], record["routes"][0]["mode"]) == (name, 1, "relayed")
    assert COUNT in done.err
    assert "may read, edit" in done.err
    assert {file: file.read_bytes() for file in settings} == settings
    assert [file.name for file in machine.work.iterdir()] == ["count"]


async def test_claude_code_on_a_subscription_is_warned_writes_up_and_resumes(machine, clock):
    def model(prompt):
        if b"You have been given more time" in prompt.raw:
            return Answer(ANSWER)
        if in_finale(prompt):
            return Answer(WRITE_UP)
        if b"Time is nearly up" in prompt.raw:
            return prompt.shell(f"{COUNT}; sleep 600")
        return prompt.shell(f"sleep 0.3; echo {prompt.tool_results} > step")

    async with driven(machine, "claude", model=model, direct=True) as agent:
        running = await agent.start("--lease", f"{LEASE}s")
        await until(lambda: agent.lab.requests or running.output.done())
        await clock.approach(WARNING)
        await until(lambda: machine.ran() or running.output.done())
        await clock.approach(LOOP_END)
        done = await running.done()
        record = done.record
        assert (done.status, record["outcome"], record["answer"]) == (124, "lease_spent", WRITE_UP), done.err
        assert (record["routes"][0]["mode"], record["turns"]) == ("direct", len(agent.lab.requests))
        resumed = await machine.tideover("resume", record["id"], "--json")
    assert (resumed.status, resumed.record["answer"], machine.ran()) == (0, ANSWER, 1), resumed.err
    last = agent.lab.requests[-1].raw
    assert [last.count(words) for words in (b"Do the task.", b"Time is nearly up", b"running unattended")] == [1, 1, 1]
    assert {request.headers["authorization"] for request in agent.lab.requests} == {f"Bearer {SUBSCRIPTION}"}


def install(machine, body):
    """A program named claude that is not the Claude Code that we know."""
    (folder := machine.root / "bin").mkdir()
    (folder / "claude").write_text(f"#!{sys.executable}\nimport sys\n{body}")
    (folder / "claude").chmod(0o755)
    machine.env["PATH"] = f"{folder}:{machine.env['PATH']}"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("print('All done.')", "output could not be read; tideover is tested with Claude Code 2.1.358"),
        ("""print('{"type": "outcome", "ok": true}')""", '{"type": "outcome", "ok": true}'),
        ("sys.exit('unknown option --verbose')", "would not start (status 1; tideover is tested with"),
        (
            """print('{"type": "system", "subtype": "init", "session_id": "s"}'); sys.exit('No.')""",
            "exited with status 1: No.",
        ),
    ],
    ids=["text", "other-events", "unknown-flag", "crash"],
)
async def test_output_that_cannot_be_read_fails_the_run_with_the_work_saved(machine, body, said):
    machine.git("init")
    install(machine, f"open('work.txt', 'w').write('half')\n{body}")
    async with machine.provider(wire=MESSAGES):
        done = await machine.run("--agent", "claude")
    record = done.record
    assert (done.status, record["outcome"], record["error"]["cause"]) == (1, "failed", "agent_failed")
    assert said in record["error"]["message"]
    assert machine.git("show", f"{record['salvage']}:work.txt") == "half"


async def test_a_missing_agent_is_refused_before_the_start(machine):
    async with machine.provider(wire=MESSAGES):
        done = await machine.run("--agent", "claude", env={"PATH": str(machine.home)})
    assert (done.status, done.out) == (2, "")
    assert "npm install -g @anthropic-ai/claude-code" in done.err
