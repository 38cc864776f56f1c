"""The reaper, and what is below it."""

import time

import pytest

from tests.support.machine import alive, until
from tideover.process import reaper
from tideover.process.descendants import is_a_run
from tideover.process.spawn import spawn
from tideover.process.supervised import SupervisedProcess

# It says when it has looked since the file "ready" appeared, so that a test need not guess.
WITHOUT_ADOPTION = """
import os, sys
from tideover.process import descendants, reaper

reaper._PR_SET_CHILD_SUBREAPER = -1
def look(self, real=descendants.Tracker.look):
    ready = os.path.exists("ready")
    real(self)
    if ready:
        open("looked", "w").close()
descendants.Tracker.look = look
_, lifeline, held, ruleset, seconds, lag, *command = sys.argv
sys.exit(reaper.main(int(lifeline), int(held), int(ruleset), float(seconds), float(lag), command))
"""
# env -i stands for macOS, which hides the environment of its own programs.
ORPHAN = "(env -i /bin/sleep 600 & echo $! > orphan)"
LOOKED = "touch ready; while [ ! -e looked ]; do sleep 0.02; done"
NEW_SESSION = """"$PYTHON" -Sc 'import os, sys; os.setsid(); os.execvp("sh", ["sh", "-c", sys.argv[1]])' """


@pytest.fixture
def no_subreaper(site, monkeypatch):
    (program := site.root / "reaper_without_adoption.py").write_text(WITHOUT_ADOPTION)
    monkeypatch.setattr(reaper, "__file__", str(program))


@pytest.mark.parametrize(
    ("script", "piped"),
    [
        (ORPHAN, True),
        (f"{NEW_SESSION} '{LOOKED}; {ORPHAN}'", True),
        (f"(env -i /bin/sleep 600 & echo $! > orphan; {LOOKED})", False),
    ],
    ids=["never seen with its parent", "in a tool's own session", "in the terminal's session"],
)
async def test_an_orphan_with_no_mark_is_ended_without_a_subreaper(site, no_subreaper, script, piped):
    command = ["sh", "-c", f"exec >/dev/null 2>&1; {script}; exit 7"]
    shell = await SupervisedProcess.start(command, site.env, site.work, time.time() + 300, piped=piped)
    async with spawn(["sleep", "600"]) as bystander:
        await until(lambda: shell.process.returncode is not None)

        assert await shell.end() == 7
        assert not alive(int((site.work / "orphan").read_text()))
        assert alive(bystander.pid)


@pytest.mark.parametrize(
    "line",
    [
        "/v/bin/python3.11 /v/bin/tideover run task",
        "python -m tideover exec -- make",
        "python -P -X dev -mtideover resume",
        "/Frameworks/Python.app/Contents/MacOS/Python -E /v/bin/tideover --config run batch tasks.md",
        "python /v/bin/tideover --config=c.toml run",
    ],
)
def test_what_is_a_run(line):
    assert is_a_run(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "",
        "python",
        "sh -c tideover run",
        "grep tideover run",
        "python -c tideover run",
        "python -m pytest tideover run",
        "python script.py -m tideover run",
        "python /v/bin/tideover watch run",
        "python /v/bin/tideover --config run serve",
    ],
)
def test_what_is_no_run(line):
    assert not is_a_run(line.split())


async def test_only_a_real_child_run_counts(site):
    site.env["OPENAI_API_KEY"] = "sk-made-up"
    site.env["OPENAI_BASE_URL"] = "http://127.0.0.1:9/v1"
    shell = await site.start("echo; read go; tideover exec -- sh -c 'echo; read go'; echo; read go # tideover run x")
    seen = []
    for _ in range(3):
        await shell.process.stdout.readline()
        seen.append(shell.has_child_run())
        shell.process.stdin.write(b"\n")
    await shell.process.wait()

    assert (await shell.end(), seen, shell.has_child_run()) == (0, [False, True, False], False)
