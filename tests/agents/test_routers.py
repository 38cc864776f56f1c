"""What each agent is started with. A small script reports it; pi is the real one."""

import json
import sys
from pathlib import Path

from tests.support import clients
from tests.support.lab import KEY, MESSAGES, RESPONSES
from tests.support.machine import COUNT
from tideover.agents.routing.command_line import TIMEOUT_MS, option
from tideover.agents.routing.router import Connection
from tideover.faults.model import ANSWER, runs
from tideover.turn.quirks import quirks_of

REPORTER = f"""#!{sys.executable}
import json, os, sys
files = {{word: (json.load(open(word)), os.stat(word).st_mode & 0o777) for word in sys.argv if word.endswith(".json")}}
print(json.dumps({{"argv": sys.argv[1:], "env": dict(os.environ), "files": files}}))
"""


async def launched(machine, name, *arguments, options=(), env=None):
    (program := machine.root / name).write_text(REPORTER)
    program.chmod(0o755)
    seen = (await machine.tideover("exec", "--lease", "45m", *options, "--", program, *arguments, env=env)).record
    assert seen["env"]["TIDEOVER_TOKEN"] not in str(seen["argv"])
    assert KEY not in str(seen)
    assert list(machine.home.iterdir()) == []
    return seen["argv"], seen["env"], seen["files"]


async def test_claude_code_gets_one_private_settings_file_with_the_users_merged_in(machine):
    machine.configure(1, MESSAGES)
    theirs = '{"model": "opus", "env": {"MINE": "1", "ANTHROPIC_BASE_URL": "elsewhere"}}'
    argv, env, files = await launched(machine, "claude", f"--settings={theirs}", "-p", "--", "--settings")
    [(file, (settings, mode))] = files.items()
    assert (argv, mode) == (["-p", "--settings", file, "--", "--settings"], 0o600)
    assert (settings["model"], settings["env"]["MINE"]) == ("opus", "1")
    assert settings["env"]["ANTHROPIC_BASE_URL"] == env["TIDEOVER_URL"]
    assert settings["env"]["API_TIMEOUT_MS"] == settings["env"]["CLAUDE_STREAM_IDLE_TIMEOUT_MS"] == str(TIMEOUT_MS)


async def test_claude_code_is_given_the_notice_anew_after_the_users_own_text(plan, tmp_path):
    files = {"work/own.md": "Be brief.", "bin/claude": "#!/bin/sh\necho --system-prompt-snapshot"}
    command = ["claude", "-c", "--append-system-prompt-file", "own.md"]
    planned = await plan(command, {"CLAUDE_CODE_OAUTH_TOKEN": "made-up", "PATH": str(tmp_path / "bin")}, files)
    (tmp_path / "bin/claude").chmod(0o755)
    await planned.router.prepare()
    connection = Connection(routes=[], proxy_url="", grant=None, scratch=tmp_path, config=None)
    launched = planned.router.launch(command, connection, {}, "Stop by seven.").command
    assert Path(option(launched, "--append-system-prompt-file")).read_text() == "Be brief.\n\nStop by seven."
    assert option(launched, "--system-prompt-snapshot") == "off"


async def test_an_agent_that_exits_at_once_when_it_is_asked_gives_one_line(machine):
    (machine.work / ".codex").mkdir()
    (program := machine.root / "codex").write_text("#!/bin/sh\nexit 1\n")
    program.chmod(0o755)
    done = await machine.run(
        "--agent", "codex", env={"PATH": f"{machine.root}:{machine.env['PATH']}", "CODEX_API_KEY": KEY}
    )
    assert (done.status, len(done.err.splitlines()), "Codex did not report" in done.err) == (2, 1, True), done.err


async def test_codex_gets_a_provider_after_the_users_overrides(machine):
    machine.configure(1, RESPONSES)
    argv, env, _ = await launched(machine, "wrapper", "-c", "a=1", "exec", "task", options=["--agent", "Codex"])
    assert argv[:6] == ["exec", "task", "-c", "a=1", "-c", 'model_provider="tideover"']
    assert f'model_providers.tideover.base_url="{env["TIDEOVER_URL"]}/v1"' in argv
    assert f"model_providers.tideover.stream_idle_timeout_ms={TIMEOUT_MS}" in argv


async def test_opencode_gets_its_config_merged_with_the_users(machine):
    machine.configure(1)
    theirs = {"OPENCODE_CONFIG_CONTENT": '{"theme": "x", "provider": {"lab": {"options": {"mine": 1}}}}'}
    argv, env, _ = await launched(machine, "opencode", "run", "task", env=theirs)
    settings = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    options = settings["provider"]["lab"]["options"]
    assert (argv, settings["theme"], settings["model"], options["mine"]) == (["run", "task"], "x", "lab/m", 1)
    assert (options["chunkTimeout"], options["headerTimeout"], "timeout" in options) == (TIMEOUT_MS, TIMEOUT_MS, False)


async def test_a_users_own_pi_survives_with_its_settings_and_its_folder_unchanged(machine):
    (folder := machine.home / ".pi/agent").mkdir(parents=True)
    lab = {"baseUrl": "http://127.0.0.1:1/v1", "api": "openai-completions", "models": [{"id": "m", "maxTokens": 777}]}
    files = {
        "settings.json": '{"defaultProvider": "lab", "defaultModel": "m", "httpIdleTimeoutMs": 300}',
        "models.json": json.dumps({"providers": {"lab": lab}}),
        "auth.json": '{"lab": {"type": "api_key", "key": "their-stored-key"}}',
        "AGENTS.md": "Always say ahoy.",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    async with machine.provider("5xeof", "silence:1s", model=runs(COUNT), keepalive="1m") as provider:
        done = await machine.tideover("exec", "--", "pi", "--offline", "-p", "Go.", env={"PATH": clients.path()})
    assert (done.status, done.out, machine.ran()) == (0, ANSWER + "\n", 1)
    assert "2 turns, 5 retries" in done.err
    assert b"Always say ahoy." in provider.requests[0].raw
    assert quirks_of(provider.requests[0].headers["user-agent"]).reads_wording
    assert b"777" in provider.requests[0].raw
    assert {name: (folder / name).read_text() for name in files} == files
    assert list((folder / "sessions").rglob("*.jsonl"))
