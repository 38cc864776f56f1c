"""What ``doctor`` says of the installed agents, and of a key."""

import os

import pytest
from aiohttp import web

from tests.support import setups
from tests.support.lab import KEY, serving
from tests.support.services import free_port
from tideover import config
from tideover.agents.readiness import default_agent
from tideover.errors import TideoverError


async def test_doctor_shows_each_installed_agents_route_and_names_a_broken_file(machine):
    (folder := machine.root / "bin").mkdir()
    for name in ("claude", "codex"):
        (folder / name).touch(0o755)
    (file := machine.home / ".codex/config.toml").parent.mkdir()
    file.write_text("model = ")
    env = {"PATH": str(folder), "ANTHROPIC_BASE_URL": "http://127.0.0.1:1/team", "ANTHROPIC_AUTH_TOKEN": KEY}
    done = await machine.tideover("doctor", env=env)
    lines = {line.split()[1]: line for line in done.out.splitlines()}
    assert "calls go to anthropic at 127.0.0.1:1 (relayed" in lines["claude"]
    assert (lines["codex"].startswith("fix"), str(file) in lines["codex"], done.status) == (True, True, 1)
    assert ("opencode" in lines, KEY in done.out) == (False, False)


async def test_a_wrong_openrouter_key_fails_though_its_list_of_models_is_public(machine):
    async def openrouter(request):
        if request.path == "/v1/models" or request.headers["authorization"] == f"Bearer {KEY}":
            return web.json_response({"data": []})
        return web.json_response({"error": {"code": 401, "message": "User not found."}}, status=401)

    async with serving(openrouter) as port:
        machine.config.write_text(f'[providers.openrouter]\nbase_url = "http://127.0.0.1:{port}/v1"')
        right = await machine.tideover("doctor", "--call", env={"OPENROUTER_API_KEY": KEY})
        wrong = await machine.tideover("doctor", "--call", env={"OPENROUTER_API_KEY": "sk-or-wrong"})
    assert (right.status, wrong.status, "unauthorized" in wrong.out) == (0, 1, True)


async def test_a_local_server_is_ok_only_while_it_runs(machine):
    async def ollama(_):
        return web.json_response({"data": []})

    machine.config.write_text('model = "ollama/m"')
    async with serving(ollama) as port:
        running = await machine.tideover("doctor", env={"OLLAMA_HOST": f"127.0.0.1:{port}"})
    stopped = await machine.tideover("doctor", env={"OLLAMA_HOST": f"127.0.0.1:{free_port()}"})
    states = [
        [line.split()[0] for line in done.out.splitlines() if line.split()[1] == "ollama"]
        for done in (running, stopped)
    ]
    assert (states, "start the server" in stopped.out) == ([["ok"], ["fix"]], True)


async def test_the_default_agent_is_the_one_that_is_logged_in(tmp_path, monkeypatch):
    async def chosen(**env):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "PATH": str(tmp_path), **env})
        return await default_agent(tmp_path, config.parse({}), lambda agent: f"tideover run task --agent {agent}")

    with pytest.raises(TideoverError, match="no coding agent is on PATH"):
        await chosen()
    for name in ("claude", "codex", "pi"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(TideoverError, match=r"(?s)claude auth login.*--agent claude.*codex login.*--agent codex"):
        await chosen()
    assert await chosen(CLAUDE_CODE_OAUTH_TOKEN="made-up") == "claude"
    with pytest.raises(TideoverError, match=r"--agent claude\n  tideover run task --agent codex$"):
        await chosen(CLAUDE_CODE_OAUTH_TOKEN="made-up", CODEX_API_KEY=KEY)


@pytest.mark.agents
async def test_with_all_five_installed_doctor_opens_with_the_one_that_is_logged_in(machine):
    async with (lab := setups.Provider()).listening() as port:
        _, env = setups.CLAUDE_SUBSCRIPTION.install(machine, port)
        done = await machine.tideover("doctor", env=env | {"ANTHROPIC_BASE_URL": None, "npm_config_offline": None})
    lines = done.out.splitlines()
    assert "Claude Code uses your Claude subscription" in lines[0]
    assert [line.split()[0] for line in lines[:5]] == ["ok", "note", "note", "note", "note"], done.out
    assert (lines[5].endswith("--agent claude"), "unknown" in done.out, done.status, lab.requests) == (
        True,
        False,
        0,
        [],
    )
    assert list(machine.home.glob(".local/state/opencode/locks/*")) == []
