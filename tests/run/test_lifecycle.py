"""What every run gets, whatever its work: a closing on every path, a worktree, steering and ``--on-end``."""

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import time

import psycopg
import pytest

from tests.support.clock import LEASE
from tests.support.machine import BIN, COUNT, alive, until
from tideover import config as settings
from tideover.budgets import KEEPER_LAG
from tideover.faults.model import ANSWER, Answer, runs
from tideover.lease_messages import LeaseRequest
from tideover.run import exec as command
from tideover.run import on_end
from tideover.run.listener import ProgressListener
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal

WORKS = "echo half > work.txt; echo $$ > ../shell; exec sleep 300"


@pytest.fixture
def repository(machine):
    machine.configure(1)
    machine.git("init")
    machine.git("commit", "--allow-empty", "-m", "Begin")


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):  # it may have served a command that has just ended
        os.kill(pid, number)


@contextlib.contextmanager
def stuck_ledger(machine):
    """SQLite's write lock is held, or the PostgreSQL processes that serve this test's database are suspended."""
    if (url := machine.env.get("TIDEOVER_DATABASE_URL")) is None:
        with contextlib.closing(sqlite3.connect(machine.root / "state/ledger.db", isolation_level=None)) as ledger:
            ledger.execute("BEGIN IMMEDIATE")
            yield
        return
    with psycopg.connect(url) as own, contextlib.ExitStack() as suspended:
        query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        for (pid,) in own.execute(query).fetchall():
            send(pid, signal.SIGSTOP)
            suspended.callback(send, pid, signal.SIGCONT)
        yield


def in_this_process(machine, monkeypatch, script, watcher=None, **job):
    monkeypatch.setattr("os.environ", machine.env)
    job, request = RunSpec(directory=str(machine.work), **job), LeaseRequest(lease_seconds=600)
    return command.execute(
        ["sh", "-c", script], None, job, request, settings.load(), StopSignal(), watcher or ProgressListener()
    )


async def test_a_fault_of_our_own_still_closes_the_run(machine, repository, monkeypatch):
    async def faulty(*_, **__):
        await machine.pid_in("../shell")
        raise ZeroDivisionError("our own fault")

    monkeypatch.setattr(command, "_ending", faulty)
    with pytest.raises(ZeroDivisionError):
        await in_this_process(machine, monkeypatch, WORKS, on_end="cat > ../heard")
    record = await machine.latest()
    assert (record["outcome"], "our own fault" in record["error"]["message"]) == ("failed", True)
    assert machine.git("show", f"{record['salvage']}:work.txt") == "half"
    assert not alive(await machine.pid_in("../shell"))
    assert json.loads((machine.root / "heard").read_text()) == record


async def test_a_command_is_ended_when_the_machine_wakes_after_the_deadline(machine, repository, monkeypatch):
    running = asyncio.create_task(in_this_process(machine, monkeypatch, WORKS))
    shell, clock = await machine.pid_in("../shell"), time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 3600)
    assert (await running, alive(shell)) == (124, False)
    record = await machine.latest()
    assert (record["outcome"], machine.git("show", f"{record['salvage']}:work.txt")) == ("lease_spent", "half")


async def test_a_killed_tideover_gets_its_snapshot_output_and_on_end_after_the_last_write(machine, repository):
    writes_last = "trap 'sleep 0.5; echo last > work.txt; exit' TERM; echo $$ > ../shell; while :; do sleep 0.1; done"
    running = await machine.start("exec", "--output", "../out", "--on-end", "cat > ../heard", "sh", "-c", writes_last)
    await machine.pid_in("../shell")
    everyone = running.descendants()
    running.process.kill()
    await until(lambda: not any(alive(process.pid) for process in everyone))
    record = await machine.latest()
    assert (record["outcome"], machine.git("show", f"{record['salvage']}:work.txt")) == ("lost", "last")
    assert "+last" in (machine.root / "out/changes.patch").read_text()
    assert json.loads((machine.root / "heard").read_text()) == record


async def test_a_signal_during_a_slow_snapshot_is_heard_and_ends_the_filter(machine, repository):
    machine.git("config", "filter.slow.clean", f"echo $$ > {machine.root}/filter; exec sleep 30")
    (machine.work / ".gitattributes").write_text("*.txt filter=slow\n")
    running = await machine.start("exec", "sh", "-c", "echo half > work.txt; exit 3")
    slow_filter, sent = await machine.pid_in("../filter"), time.monotonic()
    running.process.terminate()
    done = await running.done()
    assert (time.monotonic() - sent < 5, done.status, alive(slow_filter)) == (True, 143, False)
    record = await machine.latest()
    assert ("work.txt" in record["notes"][0], machine.git("ls-tree", "--name-only", record["salvage"])) == (
        True,
        ".gitattributes",
    )


async def test_with_the_ledger_stuck_a_run_exits_on_time_and_is_booked_later(machine, repository, either_ledger, clock):
    if either_ledger == "postgresql":
        machine.env["TIDEOVER_DATABASE_URL"] = os.environ["TIDEOVER_DATABASE_URL"]
    running = await machine.start("exec", "--lease", f"{LEASE}s", "sh", "-c", WORKS)
    await machine.pid_in("../shell")
    deadline = (await machine.latest())["started_at"] + LEASE
    with stuck_ledger(machine):
        clock.skip_to(deadline - 2)
        done = await running.done()
        assert (clock.now() < deadline + 5, done.status) == (True, 124)
    record = await machine.latest()
    assert (record["outcome"], machine.git("show", f"{record['salvage']}:work.txt")) == ("lease_spent", "half")


async def test_a_signal_is_heard_while_an_ending_waits_for_the_ledger(machine, repository):
    running = await machine.start("exec", "sh", "-c", "echo $$ > ../shell; until [ -e go ]; do sleep 0.1; done; exit 3")
    await machine.pid_in("../shell")
    with stuck_ledger(machine):
        (machine.work / "go").touch()
        await until(lambda: list((machine.work / ".git/refs").glob("tideover/*")))
        sent = time.monotonic()
        running.process.terminate()
        done = await running.done()
        assert (time.monotonic() - sent < 5, done.status) == (True, 143)
    assert (await machine.latest())["error"]["message"] == "The command exited with status 3."


async def test_with_the_ledger_locked_at_the_start_a_signal_is_heard(machine, repository):
    (machine.root / "state").mkdir()
    with (machine.root / "state/ledger.db.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        running = await machine.start("exec", "--output", "out", "touch", "started")
        await until((machine.work / "out").exists)
        sent = time.monotonic()
        running.process.terminate()
        done = await running.done()
    assert (time.monotonic() - sent < 5, done.status, (machine.work / "started").exists()) == (True, 143, False)


async def test_a_run_goes_on_and_exits_though_nobody_reads_its_standard_error(machine):
    unread, full = os.pipe()
    os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
    async with machine.provider("eof", model=runs(COUNT)):
        process = await asyncio.create_subprocess_exec(
            BIN / "tideover", "run", "Go.", stdout=subprocess.PIPE, stderr=full, env=machine.env, cwd=machine.work
        )
        out, _ = await process.communicate()
    os.close(unread)
    os.close(full)
    assert (process.returncode, out.decode()) == (0, ANSWER + "\n")


async def test_an_extension_moves_the_keeper_and_stop_ends_the_command(machine, repository, clock):
    running = await machine.start("exec", "--lease", f"{LEASE}s", "sh", "-c", f"echo $TIDEOVER_RUN > ../id; {WORKS}")
    shell = await machine.pid_in("../shell")
    run_id = (machine.root / "id").read_text().strip()
    assert (await machine.tideover("extend", run_id, "1h")).status == 0
    await running.says("extended")
    await clock.approach(LEASE + 60)
    await asyncio.sleep(KEEPER_LAG + 1)  # in which the keeper looks at the clock
    assert alive(shell)
    await machine.tideover("stop", run_id)
    await running.done()
    record = await machine.latest()
    assert (record["outcome"], record["lease_seconds"], alive(shell)) == ("stopped", LEASE + 3600, False)
    assert machine.git("show", f"{record['salvage']}:work.txt") == "half"


async def test_stop_gets_a_write_up_from_pi_and_resume_gives_a_new_instruction(machine):
    def model(prompt):
        if b"Do this instead." in prompt.raw:
            return runs(WORKS, COUNT)(prompt)
        return Answer("My write-up.") if b"must stop now" in prompt.raw else prompt.shell(WORKS)

    async with machine.provider(model=model):
        running = await machine.start("run", "Do it.", "--json", "--allow-write", "/")
        await machine.pid_in("../shell")
        await machine.tideover("stop", (await machine.latest())["id"])
        stopped = (await running.done()).record
        resumed = await machine.tideover("resume", stopped["id"], "Do this instead.", "--json")
    assert (stopped["outcome"], stopped["answer"]) == ("stopped", "My write-up.")
    assert (resumed.status, resumed.record["unsent_follow_ups"], machine.ran()) == (0, [], 1)


async def test_runs_with_worktrees_each_commit_only_their_own_files(machine, repository):
    def start(name, then):
        return machine.tideover("exec", "--worktree", "--title", name, "sh", "-c", f"echo {name} > {name}; {then}")

    done = await asyncio.gather(start("good", "true"), start("bad", "false"))
    records = {run["title"]: run for run in (await machine.tideover("runs", "--json")).record}
    for name, each in zip(("good", "bad"), done, strict=True):
        assert machine.git("ls-tree", "--name-only", records[name]["branch"]) == name
        assert (records[name]["branch"] in each.err, "same folder" in each.err) == (True, False)
    assert (machine.git("status", "--short"), machine.git("log", "--format=%s")) == ("", "Begin")


@pytest.mark.agents
async def test_a_resumed_run_goes_on_in_its_worktree(machine, repository):
    async with machine.provider(model=lambda prompt: Answer("So far.") if prompt.tool_results else prompt.shell(COUNT)):
        failed = await machine.run("--worktree", "--max-turns", "1")
    async with machine.provider(model=runs(COUNT, COUNT)):
        resumed = await machine.tideover("resume", failed.record["id"], "--max-turns", "9", "--json")
    assert (resumed.status, resumed.record["branch"], machine.ran()) == (0, failed.record["branch"], 0)
    assert machine.git("show", f"{resumed.record['branch']}:count") == "ran\nran"


async def test_a_start_that_fails_leaves_no_worktree_or_branch(machine, repository):
    before = machine.git("branch"), machine.git("worktree", "list")
    done = await machine.tideover("exec", "--worktree", "--provider", "nobody", "true")
    assert (done.status, (machine.git("branch"), machine.git("worktree", "list"))) == (2, before)


async def test_a_second_run_in_one_folder_is_warned(machine, repository):
    await machine.start("exec", "sh", "-c", WORKS)
    await machine.pid_in("../shell")
    first = await machine.latest()
    assert f"run {first['id']} is working in the same folder" in (await machine.tideover("exec", "true")).err
    assert "same folder" not in (await machine.tideover("exec", "-C", machine.home, "true")).err


async def test_on_end_gets_the_record_and_its_failure_is_only_a_warning(machine):
    machine.configure(1, top='on_end = "cat > heard; echo said; exit 9"')
    done = await machine.tideover("exec", "--title", "$(touch run-by-the-shell)", "true")
    assert json.loads((machine.work / "heard").read_text()) == await machine.latest()
    assert (done.status, done.out, [file.name for file in machine.work.iterdir()]) == (0, "", ["heard"])
    assert ("said" in done.err, "--on-end command exited with status 9" in done.err) == (True, True)


async def test_on_end_is_ended_by_its_time_limit_or_a_signal(machine, repository, monkeypatch):
    class Warnings(ProgressListener):
        def warn(self, text):
            warnings.append(text)

    warnings = []
    monkeypatch.setattr(on_end, "TIME_LIMIT", 0.5)
    assert await in_this_process(machine, monkeypatch, "true", Warnings(), on_end="sleep 300") == 0
    assert "warning: the --on-end command was ended after 500ms" in warnings

    running = await machine.start("exec", "--on-end", "echo $$ > hook; sleep 300", "true")
    hook = await machine.pid_in("hook")
    running.process.send_signal(signal.SIGTERM)
    assert ("ended by a signal" in (await running.done()).err, alive(hook)) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "x", "--agent", "claud"], "did you mean 'claude'?"),
        (["run", "x", "--agent", "codex"], "codex"),
        (["run", "x", "--", "--session", "s"], "pi's --session cannot be used"),
        (["run", "x", "--until", " "], "--until is empty"),
        (["run", "x", "--worktree"], "git repository"),
        (["exec", "--worktree", "true"], "git repository"),
        (["exec", "-C", "nowhere", "true"], "there is no folder"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
async def test_bad_input_is_refused_before_the_start(machine, arguments, words):
    machine.configure(1)
    (machine.home / "git").symlink_to(shutil.which("git"))
    done = await machine.tideover(*arguments, env={"PATH": str(machine.home)})
    [line] = done.err.splitlines()
    assert (done.status, words in line) == (2, True), line
