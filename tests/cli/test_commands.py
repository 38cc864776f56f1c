import asyncio
import contextlib
import os
import pty
import subprocess
import sys
import zipfile
from pathlib import Path

import aiohttp
import pytest
import typer
from typer.testing import CliRunner

from tests.support.lab import KEY
from tests.support.machine import BIN
from tests.support.services import free_port
from tideover.agents.pi import install
from tideover.cli import app
from tideover.cli.prompts import AGENT_ARGUMENTS
from tideover.errors import TideoverError
from tideover.faults.model import Answer

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["run", "x", "-m", "anthropic/m"], {}, "set ANTHROPIC_API_KEY"),
        (["run", "x", "-m", "antropic/m"], {}, "did you mean 'anthropic'?"),
        (["run", "-m", "ollama/m"], {}, "the prompt is empty"),
        (["run", "x", "-m", "ollama/m", "-C", "~nobody9/nowhere"], {}, "there is no folder"),
        (["run", "x", "-m", "ollama/m", "--lease", "45"], {}, "needs a unit"),
        (["run", "x", "-m", "ollama/m", "--max-cost", "1"], {}, "needs a price"),
        (["run", "x", "-m", "ollama/m", "--output", "/dev/null/out"], {}, "give another --output"),
        (["run", "x", "-m", "ollama/m"], {"TIDEOVER_PI": "nowhere"}, "TIDEOVER_PI"),
        (["run", "x", "--proxy", "http://127.0.0.1:1"], {"TIDEOVER_ADMIN_TOKEN": "t"}, "cannot reach the proxy"),
        (["--config", "nowhere.toml", "run", "x"], {}, "cannot read the config file"),
        (["exec", "--provider", "ollama", "--", "no-such-program"], {}, "cannot run no-such-program"),
        (["exec", "--provider", "ollama", "--max-turns", "0", "true"], {}, "at least 1"),
        (["show", "abc"], {}, "no run's id begins"),
        (["resume", "abc"], {}, "no files of a run"),
        (["resume"], {}, "give the id of a run, --lost or --from DIR"),
        (["resume", "--lost", "--lease", "1h"], {}, "takes no run and no option"),
        (["resume", "--from", "."], {}, "--from takes the --output folder of a run"),
        (["tell", "abc", " "], {}, "empty"),
        (["runs"], {"TIDEOVER_HOME": "/dev/null/home"}, "set TIDEOVER_HOME"),
        (["runs"], {"TIDEOVER_DATABASE_URL": f"postgresql://u:{KEY}@127.0.0.1:1/d"}, "cannot be used"),
        (["watch"], {}, "there are no runs yet"),
        (["extend", "abc", "30"], {}, "needs a unit"),
        (["extend", "abc", "-5m"], {}, "'-5m' is not a duration"),
        (["stop", "abc", "--proxy", "http://127.0.0.1:1"], {}, "needs TIDEOVER_ADMIN_TOKEN"),
        (["runs", "--since", "7"], {}, "--since: 7 needs a unit"),
        (["runs", "--outcome", "faild"], {}, "did you mean 'failed'?"),
        (["prune", "--older-than", "30"], {}, '--older-than: 30 needs a unit, as in "30d"'),
        (["faults", "eofs"], {}, "did you mean 'eof'?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_mistake_gets_one_clear_line_before_anything_is_installed(machine, arguments, env, words):
    done = await machine.tideover(*arguments, env={"XDG_CACHE_HOME": str(machine.root / "cache"), **env})
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert words in line
    assert KEY not in line
    assert not (machine.root / "cache").exists()


async def test_with_no_agent_and_no_provider_run_says_how_to_get_each(machine):
    done = await machine.tideover("run", "x", env={"PATH": str(machine.root)})
    assert (done.status, "give -m PROVIDER/MODEL" in done.err) == (2, True)
    assert "\n  tideover run x --agent claude\n" in done.err


@pytest.mark.parametrize(
    ("words", "prompt", "for_agent"),
    [
        (["fix it", "-m", "a/b"], "fix it", []),
        (["-m", "a/b", "- fix it"], "- fix it", []),
        (["-m is broken", "--follow-up", "-x y"], "-m is broken", []),
        (["--out=json crashes"], "--out=json crashes", []),
        (["--follow-up=a b", "x", "--", "--tools", "read"], "x", ["--tools", "read"]),
        (["--", "--json is broken", "-nc"], "--json is broken", ["-nc"]),
        (["--", "--tools", "read"], None, ["--tools", "read"]),
        (["-", "--json"], "-", []),
    ],
)
def test_the_prompt_is_told_from_options_and_the_agents_arguments(words, prompt, for_agent):
    context = COMMANDS["run"].make_context("run", words)
    assert (context.params["prompt"], context.meta[AGENT_ARGUMENTS]) == (prompt, for_agent)


@pytest.mark.parametrize(
    "command", [[], *([name] for name in COMMANDS), *(["lease", n] for n in COMMANDS["lease"].commands)], ids=str
)
def test_every_help_has_an_example(command):
    text = " ".join(CliRunner().invoke(app, [*command, "--help"]).output.split())
    assert f"Example: tideover {' '.join(command)}" in text


def test_help_imports_no_http_database_or_price_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", BIN / "tideover", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "http", "httpx2", "sqlalchemy", "alembic", "sqlite3", "genai_prices", "rattler"}


async def test_version_and_completion(machine):
    assert (await machine.tideover("--version")).out.startswith("tideover 0.")
    completing = {"_TIDEOVER_COMPLETE": "complete_bash", "COMP_WORDS": "tideover run --fol", "COMP_CWORD": "2"}
    assert (await machine.tideover(env=completing)).out.split() == ["--follow-up"]


async def on_a_terminal(machine, *arguments, env, on_output=lambda seen: None):
    near, far = pty.openpty()
    env = machine.env | {"TERM": "xterm"} | env
    process = await asyncio.create_subprocess_exec(
        BIN / "tideover", *arguments, stdout=far, stderr=far, env=env, cwd=machine.work
    )
    os.close(far)

    def read():
        seen = b""
        with os.fdopen(near, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while chunk := screen.read(65536):
                seen += chunk
                on_output(seen)
        return seen.decode()

    return (await asyncio.gather(asyncio.to_thread(read), process.wait()))[0]


async def test_on_a_terminal_there_is_a_status_line_and_outside_text_cannot_steer_it(machine):
    nasty = "\x1b]0;title\x07[red]x[/red]"

    def model(prompt):
        return Answer(nasty) if prompt.tool_results else prompt.shell(f"sh wait # {nasty}")

    def let_the_tool_end(seen):
        if b"left: bash sh wait" in seen:
            (machine.work / "shown").touch()

    (machine.work / "wait").write_text("for _ in $(seq 600); do [ -e shown ] || sleep 0.1; done")
    async with machine.provider("eof", model=model):
        screen = await on_a_terminal(machine, "run", nasty, env={}, on_output=let_the_tool_end)
    assert "left: bash sh wait" in screen
    assert "\x1b[33m" in screen
    for command in ("show", "runs"):
        screen += (plain := await on_a_terminal(machine, command, env={"NO_COLOR": "1", "COLUMNS": "120"}))
        assert "\x1b[3" not in plain
    assert "\x1b]" not in screen
    assert screen.count("\\x1b]0;title\\x07[red]x[/red]") >= 5


async def test_the_demo_shows_plain_pi_dying_and_tideover_finishing(machine):
    done = await machine.tideover("demo", env={"TIDEOVER_CONFIG": None, "LAB_KEY": None})
    plain, _, kept = done.err.partition("2. The same pi under tideover")
    assert "The model is scripted and the clocks are shortened" in plain
    assert "pi gave up. The test still fails." in plain
    assert (done.status, "The test passes, but notes.md is gone." in kept) == (0, True)
    assert "the check passes only with the agent's changes to test.sh" in kept
    assert "notes.md is back" in kept
    causes = [attempt["cause"] for attempt in (await machine.latest())["attempts"]]
    assert causes == [None, None, "truncated", "disconnected", "stalled", "overloaded", *[None] * 5]


async def test_faults_serves_a_provider_that_fails_on_cue(machine):
    running = await machine.start("faults", "--port", port := free_port(), "2xoverload")
    statuses = []
    async with aiohttp.ClientSession() as session, asyncio.timeout(60):
        while len(statuses) < 3:
            with contextlib.suppress(aiohttp.ClientConnectorError):
                async with session.post(f"http://127.0.0.1:{port}/v1/messages", json={}) as response:
                    statuses.append(response.status)
            await asyncio.sleep(0.05)
    running.process.terminate()
    assert (statuses, (await running.done()).status) == ([529, 529, 200], 0)


async def test_doctor_names_each_fix_and_calls_a_provider_only_when_asked(machine):
    machine.configure(free_port())
    well, keyless = await machine.tideover("doctor"), await machine.tideover("doctor", env={"LAB_KEY": None})
    assert (well.status, "from TIDEOVER_CONFIG" in well.out, "LAB_KEY is set" in well.out) == (0, True, True)
    assert (keyless.status, "set LAB_KEY" in keyless.out, KEY in well.out) == (1, True, False)
    assert "connection refused; check its base_url" in (await machine.tideover("doctor", "--call")).out
    async with machine.provider():
        assert "it answered a call" in (await machine.tideover("doctor", "--call")).out


async def test_lease_new_prints_lines_that_a_shell_can_source(machine):
    printed = (await machine.tideover("lease", "new", "--provider", "anthropic", "--url", "https://proxy.example/")).out
    shell = subprocess.run(
        ["sh"], input=f"{printed}\necho $OPENAI_BASE_URL $ANTHROPIC_API_KEY", capture_output=True, text=True, check=True
    )
    assert shell.stdout.startswith("https://proxy.example/v1 tdv_")
    [listed] = (await machine.tideover("lease", "list", "--json")).record
    await machine.tideover("lease", "revoke", listed["id"])
    assert (await machine.tideover("lease", "list")).out == "No lease is in force.\n"


async def test_two_first_runs_at_once_install_once_and_a_failed_install_says_why(tmp_path):
    (npm := tmp_path / "npm").write_text(
        f'#!/bin/sh\nsleep 0.5; echo >> {tmp_path}/runs; echo "$@"; [ -e {tmp_path}/online ]'
    )
    npm.chmod(0o755)
    said = []

    def first_run():
        return install.npm_install(tmp_path / "node", tmp_path / "cache/pi", ["the-package"], "pi", said.append)

    with pytest.raises(TideoverError, match=r"could not install pi: .*the-package"):
        await first_run()
    (tmp_path / "online").touch()
    await asyncio.gather(first_run(), first_run())
    assert (tmp_path / "runs").read_text() == "\n\n"
    assert [line.split()[0] for line in said] == ["Installing", "Installing", "Waiting"]


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(ROOT / "src")) for path in files} <= set(archive.namelist())
