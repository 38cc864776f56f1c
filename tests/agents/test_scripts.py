"""Scripts under ``exec``: the SDKs' variables, and shims for the agents that a script starts."""

import json
import os
import shlex
import sys

import pytest

from tests.support import sdk_client, setups
from tests.support.clients import CLAUDE, CODEX
from tests.support.lab import CHAT, KEY, MESSAGES
from tests.support.machine import COUNT
from tests.support.marks import slow
from tests.support.setups import OWN_KEY, URL, SetUp
from tideover.faults.model import ANSWER, runs

ANTHROPIC_KEY, OPENAI_KEY = "sk-ant-api03-made-up-0123456789", "sk-proj-made-up-0123456789"
# Prints what it was started with. Only the shell is needed, so it starts at once.
ECHO = '#!/bin/sh\necho "$*"; env\n'


def install(machine, text=ECHO, *, name="claude", folder="bin"):
    (program := machine.root / folder / name).parent.mkdir(exist_ok=True)
    program.write_text(text)
    program.chmod(0o755)
    machine.env["PATH"] = f"{program.parent}{os.pathsep}{machine.env['PATH']}"


def variables(done):
    return dict(line.split("=", 1) for line in done.out.splitlines() if "=" in line)


async def test_an_sdk_on_its_own_gateway_survives_with_no_option(machine):
    async with machine.provider("6xreset", "6xeof", "4xoverload", model=runs(COUNT)) as provider:
        setups.no_provider(machine)
        env = {"OPENAI_BASE_URL": f"http://127.0.0.1:{provider.port}/team/v1", "OPENAI_API_KEY": OWN_KEY}
        done = await machine.tideover("exec", "--", sys.executable, sdk_client.__file__, CHAT, env=env)
    assert (done.status, done.out, machine.ran()) == (0, ANSWER + "\n", 1), done.err
    sent = {(request.url, request.headers["authorization"]) for request in provider.requests}
    assert sent == {("/team/v1/chat/completions", f"Bearer {OWN_KEY}")}


async def test_a_plain_key_is_kept_and_a_vendor_without_one_gets_no_variable(machine):
    seen = variables(await machine.tideover("exec", "env", env={"OPENAI_API_KEY": OPENAI_KEY, "COPY": OPENAI_KEY}))
    assert (seen["OPENAI_API_KEY"], OPENAI_KEY in str(seen)) == (seen["TIDEOVER_TOKEN"], False)
    assert seen["OPENAI_BASE_URL"].startswith(seen["TIDEOVER_URL"])
    assert [name for name in seen if name.startswith(("ANTHROPIC_", "GEMINI_", "GOOGLE_"))] == []


@pytest.mark.parametrize("address", ["${ANTHROPIC_BASE_URL:-GATEWAY}", "GATEWAY"], ids=["default", "exported"])
async def test_a_script_with_a_gateway_of_its_own_sends_its_own_key_there(machine, address):
    call = 'curl -sf -H "x-api-key: $ANTHROPIC_API_KEY" -d \'{"model":"m"}\' $ANTHROPIC_BASE_URL/v1/messages'
    async with machine.provider() as provider:
        setups.no_provider(machine)
        address = address.replace("GATEWAY", f"http://127.0.0.1:{provider.port}/gateway")
        install(machine, f"#!/bin/sh\nexport ANTHROPIC_BASE_URL={address}\n{call}\n", name="claude.sh")
        env = {"ANTHROPIC_API_KEY": ANTHROPIC_KEY, "HTTPS_PROXY": f"http://127.0.0.1:{provider.port}"}
        done = await machine.tideover("exec", "--", "claude.sh", env=env)
    assert [(each.url, each.headers["x-api-key"]) for each in provider.requests] == [
        ("/gateway/v1/messages", ANTHROPIC_KEY)
    ]
    assert (done.status, "claude.sh mentions ANTHROPIC_BASE_URL" in done.err) == (0, True), done.err


@pytest.mark.agents
async def test_claude_code_writes_and_codex_reviews_under_one_lease_and_its_cap(machine):
    both = SetUp(
        "both",
        ("sh", "-ec", f"{shlex.join(CLAUDE.command)}; {shlex.join(CODEX.command)}"),
        # OpenAI's usual variable holds the key that Codex sends to its gateway.
        {"OPENAI_API_KEY": OWN_KEY},
        setups.CLAUDE_GATEWAY.files
        | {"home/.codex/config.toml": setups.codex_provider().replace("CORP_KEY", "OPENAI_API_KEY")},
    )
    async with machine.provider("3xeof", "ok", "ok", "3xreset", model=runs(COUNT)) as provider:
        setups.no_provider(machine)
        command, env = both.install(machine, provider.port)
        done = await machine.tideover("exec", "--", *command, env=env)
        record = await machine.latest()
        assert (done.status, machine.ran(), record["turns"], record["retries"]) == (0, 2, 4, 6), done.err
        assert {request.url.split("/")[1] for request in provider.requests} == {"gateway", "corp"}
        assert {request.headers["authorization"] for request in provider.requests} == {f"Bearer {OWN_KEY}"}
        assert {(route["name"], route["mode"]) for route in record["routes"]} == {
            (name, "relayed") for name in ("anthropic", "corp")
        }

        provider.requests.clear()
        capped = await machine.tideover("exec", "--max-turns", "3", "--", *command, env=env)
    assert (capped.status, len(provider.requests)) == (124, 3), capped.err


@pytest.mark.agents
async def test_a_scripts_agents_go_to_the_chosen_provider(machine):
    own = SetUp("own", ("sh", "-c", shlex.join(CLAUDE.command)), files=setups.CLAUDE_GATEWAY.files)
    async with machine.provider("3xeof", wire=MESSAGES) as provider:
        command, env = own.install(machine, provider.port)
        done = await machine.tideover("exec", "--provider", "lab", "--", *command, env=env)
    assert (done.status, "takes the place of the agent's own set-up" in done.err) == (0, True), done.err
    assert {(request.url, request.headers["x-api-key"]) for request in provider.requests} == {
        ("/v1/messages?beta=true", KEY)
    }


async def test_a_scripts_agent_on_a_login_gets_its_own_variables_back_and_a_loop_says_so_once(machine):
    install(machine)
    env = {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1/gateway", "CLAUDE_CODE_OAUTH_TOKEN": "made-up-login"}
    done = await machine.tideover("exec", "--", "sh", "-c", "claude -p a; claude -p b", env=env)
    assert env.items() <= variables(done).items()
    assert done.err.count("uses your Claude subscription") == 1
    assert "direct" in [route["mode"] for route in (await machine.latest())["routes"]]

    capped = await machine.tideover("exec", "--max-turns", "9", "--", "sh", "-c", "claude -p a", env=env)
    assert (capped.out, capped.status, "cap" in capped.err) == ("", 2, True)


async def test_a_kept_key_is_not_handed_to_an_agent_that_a_script_points_elsewhere(machine):
    install(machine)
    env = {
        "ANTHROPIC_API_KEY": ANTHROPIC_KEY,
        "SCRIPT": f"ANTHROPIC_BASE_URL={URL.replace('PORT', '1')} claude -p task",
    }
    done = await machine.tideover("exec", "--", "sh", "-c", 'eval "$SCRIPT"', env=env)
    assert (done.status, done.out, "holds that key for another address" in done.err) == (2, "", True)


async def test_a_key_that_a_script_sets_itself_is_the_one_that_pays(machine):
    install(machine)
    script = "ANTHROPIC_API_KEY=the-scripts-own claude -p task"
    done = await machine.tideover("exec", "--", "sh", "-c", script, env={"ANTHROPIC_API_KEY": ANTHROPIC_KEY})
    assert (variables(done)["ANTHROPIC_API_KEY"], "/r/" in variables(done)["ANTHROPIC_BASE_URL"]) == (
        "the-scripts-own",
        True,
    )


async def test_a_scripts_own_python_path_reaches_the_agent_and_does_not_break_its_shim(machine):
    install(machine)
    (machine.work / "types.py").touch()
    script = "export PYTHONPATH=. PYTHONHOME=venv; claude -p task"
    done = await machine.tideover("exec", "--", "sh", "-c", script, env={"ANTHROPIC_API_KEY": ANTHROPIC_KEY})
    assert (done.status, variables(done)["PYTHONPATH"], "--settings" in done.out) == (0, ".", True), done.err


async def test_a_command_that_calls_no_model_is_passed_on_as_it_is(machine):
    install(machine)
    done = await machine.tideover("exec", "--", "sh", "-c", "claude mcp list | head -1; ! command -v codex")
    assert (done.status, done.out) == (0, "mcp list\n")


async def test_a_shim_that_passes_on_to_the_next_program_on_the_path_is_routed_once(machine):
    install(machine, folder="real")
    next_on_the_path = 'PATH=$(echo "$PATH" | sed "s|$(dirname "$0"):||") exec claude "$@"'
    install(machine, f"#!/bin/sh\n{next_on_the_path}\n")
    for command in (["claude", "-p", "task"], ["sh", "-c", "claude -p task"]):
        done = await machine.tideover("exec", "--", *command, env={"ANTHROPIC_API_KEY": ANTHROPIC_KEY})
        assert (done.status, done.out.splitlines()[0].count("--settings")) == (0, 1), done.err
        assert [route["mode"] for route in (await machine.latest())["routes"]] == ["kept"]


@pytest.mark.parametrize("usual_key", [False, slow(True)], ids=["relayed", "kept"])
async def test_a_run_inside_a_script_is_routed_as_it_would_be_outside(machine, usual_key):
    call = 'curl -sf -H "x-api-key: $ANTHROPIC_API_KEY" -d \'{"model":"m"}\' $ANTHROPIC_BASE_URL/v1/messages'
    install(machine, f"#!/bin/sh\n{call}\n")
    async with machine.provider("eof") as provider:
        address, env = f"http://127.0.0.1:{provider.port}", {"ANTHROPIC_API_KEY": OWN_KEY}
        setups.no_provider(machine)
        if usual_key:
            machine.config.write_text(f'[providers.anthropic]\nbase_url = "{address}/v1"\n')
        else:
            env["ANTHROPIC_BASE_URL"] = address
        done = await machine.tideover("exec", "--", "sh", "-c", "tideover exec -- claude -p task", env=env)
    assert (done.status, ANSWER in done.out) == (0, True), done.err
    assert [request.headers["x-api-key"] for request in provider.requests] == [OWN_KEY] * 2
    child = next(run for run in json.loads((await machine.tideover("runs", "--json")).out) if run["parent"])
    assert (child["turns"], child["retries"]) == (1, 1)


@pytest.mark.parametrize("command", [("exec", "--", "claude", "-p", "task"), ("run", "task", "--agent", "claude")])
async def test_a_worktree_that_would_miss_the_gateway_is_refused_and_leaves_nothing(machine, command):
    install(machine)
    (file := machine.work / ".claude/settings.json").parent.mkdir()
    file.write_text("{}")
    machine.git("init")
    machine.git("add", "-A")
    machine.git("commit", "-m", "First")
    file.write_text('{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}}')
    env = {"ANTHROPIC_API_KEY": OWN_KEY}
    done = await machine.tideover(command[0], "--worktree", *command[1:], env=env)
    assert (done.status, "would not call 127.0.0.1:1" in done.err, done.out) == (2, True, ""), done.err
    assert (len(machine.git("worktree", "list").splitlines()), machine.git("branch", "--list", "tideover/*")) == (1, "")
