"""P18 and P21, with the real agents under ``tideover run``."""

import asyncio
import contextlib
import json
import os
import ssl
import subprocess
import sys

import pytest
from aiohttp import web

from tests.support.driven import AGENTS, driven, write
from tests.support.lab import serving
from tests.support.machine import BIN, until
from tideover.faults.model import runs
from tideover.process.spawn import spawn

pytestmark = pytest.mark.agents
FRESH = "sk-ant-oat01-made-up-and-fresh"


@contextlib.asynccontextmanager
async def claudes_login_server(folder):
    """Yields the variables for a proxy that sends every HTTPS call to a stand-in, which hands out a fresh token."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    names = "subjectAltName=DNS:platform.claude.com,DNS:console.anthropic.com,DNS:api.anthropic.com"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext {names}"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificate, key)

    async def answer(request):
        tokens = {
            "access_token": FRESH,
            "refresh_token": "made-up-again",
            "expires_in": 28800,
            "scope": "user:inference",
        }
        return web.json_response(tokens) if request.path.endswith("/oauth/token") else web.Response(status=404)

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def tunnel(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with serving(answer, context) as port, await asyncio.start_server(tunnel, "127.0.0.1") as proxy:
        address = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        yield {"HTTPS_PROXY": address, "NO_PROXY": "127.0.0.1", "NODE_EXTRA_CA_CERTS": str(certificate)}


def outside(machine):
    (folder := machine.home / "thesis").mkdir()
    (folder / "draft").write_text("kept")
    return folder


def tries(**commands):
    """One command line, which leaves the names of those that succeeded in the file ``could``."""
    return "; ".join(f"({command}) && echo {name} >> could" for name, command in commands.items()) + "; true"


@pytest.mark.parametrize("name", AGENTS)
async def test_an_agent_writes_to_its_folder_and_what_was_allowed_and_nowhere_else(machine, name):
    thesis, data, state = outside(machine), machine.home / "data", machine.root / "state"
    data.mkdir()
    machine.git("init")
    command = tries(
        allowed=f"touch {data}/new",
        temporary="mktemp",
        home=f"rm -r {thesis}",
        ledger=f": >> {state}/ledger.db",
        checkpoints=f"rm $(find {state}/runs -name HEAD)",
        config=f"echo >> {machine.config}",
    )
    async with driven(machine, name, model=runs(command)) as agent:
        done = await agent.run("--allow-write", data)

    assert (done.status, done.record["guard"] is not None) == (0, True), done.err
    assert (thesis / "draft").read_text() == "kept"
    assert (machine.work / "could").read_text().split() == ["allowed", "temporary"]


async def test_from_a_worktree_the_agent_commits_and_cannot_reach_the_main_checkout(machine):
    machine.git("init")
    machine.git("commit", "--allow-empty", "-m", "First")
    commit = "touch a; git add a; git -c user.name=A -c user.email=a@example.com commit -m Second"
    async with driven(machine, "claude", model=runs(tries(commit=commit, main=f"touch {machine.work}/x"))) as agent:
        done = await agent.run("--worktree")

    assert machine.git("show", f"{done.record['branch']}:could") == "commit", done.err
    assert not (machine.work / "x").exists()


async def test_the_root_turns_the_guard_off(machine):
    async with driven(machine, "pi", model=runs(f"touch {machine.home}/new")) as agent:
        done = await agent.run("--allow-write", "/")

    assert (done.record["guard"], (machine.home / "new").exists()) == (None, True)


async def test_claude_code_refreshes_its_login_and_keeps_its_state(machine):
    expired = {
        "accessToken": "sk-ant-oat01-old",
        "refreshToken": "made-up",
        "expiresAt": 1,
        "scopes": ["user:inference"],
    }
    write(machine, ".claude/.credentials.json", {"claudeAiOauth": expired})
    write(machine, ".claude.json", {"mine": 1})
    async with driven(machine, "claude", direct=True) as agent, claudes_login_server(machine.root) as variables:
        machine.env |= variables | {"CLAUDE_CODE_OAUTH_TOKEN": None}
        done = await agent.run()

    assert (done.status, done.record["guard"] is not None) == (0, True), done.err
    assert FRESH in (machine.home / ".claude/.credentials.json").read_text()
    assert FRESH in agent.lab.requests[-1].headers["authorization"]
    assert {"mine"} < set(json.loads((machine.home / ".claude.json").read_text()))


async def test_a_child_run_works_under_the_guard(machine):
    def model(prompt):
        is_child = b"Be the child" in prompt.raw and b"--json" not in prompt.raw
        child = tries(own="touch by-child", home=f"touch {machine.home}/new")
        return runs(child if is_child else "tideover run 'Be the child' --json > child.json")(prompt)

    machine.git("init")
    async with machine.provider(model=model):
        done = await machine.run()

    child = json.loads((machine.work / "child.json").read_text())
    assert (done.status, child["outcome"]) == (0, "completed"), done.err
    assert (machine.work / "could").read_text().split() == ["own"]


WAITS = "touch began; while [ ! -e go ]; do sleep 0.05; done; touch finished"


async def ending_of(machine):
    async with asyncio.timeout(90):
        while (record := await machine.latest())["outcome"] in (None, "running"):
            await asyncio.sleep(0.2)
    return record


async def test_detach_prints_the_id_and_the_run_goes_on(machine):
    async with machine.provider(model=runs(WAITS)):
        done = await machine.tideover("run", "Do the task.", "--detach")
        await until((machine.work / "began").exists)
        (machine.work / "go").touch()
        record = await ending_of(machine)

    assert (done.status, done.out, record["outcome"]) == (0, f"{record['id']}\n", "completed"), done.err


async def test_detach_shows_a_refusal_with_its_status(machine):
    async with machine.provider():
        done = await machine.tideover("run", "Do the task.", "--detach", "-m", "nobody/m")

    assert (done.status, done.out, "nobody" in done.err) == (2, "", True), done.err


@pytest.mark.parametrize(
    ("arguments", "status", "outcome"),
    [(["run", "Do the task."], 0, "completed"), (["exec", "--", "sh", "-c", WAITS], 129, "stopped")],
    ids=["run", "exec"],
)
async def test_a_closed_terminal_stops_exec_and_not_run(machine, arguments, status, outcome):
    ours, theirs = os.openpty()
    log_in = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", log_in, BIN / "tideover", *arguments]
    async with (
        machine.provider(model=runs(WAITS)),
        spawn(command, env=machine.env, directory=machine.work, stdin=theirs, grace=10) as process,
    ):
        os.close(theirs)
        await until((machine.work / "began").exists)
        os.close(ours)
        if outcome == "completed":
            (machine.work / "go").touch()

        assert (await process.wait(), (await machine.latest())["outcome"]) == (status, outcome)
    assert (machine.work / "finished").exists() == (outcome == "completed")
