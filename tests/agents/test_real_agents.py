"""The real agents on a provider of the config file, and what is particular to each: ``make test-agents``."""

import asyncio
import dataclasses
import json
import os
import pty
import sys

import pytest
from aiohttp import web

from tests.agents.test_setups import command_lines
from tests.support import clients, setups
from tests.support.clients import CLAUDE, CODEX, GEMINI, OPENCODE, PI
from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES, serving
from tests.support.machine import BIN, COUNT, until
from tests.support.services import free_port
from tideover.faults.model import ANSWER, Answer, runs
from tideover.faults.script import Fault

pytestmark = pytest.mark.agents
BIG_THREE = pytest.mark.parametrize("client", [CLAUDE, CODEX, OPENCODE], ids=lambda client: client.name)
EVERY_WIRE = pytest.mark.parametrize(
    "client",
    [CLAUDE, CODEX, GEMINI, *(dataclasses.replace(OPENCODE, wire=wire) for wire in (CHAT, RESPONSES, MESSAGES))],
    ids=lambda client: f"{client.name}-{client.wire}",
)


def start(machine, client, *options, more=()):
    env = clients.QUIET | {"PATH": clients.path()}
    if client is GEMINI:
        (machine.home / ".gemini").mkdir(exist_ok=True)
        (machine.home / ".gemini/settings.json").write_text(json.dumps(clients.GEMINI_QUIET))
    return machine.start("exec", *options, "--", *client.command, *more, env=env)


async def finish(machine, client, *options, more=()):
    return await (await start(machine, client, *options, more=more)).done()


@EVERY_WIRE
async def test_16_straight_faults(machine, client):
    faults = ["6xreset", "6xeof", "4xoverload", "cut-after-tool", "silence:3s"]
    async with machine.provider(*faults, model=runs(COUNT), wire=client.wire) as lab:
        running = await start(machine, client)
        await until(lambda: lab.requests or running.output.done())
        seen = command_lines(running)
        done = await running.done()
    assert (done.status, done.out.count(ANSWER), machine.ran()) == (0, 1, 1), done.err
    assert "2 turns, 17 retries" in done.err
    assert "tdv_" not in seen
    assert all(KEY in str(request.headers) for request in lab.requests)


@BIG_THREE
async def test_a_live_overload_is_one_that_the_agent_retries(machine, client):
    async with machine.provider("ok", "error", model=runs(COUNT), wire=client.wire):
        done = await finish(machine, client, "--delivery", "live")
    assert (done.status, ANSWER in done.out, machine.ran()) == (0, True, 1), done.err


@pytest.mark.parametrize("cut", ["cut-after-tool", "eof-after-tool"])
@EVERY_WIRE
async def test_live_delivery_runs_no_tool_twice_when_the_stream_is_cut_after_a_whole_call(machine, client, cut):
    async with machine.provider(cut, model=runs(COUNT), wire=client.wire):
        done = await finish(machine, client, "--delivery", "live")
    assert (done.status, ANSWER in done.out, machine.ran()) == (0, True, 1), done.err


@pytest.mark.parametrize("before", [0, 1], ids=["tool-call", "answer"])
@EVERY_WIRE
async def test_live_delivery_gets_through_16_cuts(machine, client, before):
    async with machine.provider(*["ok"] * before, "8xreset", "8xeof", model=runs(COUNT), wire=client.wire) as lab:
        done = await finish(machine, client, "--delivery", "live")
    assert (done.status, ANSWER in done.out, machine.ran(), len(lab.requests)) == (0, True, 1, 18), done.err


@pytest.mark.parametrize("client", [CLAUDE, CODEX, OPENCODE, GEMINI], ids=lambda client: client.name)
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


@pytest.mark.parametrize("client", [OPENCODE, PI], ids=lambda client: client.name)
async def test_the_google_provider_with_a_plain_key(machine, client):
    command = [word.replace("lab/m", "google/gemini-2.5-pro") for word in client.command]
    async with machine.provider("3xeof", model=runs(COUNT)) as lab:
        machine.config.write_text(f'[providers.google]\nbase_url = "http://127.0.0.1:{lab.port}/v1beta"')
        machine.env["GEMINI_API_KEY"] = KEY
        done = await finish(machine, dataclasses.replace(client, command=command))
    assert (done.status, ANSWER in done.out, machine.ran()) == (0, True, 1), done.err
    assert {(request.url, request.headers["x-goog-api-key"]) for request in lab.requests} == {
        ("/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse", KEY)
    }


@pytest.mark.parametrize("mode", ["kept", "relayed"])
async def test_claude_codes_fallback_model_takes_over_while_there_is_time(machine, mode):
    more = ["--model", "claude-opus-4-6", "--fallback-model", "sonnet"]
    async with machine.provider("999xoverload", wire=MESSAGES) as lab:
        machine.env |= setups.environment(lab.port)
        strike = lab.next_fault
        lab.next_fault = lambda prompt: strike(prompt) if "opus" in prompt.model else Fault("ok")
        if mode == "relayed":
            setups.no_provider(machine)
            machine.env |= {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{lab.port}", "ANTHROPIC_API_KEY": KEY}
        done = await finish(machine, CLAUDE, "--lease", "2h", more=more)
    record = await machine.latest()
    assert (done.status, record["turns"]) == (0, 1), done.err
    assert record["attempts"][-1]["model"] == lab.requests[-1].model
    assert lab.requests[-1].model.startswith("claude-sonnet-")


async def test_codex_on_a_kept_openai_key_has_the_tools_and_the_compaction_that_it_has_alone(machine):
    async with (lab := setups.Provider(model=runs(COUNT))).listening() as lab.port:
        url = f"http://127.0.0.1:{lab.port}/v1"
        command = [*CODEX.command, "-c", "model_auto_compact_token_limit=1000"]
        env = setups.environment(lab.port) | {"CODEX_API_KEY": KEY, "OPENAI_PROJECT": "blue"}
        await setups.alone(machine, [*command, "-c", f"openai_base_url={url}"], env)
        alone, lab.requests = lab.requests, []
        machine.config.write_text(f'[providers.openai]\nbase_url = "{url}"')
        await machine.tideover("exec", "--", *command, env=env | {"OPENAI_API_KEY": KEY})

    def offered(requests):
        tools = [item["tools"] for item in requests[0].messages if "tools" in item]
        return tools, requests[0].headers["openai-project"], b"compaction_trigger" in requests[1].raw

    assert offered(lab.requests) == offered(alone)
    assert ("web" in str(offered(alone)[0]), offered(alone)[2]) == (True, True)


async def test_codex_refreshes_its_chatgpt_login_through_a_relayed_route(machine):
    fresh = setups.chatgpt_token(serial=2)

    async def refresh(_):
        return web.json_response({"id_token": fresh, "access_token": fresh, "refresh_token": "made-up-again"})

    async with (lab := setups.Provider()).listening() as lab.port, serving(refresh) as port:
        lab.next_fault = lambda prompt: Fault("ok" if fresh in prompt.headers["authorization"] else "unauthorized")
        setups.no_provider(machine)
        command, env = setups.CODEX_CHATGPT.install(machine, lab.port)
        env["CODEX_REFRESH_TOKEN_URL_OVERRIDE"] = f"http://127.0.0.1:{port}/oauth/token"
        done = await machine.tideover("exec", "--", *command, env=env)
    assert (done.status, ANSWER in done.out) == (0, True), done.err
    assert setups.CHATGPT_TOKEN in lab.requests[0].headers["authorization"]
    assert fresh in (machine.home / ".codex/auth.json").read_text()


@pytest.mark.parametrize(("region", "mode"), [("NO_CONSTRAINT", "relayed"), ("us", "direct")])
async def test_a_chatgpt_workspace_that_pins_its_region_goes_direct(machine, region, mode):
    (lab := setups.Provider()).region = region
    async with lab.listening() as port:
        (folder := machine.home / ".codex").mkdir()
        (folder / "auth.json").write_text(json.dumps(setups.codex_login(setups.chatgpt_token("team"))))
        (folder / "config.toml").write_text(setups.codex_offline(port))
        done = await machine.tideover("doctor", env=setups.environment(port))
    assert {"relayed": "chatgpt.com through tideover", "direct": "chatgpt.com (direct: "}[mode] in done.out


async def test_codex_resumes_under_tideover_a_session_that_it_began_alone(machine):
    async with (lab := setups.Provider()).listening() as lab.port:
        setups.no_provider(machine)
        command = [*CODEX.command, "-c", f"openai_base_url=http://127.0.0.1:{lab.port}/v1"]
        env = setups.environment(lab.port) | {"CODEX_API_KEY": KEY}
        await setups.alone(machine, command, env)
        again = [
            word for each in command for word in (["resume", "--last", "Go on."] if each == clients.TASK else [each])
        ]
        done = await machine.tideover("exec", "--", *again, env=env)
    assert (done.status, clients.TASK.encode() in lab.requests[-1].raw) == (0, True), done.err


@pytest.mark.parametrize("chosen", [False, True], ids=["own", "chosen"])
async def test_opencodes_small_model_at_a_second_vendor_is_routed_with_its_own_key(machine, chosen):
    async with machine.provider() as lab:
        command, env = setups.OPENCODE_PROVIDER.install(machine, lab.port)
        small = {"anthropic": {"options": {"baseURL": f"http://127.0.0.1:{lab.port}/second/v1"}}}
        env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"small_model": "anthropic/claude-haiku-4-5", "provider": small})
        if not chosen:
            setups.no_provider(machine)
        untitled = [word for word in command if word not in ("--title", "task")]
        done = await machine.tideover("exec", "--", *untitled, env=env | {"ANTHROPIC_API_KEY": "the-second-vendors"})
    assert {(request.url, request.headers.get("x-api-key")) for request in lab.requests} == {
        ("/v1/chat/completions" if chosen else "/corp/v1/chat/completions", None),
        ("/second/v1/messages", "the-second-vendors"),
    }
    assert (done.status, (await machine.latest())["turns"]) == (0, 2)


@pytest.mark.parametrize(("window", "compacts"), [(40_000, True), (400_000, False)])
async def test_opencode_compacts_at_the_configured_context_window(machine, window, compacts):
    def model(prompt):
        return (
            dataclasses.replace(prompt.shell(COUNT), input_tokens=39_000) if len(lab.requests) == 1 else Answer(ANSWER)
        )

    async with machine.provider(model=model) as lab:
        machine.config.write_text(f"{machine.config.read_text()}context_window = {window}\n")
        done = await finish(machine, OPENCODE)
    assert (done.status, "tools" not in lab.requests[1].body) == (0, compacts), done.err


async def test_gemini_cli_keeps_its_sessions_and_settings_in_the_users_home(machine):
    async with machine.provider(wire="gemini") as lab:
        first = await finish(machine, GEMINI)
        again = await finish(machine, GEMINI, more=["--resume", "latest"])
    assert (first.status, again.status, ANSWER.encode() in lab.requests[-1].raw) == (0, 0, True), again.err
    assert json.loads((machine.home / ".gemini/settings.json").read_text()) == clients.GEMINI_QUIET


async def test_claude_code_in_a_terminal_is_told_the_deadline_and_asks_no_question_about_our_key(machine):
    notice = b"This session will be ended at"
    trusted = {str(machine.work): {"hasTrustDialogAccepted": True}}
    (machine.home / ".claude.json").write_text(json.dumps({"hasCompletedOnboarding": True, "projects": trusted}))
    near, far = pty.openpty()
    screen, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(near, lambda: screen.extend(os.read(near, 65536)))
    in_terminal = [sys.executable, "-c", "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"]
    async with machine.provider(wire=MESSAGES) as lab:
        command = [*in_terminal, BIN / "tideover", "exec", "--", "claude", clients.TASK]
        env = machine.env | setups.environment(lab.port) | {"TERM": "xterm"}
        process = await asyncio.create_subprocess_exec(*command, stdin=far, env=env, cwd=machine.work)
        try:
            await until(lambda: b"custom" in screen or any(notice in request.raw for request in lab.requests))
        finally:
            process.terminate()
            await process.wait()
            loop.remove_reader(near)
            os.close(near)
            os.close(far)
    assert b"custom" not in screen
    assert {request.headers["x-api-key"] for request in lab.requests} == {KEY}


async def test_the_first_example_edits_a_file(machine):
    (file := machine.work / "calc.py").write_text("a - b\n")
    steps = [
        Answer("", "Read", {"file_path": str(file)}),
        Answer("", "Edit", {"file_path": str(file), "old_string": "-", "new_string": "+"}),
    ]

    def model(prompt):
        return steps[prompt.tool_results] if prompt.tool_results < len(steps) else runs(*[COUNT] * 3)(prompt)

    command = ["claude", "-p", "fix the failing test", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"]
    async with machine.provider(model=model, wire=MESSAGES):
        done = await finish(machine, dataclasses.replace(CLAUDE, command=command))
    assert (done.status, file.read_text(), machine.ran()) == (0, "a + b\n", 1), done.err
