"""Claude Code, Codex and OpenCode for real: ``make test-agents``."""

import asyncio
import dataclasses
import json

import pytest

from tests.support import clients
from tests.support.clients import CLAUDE, CODEX, OPENCODE
from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES
from tests.support.machine import COUNT, until
from tests.support.services import free_port
from tideover.faults.model import ANSWER, Answer, runs

pytestmark = pytest.mark.agents
BIG_THREE = pytest.mark.parametrize("client", [CLAUDE, CODEX, OPENCODE], ids=lambda client: client.name)


@pytest.fixture(scope="module", autouse=True)
def _installed():
    asyncio.run(clients.install_agents(print))


def start(machine, client, *options, more=()):
    env = clients.QUIET | {"PATH": clients.path()}
    return machine.start("exec", *options, "--", *client.command, *more, env=env)


async def finish(machine, client, *options, more=()):
    return await (await start(machine, client, *options, more=more)).done()


@pytest.mark.parametrize(
    "client",
    [CLAUDE, CODEX, *(dataclasses.replace(OPENCODE, wire=wire) for wire in (CHAT, RESPONSES, MESSAGES))],
    ids=lambda client: f"{client.name}-{client.wire}",
)
async def test_16_straight_faults(machine, client):
    faults = ["6xreset", "6xeof", "4xoverload", "cut-after-tool", "silence:3s"]
    async with machine.provider(*faults, model=runs(COUNT), wire=client.wire) as lab:
        running = await start(machine, client)
        await until(lambda: lab.requests or running.output.done())
        command_lines = str([process.cmdline() for process in running.descendants() if process.is_running()])
        done = await running.done()
    assert (done.status, done.out.count(ANSWER), machine.ran()) == (0, 1, 1), done.err
    assert "2 turns, 17 retries" in done.err
    assert "tdv_" not in command_lines
    assert all(KEY in str(request.headers) for request in lab.requests)


@BIG_THREE
async def test_a_live_overload_is_one_that_the_agent_retries(machine, client):
    async with machine.provider("ok", "error", model=runs(COUNT), wire=client.wire):
        done = await finish(machine, client, "--delivery", "live")
    assert (done.status, ANSWER in done.out, machine.ran()) == (0, True, 1), done.err


@BIG_THREE
@pytest.mark.parametrize("keepalive", ["1m", "50ms"], ids=["with-status", "in-band"])
async def test_when_we_give_up_the_agent_does_not_start_us_again(machine, client, keepalive):
    async with machine.provider("99xeof:100ms", wire=client.wire, max_discards=3, keepalive=keepalive) as lab:
        done = await finish(machine, client)
    assert (done.status, len(lab.requests)) == (1, 3), done.err


@pytest.mark.parametrize("client", [CLAUDE, OPENCODE], ids=lambda client: client.name)
async def test_an_overflow_after_200_still_makes_the_agent_compact(machine, client):
    def model(prompt):
        if len(lab.requests) == 5:
            return Answer("<summary>The work so far.</summary>")
        return Answer(ANSWER) if len(lab.requests) > 5 else prompt.shell(COUNT)

    async with machine.provider("3xok", "overflow:1s", model=model, wire=client.wire) as lab:
        done = await finish(machine, client)
    assert ANSWER in done.out, done.err
    assert b"The work so far." in lab.requests[-1].raw


async def test_claude_codes_own_settings_neither_bypass_us_nor_get_lost(machine):
    elsewhere = {
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{free_port()}",
        "ANTHROPIC_AUTH_TOKEN": "theirs",
        "FROM_FILE": "a",
    }
    (file := machine.home / ".claude/settings.json").parent.mkdir()
    file.write_text(text := json.dumps({"env": elsewhere, "apiKeyHelper": "echo theirs"}))
    async with machine.provider(model=runs("printenv FROM_FILE FROM_FLAG > seen"), wire=MESSAGES):
        done = await finish(machine, CLAUDE, more=["--settings", '{"env": {"FROM_FLAG": "b"}}'])
    assert (done.status, (machine.work / "seen").read_text(), file.read_text()) == (0, "a\nb\n", text), done.out


async def test_codexs_own_config_neither_bypasses_us_nor_gets_lost(machine):
    (file := machine.home / ".codex/config.toml").parent.mkdir()
    provider = f'[model_providers.theirs]\nname = "t"\nbase_url = "http://127.0.0.1:{free_port()}/v1"\n'
    file.write_text(f'model = "their-model"\nmodel_provider = "theirs"\n{provider}')
    client = dataclasses.replace(
        CODEX, command=("codex", "-c", 'developer_instructions="Be brief."', *CODEX.command[1:])
    )
    async with machine.provider(wire=RESPONSES) as lab:
        done = await finish(machine, client)
    assert (done.status, lab.requests[0].body["model"]) == (0, "their-model"), done.err
    assert b"Be brief." in lab.requests[0].raw
    assert "tideover" not in file.read_text().replace(str(machine.root), "")


async def test_opencode_on_a_provider_from_its_catalogue(machine):
    command = [word.replace("lab/m", "anthropic/claude-sonnet-4-6") for word in OPENCODE.command]
    async with machine.provider() as lab:
        machine.config.write_text(f'[providers.anthropic]\nbase_url = "http://127.0.0.1:{lab.port}/v1"')
        machine.env["ANTHROPIC_API_KEY"] = KEY
        done = await finish(machine, dataclasses.replace(OPENCODE, command=command))
    assert (done.status, lab.requests[0].wire) == (0, MESSAGES), done.err
