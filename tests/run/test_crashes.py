"""tideover is killed, alone or with its machine, and the run goes on or is finished all the same."""

import json
import shlex

import psutil
import pytest

from tests.run.journey import (
    ONE,
    THREE,
    TWO,
    held,
    is_held,
    kill_tideover,
    last_call,
    paste,
    power_cut,
    project,
    saved_state,
    slow,
    works,
)
from tests.support import clients
from tests.support.driven import AGENTS, driven, in_finale
from tests.support.lab import KEY
from tests.support.machine import until
from tideover.faults import script
from tideover.faults.model import ANSWER

FOLLOW_UP = "Now count on to three."
PHASES = ("set-up", "first-check", "work", "wait", "check", "verification", "write-up", "finishing")
# The agent adds to tests/test_more.sh, so that is empty again only while its pass is verified.
CHECK = """
if ! test -e steps; then sh {gate} first-check; exit 1; fi
if test -s tests/test_more.sh; then sh {gate} check; else sh {gate} verification; fi
grep -q three steps
"""
FILTER = """grep -qs '"phase": "finishing"' {root}/state/runs/*/state.json && sh {gate} finishing; cat"""


class Gate:
    """``sh gate NAME`` stands still if that is the place to stop at, until the gate is opened."""

    def __init__(self, machine, place):
        (folder := machine.root / "gates").mkdir()
        self.folder, self.script, self._shut, self._reached = (
            folder,
            folder / "gate",
            folder / place,
            folder / "reached",
        )
        self._shut.touch()
        self.script.write_text(f"while test -e {folder}/$1; do touch {self._reached}; sleep 0.1; done\n")

    async def reached(self, running):
        await until(lambda: self._reached.exists() or running.output.done(), within=120)
        assert self._reached.exists(), running.err.decode()

    def open(self):
        self._shut.unlink()


def slow_to_save(machine, gate):
    machine.git("config", "filter.slow.clean", FILTER.format(root=machine.root, gate=gate.script))
    (machine.work / ".git/info/attributes").write_text("steps filter=slow\n")


KILLS = [("pi", phase, how) for phase in PHASES for how in ("power cut", "SIGKILL")]
KILLS += [(name, "work", "power cut") for name in AGENTS[1:]]


@pytest.mark.parametrize(
    ("name", "phase", "how"), [each if each == ("pi", "verification", "power cut") else slow(*each) for each in KILLS]
)
async def test_a_kill_at_any_phase_loses_no_prompt_and_repeats_no_tool(machine, name, phase, how):
    gate = Gate(machine, phase)
    project(machine, **{"tests/check.sh": CHECK.format(gate=gate.script), "tests/test_more.sh": ""})
    slow_to_save(machine, gate)
    task = [ONE, f"sh {gate.script} work; sh {gate.script} write-up", "echo true > tests/test_more.sh", TWO]

    def model(prompt):
        return works(*task, *[THREE] * (FOLLOW_UP.encode() in prompt.raw))(prompt)

    faults = ["ok", "usage-limit:10m"] if phase == "wait" else []
    async with driven(machine, name, *faults, model=model, direct=True, ladder=["10m"]) as agent:
        options = ["--setup", f"sh {gate.script} set-up", "--until", "sh tests/check.sh", "--follow-up", FOLLOW_UP]
        running, lab = await agent.start(*options, "--allow-write", gate.folder, "--lease", "2h"), agent.lab
        if phase == "wait":
            await until(lambda: saved_state(machine).get("phase") == "waiting", within=120)
        else:
            await gate.reached(running)
        if phase == "work":  # until then the prompt is sent again, so that none is lost
            await until(lambda: not saved_state(machine)["queue"]["undelivered"])
        run_id = saved_state(machine)["id"]
        if phase == "write-up":
            lab.faults += script.parse("hang")
            stopping = await machine.start("stop", run_id)
            await until(lambda: in_finale(lab.requests[-1]))
        if how == "power cut":
            await power_cut(running.pid)
        else:
            running.process.kill()
        gate.open()
        lab.faults.clear()
        resumed = await machine.tideover("resume", run_id)
        if phase == "write-up":
            await stopping.done()

    record = await machine.latest()
    finished_by_the_clean_up = (phase, how) == ("finishing", "SIGKILL")
    assert (resumed.status, record["outcome"]) == (2 if finished_by_the_clean_up else 0, "completed"), resumed.err
    assert machine.git("show", f"{record['branch']}:steps").split() == ["one", "two", "three"]
    assert machine.git("show", f"{record['branch']}:tests/test_more.sh") == "true"
    assert [last_call(lab).raw.count(text.encode()) for text in (clients.TASK, FOLLOW_UP)] == [1, 1]
    assert record["exchanges"] == [{"prompt": text, "answer": ANSWER} for text in (clients.TASK, FOLLOW_UP)]
    assert (record["check"]["passed"], record["check"]["passed_before"], record["answer"]) == (True, False, ANSWER)


@pytest.mark.agents
async def test_a_killed_run_is_finished_without_its_config_file_and_leaves_no_key_behind(machine):
    project(machine)
    (machine.work / "untracked").mkdir()
    (temporary := machine.root / "tmp").mkdir()
    machine.env["TMPDIR"], heard = str(temporary), machine.root / "heard"
    async with driven(machine, "pi", model=works(ONE, held(machine))) as agent:
        own = json.loads((file := machine.home / ".pi/agent/models.json").read_text())
        own["providers"]["second"] = own["providers"]["lab"] | {"apiKey": f"{KEY}-2", "api": "mistral-conversations"}
        file.write_text(json.dumps(own))
        running = await agent.start("--worktree", "-C", "untracked", "--on-end", f"cat > {heard}")
        await is_held(machine, running)
        assert list(temporary.rglob("models.json"))
        machine.config.unlink()
        await kill_tideover(running)
    record = json.loads(heard.read_text())
    assert (record["outcome"], machine.git("show", f"{record['branch']}:untracked/steps")) == ("lost", "one")
    left = [file for folder in (temporary, machine.root / "state") for file in folder.rglob("*") if file.is_file()]
    assert [file for file in left if file.name == "models.json" or KEY.encode() in file.read_bytes()] == []


@pytest.mark.agents
async def test_a_kill_during_the_checkout_leaves_no_worktree_or_branch(machine):
    project(machine)
    gate = Gate(machine, "checkout")
    machine.git("config", "filter.slow.smudge", f"sh {gate.script} checkout; cat")
    (machine.work / ".git/info/attributes").write_text("README.md filter=slow\n")
    machine.configure(1)
    running = await machine.start("run", "Do the task.", "--worktree")
    await gate.reached(running)
    others = running.descendants()
    running.process.kill()
    gate.open()
    await until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in others))
    assert (machine.git("branch", "--format=%(refname:short)"), len(machine.git("worktree", "list").splitlines())) == (
        "main",
        1,
    )
    assert [*machine.root.glob("state/runs/*"), *machine.root.glob("state/worktrees/*")] == []


@pytest.mark.agents
async def test_a_resume_straight_after_a_kill_starts_when_the_old_tool_has_stopped_writing(machine):
    stubborn = "trap : TERM; touch held; while :; do echo old >> steps; sleep 0.01; done"
    async with machine.provider(model=works(stubborn, ONE, "sleep 1", TWO)):
        running = await machine.start("run", "Do the task.")
        await is_held(machine, running)
        running.process.kill()
        resumed = await machine.tideover("resume", saved_state(machine)["id"])
    assert (resumed.status, (machine.work / "steps").read_text().split()[-3:]) == (0, ["old", "one", "two"]), (
        resumed.err
    )


@pytest.mark.agents
async def test_after_a_sigterm_during_the_last_commit_the_status_and_the_record_agree(machine):
    project(machine)
    slow_to_save(machine, gate := Gate(machine, "finishing"))
    async with machine.provider(model=works(ONE)):
        running = await machine.start("run", "Do the task.", "--worktree", "--output", machine.root / "out")
        await gate.reached(running)
        running.process.terminate()
        gate.open()
        done = await running.done()
    record, kept = await machine.latest(), json.loads((machine.root / "out/run.json").read_text())
    assert (record["exit_status"], kept["exit_status"]) == (done.status, done.status)
    assert machine.git("show", f"{record['branch']}:steps") == "one"


def stand_in(machine, name, script):
    (program := machine.root / "bin" / name).parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    machine.env["PATH"] = f"{program.parent}:{machine.env['PATH']}"
    if name == "pi":
        machine.env["TIDEOVER_PI"] = str(program)


@pytest.mark.agents
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *((name, "exit 1") for name in AGENTS),
        ("claude", "exit 0"),
        ("claude", "kill -KILL $$"),
        ("pi", "kill -KILL $$"),
    ],
)
async def test_an_agent_that_ends_at_once_each_time_ends_the_run_with_its_words(machine, name, ending):
    async with driven(machine, name) as agent:
        stand_in(machine, name, f"echo libtide.so is missing >&2; {ending}")
        done = await agent.run("--lease", "10m")
    words = "see `codex doctor`" if name == "codex" else "libtide.so is missing"  # Codex is probed first
    assert (done.status in (1, 2), words in done.err) == (True, True), done.err


@pytest.mark.agents
async def test_max_discards_holds_on_a_direct_route(machine):
    async with driven(machine, "pi", "99xeof", direct=True, max_discards=3) as agent:
        done = await agent.run("--lease", "10m")
    assert (done.status, len(agent.lab.requests), "max_discards" in done.err) == (1, 3, True), done.err


_ON_A_SMALL_DISK = """
mkdir $TIDEOVER_HOME && mount -t tmpfs -o size=16m tmpfs $TIDEOVER_HOME || exit
tideover run 'Do the task.' --agent claude >&2 & run=$!
until test -e held; do kill -0 $run || exit; sleep 0.1; done
cat /dev/zero > $TIDEOVER_HOME/filler
touch ../go
wait $run; status=$?
rm $TIDEOVER_HOME/filler
tideover show >&2
tideover show --json
exit $status
"""


@pytest.mark.agents
async def test_a_run_whose_state_disk_fills_up_keeps_its_true_ending(machine):
    if (await paste(machine, f"unshare --map-root-user --mount mount -t tmpfs tmpfs {machine.home}")).status:
        pytest.skip("this machine cannot mount a small disk")
    async with driven(machine, "claude", model=works(ONE, held(machine), TWO), direct=True):
        done = await paste(machine, f"unshare --map-root-user --mount sh -c {shlex.quote(_ON_A_SMALL_DISK)}")
    assert ("Traceback" in done.err, (machine.work / "steps").read_text()) == (False, "one\ntwo\n"), done.err
    assert (done.status, done.record["outcome"], done.record["answer"]) == (0, "completed", ANSWER), done.err
    assert "Changed nothing." not in done.err
