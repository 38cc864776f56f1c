"""Runs as commit a90164c stored them: each opens whole, and goes on with no tool repeated and no prompt lost."""

import contextlib
import re
import socket
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.support.driven import WRITE_UP, driven
from tests.support.machine import COUNT
from tideover.faults.model import ANSWER, runs

STORED = Path(__file__).with_name("second_release")
TASK, FOLLOW_UP = "Do the task.", "Then this."


def text_of(file, machine):
    return file.read_text().replace("@ROOT@", str(machine.root)).replace("@HOST@", socket.gethostname())


def copy(source, target, machine):
    for file in filter(Path.is_file, source.rglob("*")):
        (copied := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copied.write_text(text_of(file, machine))


def restore(name, machine):
    """Put the run and the files that its agent wrote on this machine. Return its id."""
    stored, state = STORED / name, machine.root / "state"
    [run] = [folder.name for folder in (stored / "runs").iterdir()]
    copy(stored / "runs", state / "runs", machine)
    with contextlib.closing(sqlite3.connect(state / "ledger.db")) as ledger:
        ledger.executescript(text_of(stored / "ledger.sql", machine))
    if name != "killed":
        (machine.work / "count").write_text("ran\n")
        return run
    machine.git("init", "--initial-branch", "main")
    history = (stored / "repository.fast-import").read_bytes()
    subprocess.run(["git", "fast-import", "--quiet"], input=history, cwd=machine.work, env=machine.env, check=True)
    machine.git("checkout", "main", "--", ".")
    machine.git("worktree", "add", worktree := state / "worktrees" / run, f"tideover/{run}")
    copy(stored / "claude", machine.home / ".claude/projects" / re.sub(r"[^0-9A-Za-z]", "-", str(worktree)), machine)
    return run


def heard(request, *prompts):
    """Those of the prompts that the request holds as the user's, in its order, and as often as it holds them."""
    contents = [message["content"] for message in request.messages if message["role"] == "user"]
    parts = [part for content in contents for part in ([{"text": content}] if isinstance(content, str) else content)]
    # Claude Code's reminder lists the commits, and the stored one is named after the task.
    said = re.sub(r"(?s)<system-reminder>.*?</system-reminder>", "", " ".join(part.get("text", "") for part in parts))
    return re.findall("|".join(map(re.escape, prompts)), said)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "capped",
            {"outcome": "limit_reached", "answer": WRITE_UP, "unsent_follow_ups": [FOLLOW_UP], "cost_usd": 0.006},
        ),
        ("killed", {"outcome": "lost", "agent": "claude", "branch": "tideover/d72bb72563ce"}),
        ("completed", {"outcome": "completed", "answer": ANSWER, "exit_status": 0, "cost_usd": 0.006}),
    ],
)
async def test_a_stored_run_shows_as_it_ended(machine, name, expected):
    run = restore(name, machine)
    record = (await machine.tideover("show", run, "--json")).record
    assert {field: record[field] for field in expected} == expected
    assert (record["title"], record["turns"], record["usage"]["input_tokens"]) == (TASK, 2, 2200)


async def test_a_capped_run_goes_on_to_its_follow_up_and_its_check(machine):
    run = restore("capped", machine)
    async with machine.provider(model=runs(COUNT, "touch finished")) as lab:
        done = await machine.tideover("resume", run, "--max-turns", "9", "--json")
    record, check = done.record, done.record["check"]
    assert (done.status, record["answer"], record["unsent_follow_ups"], machine.ran()) == (0, ANSWER, [], 1)
    assert (check["command"], check["passed"], record["turns"]) == ("test -e finished", True, 2 + len(lab.requests))
    assert heard(lab.requests[0], TASK, FOLLOW_UP) == [TASK]
    assert heard(lab.requests[-1], TASK, FOLLOW_UP) == [TASK, FOLLOW_UP]
    assert lab.requests[0].tool_results == 1


async def test_a_killed_run_goes_on_in_its_session_and_on_its_branch(machine):
    run = restore("killed", machine)
    async with driven(machine, "claude", model=runs(COUNT, "echo again >> second", "touch third"), direct=True) as it:
        done = await machine.tideover("resume", run, "--json")
    record, branch, requests = done.record, f"tideover/{run}", it.lab.requests
    assert (done.status, record["answer"], record["unsent_follow_ups"], record["branch"]) == (0, ANSWER, [], branch)
    assert [machine.git("show", f"{branch}:{name}") for name in ("count", "second", "third")] == ["ran", "begun", ""]
    assert (machine.git("status", "--porcelain"), machine.ran()) == ("", 0)
    assert heard(requests[0], TASK, FOLLOW_UP) == [TASK]
    assert heard(requests[-1], TASK, FOLLOW_UP) == [TASK, FOLLOW_UP]
    assert record["turns"] == 2 + len(requests)


async def test_a_completed_run_takes_a_new_instruction_in_its_session(machine):
    run, instruction = restore("completed", machine), "Now the docs."
    async with machine.provider(model=runs(COUNT, "touch docs", answer="The docs are done.")) as lab:
        done = await machine.tideover("resume", run, instruction, "--json")
    record = done.record
    assert (done.status, record["id"], record["answer"], record["turns"]) == (0, run, "The docs are done.", 4)
    assert (machine.ran(), (machine.work / "docs").exists()) == (1, True)
    assert heard(lab.requests[-1], TASK, instruction) == [TASK, instruction]
