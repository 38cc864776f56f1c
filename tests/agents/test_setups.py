"""Real agents in their own set-ups, with no provider configured, compared with the same agents running alone."""

import asyncio
import contextlib
import dataclasses
import json
import re

import aiohttp
import psutil
import pytest

from tests.support import setups
from tests.support.machine import COUNT
from tests.support.marks import slow
from tideover.faults import script, sigv4
from tideover.faults.model import ANSWER, runs

FAULTS = ["6xreset", "6xeof", "4xoverload"]
CREDENTIALS = ("authorization", "x-api-key", "x-goog-api-key", "api-key", "chatgpt-account-id")
USERS_HEADERS = ("x-team", "openai-project", "anthropic-workspace-id", "anthropic-beta")


@contextlib.asynccontextmanager
async def serving(machine, set_up):
    keys = sigv4.AwsKeys(setups.AWS_ID, setups.AWS_SECRET) if set_up.credential == setups.AWS_ID else None
    provider = setups.Provider(model=runs(COUNT), aws_keys=keys)
    async with provider.listening() as provider.port:
        setups.no_provider(machine)
        yield provider, *set_up.install(machine, provider.port)
    assert provider.bad_signatures == []


def essentials(request):
    """All that must not change: the path and query, the credential, the user's headers, the model and the tools."""
    headers = {name: request.headers.get(name) for name in (*CREDENTIALS, *USERS_HEADERS)}
    if signed := re.match(r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+(/[^,]*)", headers["authorization"] or ""):
        headers["authorization"] = signed.groups()
    tools = request.body.get("tools") or [item["tools"] for item in request.messages if "tools" in item]
    assert tools
    return request.url, headers, request.model, tools, sorted(request.body)


def command_lines(running):
    lines = []
    for process in running.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            lines.append(process.cmdline())
    return str(lines)


async def a_keepalive_is_sent(running):
    """The proxy runs the timers that are due before it answers a later request, however slow the machine is."""
    await asyncio.sleep(0.25)
    [port] = {each.laddr.port for each in psutil.Process(running.pid).net_connections() if each.status == "LISTEN"}
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/healthz"):
        pass


def stored(machine):
    return b"".join(file.read_bytes() for file in (machine.root / "state").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "set_up",
    [setups.CLAUDE_GATEWAY, *map(slow, setups.OTHERS)],
    ids=lambda set_up: set_up.name,
)
async def test_an_agent_survives_16_faults_and_calls_as_it_does_alone(machine, set_up):
    async with serving(machine, set_up) as (provider, command, env):
        by_itself = await setups.alone(machine, command, env)
        assert (by_itself.status, machine.ran()) == (0, 1), by_itself.out + by_itself.err
        expected = essentials(provider.calls[0])
        provider.requests.clear()
        (machine.work / "count").unlink()

        provider.faults.extend(script.parse(*FAULTS, "ok", "silence:750ms"))
        provider.before_a_silence = lambda: a_keepalive_is_sent(running)
        seen, task = [], provider.model
        provider.model = lambda prompt: seen.append(command_lines(running)) or task(prompt)
        running = await machine.start("exec", "--", *command, env=env)
        done = await running.done()

    assert (done.status, ANSWER in done.out, machine.ran()) == (0, True, 1), done.out + done.err
    assert len(provider.calls) == 18
    assert [essentials(request) for request in provider.calls[:17]] == [expected] * 17
    assert all(set_up.credential in str(request.headers) for request in provider.calls)
    assert not any("tdv_" in f"{request.url} {request.headers} {request.raw}" for request in provider.requests)

    record = await machine.latest()
    assert {(route["host"], route["mode"]) for route in record["routes"]} == {(f"127.0.0.1:{provider.port}", "relayed")}
    assert re.search(rf"127.0.0.1:{provider.port} (\(relayed|through tideover)", done.err.splitlines()[0])
    assert record["retries"] == 16
    assert any(attempt["keepalives"] for attempt in record["attempts"] if attempt["cause"] is None)
    for secret in (set_up.credential, setups.AWS_SECRET):
        assert secret not in json.dumps(record) + done.err + str(seen)
        assert secret.encode() not in stored(machine)
    assert "tdv_" not in str(seen)


@pytest.mark.agents
async def test_a_claude_subscription_goes_direct_and_retries_by_itself(machine):
    async with serving(machine, setups.CLAUDE_SUBSCRIPTION) as (provider, command, env):
        await setups.alone(machine, command, env)
        expected = essentials(provider.calls[0])
        provider.requests.clear()
        provider.faults.extend(script.parse("3xoverload"))
        capped = await machine.tideover("exec", "--max-turns", "5", "--", *command, env=env)
        assert (capped.status, "direct" in capped.err, provider.requests) == (2, True, [])
        done = await machine.tideover("exec", "--", *command, env=env)
    record = await machine.latest()
    assert (done.status, ANSWER in done.out, essentials(provider.calls[0])) == (0, True, expected), done.err
    assert ([route["mode"] for route in record["routes"]], record["attempts"]) == (["direct"], [])
    assert "uses your Claude subscription" in done.err.splitlines()[0]


@pytest.mark.agents
@pytest.mark.parametrize("flaw", ["// ours\n", '"permissions": 7,'], ids=["comment", "wrong-type"])
async def test_nothing_is_sent_to_a_gateway_whose_settings_file_claude_code_skips(machine, flaw):
    gateway = json.dumps(setups.CLAUDE_GATEWAY.files["home/.claude/settings.json"]).replace("{", "{" + flaw, 1)
    files = setups.CLAUDE_SUBSCRIPTION.files | {"home/.claude/settings.json": gateway}
    async with serving(machine, dataclasses.replace(setups.CLAUDE_GATEWAY, files=files)) as (provider, command, env):
        done = await machine.tideover("exec", "--", *command, env=env)
    assert (done.status, provider.requests, "settings.json" in done.err) == (2, [], True), done.err


@pytest.mark.agents
async def test_run_finds_a_model_of_opencodes_own_by_its_bare_name(machine):
    async with serving(machine, setups.OPENCODE_PROVIDER) as (provider, _, env):
        (file := machine.work / "opencode.jsonc").write_text(file.read_text().replace('"model": "corp/m",', ""))
        done = await machine.run("--agent", "opencode", "-m", "m", env=env)
    assert (done.record["outcome"], {request.model for request in provider.calls}) == ("completed", {"m"}), done.err


@pytest.mark.agents
async def test_a_chosen_provider_is_not_bypassed_by_opencodes_chatgpt_login(machine):
    [set_up] = [each for each in setups.OTHERS if each.name == "opencode-chatgpt"]
    async with serving(machine, set_up) as (provider, command, env):
        machine.config.write_text(f'[providers.openai]\nbase_url = "http://127.0.0.1:{provider.port}/ours/v1"')
        done = await machine.tideover("exec", "--", *command, env=env | {"OPENAI_API_KEY": setups.OWN_KEY})
    assert (done.status, "takes the place of" in done.err) == (0, True), done.err
    assert {(request.url, request.headers["authorization"]) for request in provider.calls} == {
        ("/ours/v1/responses", f"Bearer {setups.OWN_KEY}")
    }


@pytest.mark.agents
@pytest.mark.parametrize("path", ["extensions/ours.js", "../../code/ours.js"], ids=["found", "installed"])
async def test_a_provider_whose_address_a_pi_extension_sets_goes_direct(machine, path):
    [own] = [each for each in setups.OTHERS if each.name == "pi-catalogue"]
    extension = f'export default (pi) => pi.registerProvider("deepseek", {{baseUrl: "{setups.URL}/extension"}});'
    packages = {"packages": [path] if path.startswith("..") else []}
    files = {f"home/.pi/agent/{path}": extension, "home/.pi/agent/settings.json": packages}
    set_up = dataclasses.replace(own, files=own.files | files)
    async with serving(machine, set_up) as (provider, command, env):
        done = await machine.tideover("exec", "--", *command, env=env)
    assert (done.status, "(direct: an extension sets its address)" in done.err) == (0, True), done.err
    assert {request.url for request in provider.calls} == {"/extension/chat/completions"}


@pytest.mark.agents
@pytest.mark.parametrize(("moves", "mode", "path"), [(True, "direct", "/plugin"), (False, "relayed", "/corp/v1")])
async def test_a_provider_whose_address_an_opencode_plugin_sets_goes_direct(machine, moves, mode, path):
    own, change = setups.OPENCODE_PROVIDER, f'it.provider.corp.options.baseURL = "{setups.URL}/plugin"' if moves else ""
    plugin = f"export const Ours = async () => ({{config: async (it) => {{{change}}}}});"
    set_up = dataclasses.replace(own, files=own.files | {"work/.opencode/plugins/ours.js": plugin})
    async with serving(machine, set_up) as (provider, command, env):
        done = await machine.tideover("exec", "--", *(word for word in command if word != "--pure"), env=env)
    assert (done.status, f"({mode}: " in done.err) == (0, True), done.err
    assert {request.url for request in provider.calls} == {f"{path}/chat/completions"}
