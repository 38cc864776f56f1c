"""The limits that a user has set hold for the real agents under ``run``: ``make test-agents``."""

import json
import shutil
import sys

import pytest

from tests.support import clients, setups
from tests.support.driven import driven, write
from tests.support.machine import BIN, COUNT
from tideover.faults.model import ANSWER, Answer, runs
from tideover.process import landlock

pytestmark = pytest.mark.agents
DENY = {"deny": ["Bash(touch *)"]}
GEMINI_ASKS = '[[rule]]\ntoolName = "run_shell_command"\ncommandPrefix = "touch"\ndecision = "ask_user"\npriority = 100'
IN_LANDLOCK = """import os, pathlib, sys
from tideover.process import landlock, reaper
with landlock.ruleset([pathlib.Path("/")]) as anywhere:
    reaper.restrict(anywhere)
os.execv(sys.argv[1], sys.argv[1:])"""


def in_project(machine, path, content):
    write(machine, f"../work/{path}", content)


def repository(machine):
    machine.git("init")
    machine.git("add", "-A")
    machine.git("commit", "--allow-empty", "-m", "First")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"cleanupPeriodDays": "30", "permissions": DENY}), "cleanupPeriodDays"),
        (json.dumps({"permissions": DENY})[:-1] + ",}", "malformed JSON"),
        (json.dumps({"permissions": {"deny": ["Bash(touch *"]}}), "Invalid permission rule"),
    ],
    ids=["wrong-type", "trailing-comma", "broken-rule"],
)
async def test_a_run_is_refused_if_claude_code_would_skip_a_rule(machine, text, words):
    async with driven(machine, "claude", model=runs("touch made")) as it:
        write(machine, ".claude/settings.json", text)
        done = await it.run()
    assert (done.status, words in done.err, ".claude/settings.json" in done.err) == (2, True, True), done.err
    assert it.lab.requests == []


async def test_asking_claude_code_about_its_settings_calls_no_cloud(machine):
    async with (lab := setups.Provider()).listening() as port:
        _, env = setups.CLOUDS[0].install(machine, port)
        write(
            machine,
            ".claude/settings.json",
            {"env": setups.CLOUDS[0].env | {"ANTHROPIC_BEDROCK_BASE_URL": env["ANTHROPIC_BEDROCK_BASE_URL"]}},
        )
        done = await machine.tideover("doctor", env=env)
    assert ("ready. Claude Code's calls go to bedrock" in done.out, lab.requests) == (True, []), done.out


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("claude", {"permissions": {"ask": ["Bash(touch *)"]}}),
        ("claude", {"permissions": {"defaultMode": "default", "allow": ["Bash(echo *)", "Edit(count)"]}}),
        ("opencode", {"permission": {"bash": {"touch *": "ask"}}}),
        ("gemini", {}),
    ],
    ids=["claude-rule", "claude-mode", "opencode", "gemini"],
)
async def test_what_the_user_wants_to_be_asked_about_is_refused_and_the_rest_runs(machine, agent, settings):
    async with driven(machine, agent, model=runs("touch made", COUNT), settings=settings) as it:
        write(machine, ".gemini/policies/own.toml", GEMINI_ASKS)
        done = await it.run()
    assert ((machine.work / "made").exists(), machine.ran()) == (False, 1), done.err


async def test_codex_keeps_the_read_only_mode_of_a_project_whether_or_not_it_trusts_it(machine):
    in_project(machine, ".codex/config.toml", 'sandbox_mode = "read-only"')
    repository(machine)
    async with driven(machine, "codex", model=runs(COUNT)) as it:
        untrusted = await it.run()
        with (machine.home / ".codex/config.toml").open("a") as file:
            file.write(f'\n[projects."{machine.work}"]\ntrust_level = "trusted"')
        trusted = await it.run("--worktree")
        assert ("-- --trust" in untrusted.err, "-- --sandbox workspace-write" in trusted.err) == (True, True), (
            trusted.err
        )
        assert (untrusted.status, trusted.status, it.lab.requests) == (2, 2, [])
        lifted = await it.run(more=["--sandbox", "workspace-write"])
    assert (lifted.status, machine.ran()) == (0, 1), lifted.err


async def test_codex_works_in_its_sandbox_in_a_worktree(machine):
    repository(machine)
    async with driven(machine, "codex", model=runs(COUNT)) as it:
        done = await it.run("--worktree")
    assert (done.status, done.record["guard"], machine.ran()) == (0, "agent", 0), done.err
    assert machine.git("show", f"tideover/{done.record['id']}:count") == "ran"


async def test_allow_write_reaches_codexs_sandbox_beside_the_users_own_roots(machine):
    folders = [machine.home / name for name in ("own", "allowed", "other")]
    for folder in folders:
        folder.mkdir()
    roots = {"writable_roots": [str(folders[0])], "exclude_slash_tmp": True}
    settings = "\n".join(f"sandbox_workspace_write.{key} = {json.dumps(value)}" for key, value in roots.items())
    model = runs("; ".join(f"touch {folder}/made" for folder in folders))
    async with driven(machine, "codex", model=model, settings=settings) as it:
        done = await it.run("--allow-write", folders[1])
    assert [(folder / "made").exists() for folder in folders] == [True, True, False], done.err


@pytest.mark.skipif(sys.platform != "linux" or not landlock.works(), reason="Landlock is what stops the sandbox")
async def test_where_codexs_sandbox_cannot_start_the_guard_takes_its_place(machine):
    (machine.home / "thesis").mkdir()
    async with driven(machine, "codex", model=runs(f"{COUNT}; touch {machine.home}/thesis/made")):
        inside = [sys.executable, "-c", IN_LANDLOCK, BIN / "tideover", "run", clients.TASK, "--agent", "codex"]
        done = await setups.alone(machine, inside, {})
        explicit = await setups.alone(machine, [*inside, "--", "-s", "workspace-write"], {})
    assert (done.status, machine.ran(), "sandbox cannot start here" in done.err) == (0, 1, True), done.err
    assert (explicit.status, "--sandbox danger-full-access" in explicit.err) == (2, True), explicit.err
    assert not (machine.home / "thesis/made").exists()


async def test_an_untrusted_folder_cannot_send_gemini_clis_key_elsewhere(machine):
    async with driven(machine, "gemini") as it:
        machine.env |= setups.environment(port := machine.env["GOOGLE_GEMINI_BASE_URL"].rpartition(":")[2])
        del machine.env["GOOGLE_GEMINI_BASE_URL"]
        in_project(machine, ".gemini/.env", f"GOOGLE_GEMINI_BASE_URL=http://127.0.0.1:{port}/other")
        refused = await it.run()
        write(machine, ".gemini/settings.json", clients.GEMINI_QUIET)
        wrapped = await machine.tideover("exec", "--", *clients.GEMINI.command)
    assert (refused.status, wrapped.status, it.lab.requests) == (2, 2, []), refused.err


async def test_gemini_clis_project_rules_hold_in_a_worktree_of_a_trusted_folder(machine):
    in_project(machine, ".gemini/settings.json", {"tools": {"exclude": ["run_shell_command"]}})
    repository(machine)
    write(machine, ".gemini/trustedFolders.json", {str(machine.work): "TRUST_FOLDER"})
    async with driven(machine, "gemini", model=runs("touch made")) as it:
        done = await it.run("--worktree")
    assert (len(it.lab.requests), list(machine.root.rglob("made"))) == (2, []), done.err


async def test_pis_project_extensions_and_instructions_hold_in_a_worktree_of_a_trusted_folder(machine):
    gate = 'export default (pi) => pi.on("tool_call", (it) => ({block: it.input.command.startsWith("touch")}));'
    in_project(machine, ".pi/extensions/gate.js", gate)
    in_project(machine, ".pi/APPEND_SYSTEM.md", "Write in French.")
    repository(machine)
    write(machine, ".pi/agent/trust.json", {str(machine.work): True})
    async with driven(machine, "pi", model=runs("touch made", COUNT)) as it:
        done = await it.run("--worktree")
    assert [file.name for name in ("made", "count") for file in machine.root.rglob(name)] == ["count"], done.err
    assert b"Write in French." in it.lab.requests[0].raw


@pytest.mark.skipif(
    sys.platform == "linux" and not all(map(shutil.which, ["bwrap", "socat"])), reason="its sandbox needs both"
)
async def test_with_its_own_sandbox_claude_code_writes_only_where_it_is_allowed(machine):
    folders = [machine.work, machine.home / "allowed", machine.home / "other"]
    steps = [Answer("", "Write", {"file_path": str(folder / "written"), "content": "x"}) for folder in folders]
    command = "; ".join(f"touch {folder}/touched" for folder in folders)
    steps += [Answer("", "Bash", {"command": command, "dangerouslyDisableSandbox": True}), Answer(ANSWER)]
    for folder in folders[1:]:
        folder.mkdir()
    settings = {"sandbox": {"enabled": True}}
    async with driven(
        machine, "claude", model=lambda prompt: steps[min(prompt.tool_results, 4)], settings=settings
    ) as it:
        done = await it.run("--allow-write", folders[1])
    assert [len([*folder.glob("written"), *folder.glob("touched")]) for folder in folders] == [2, 2, 0], done.err
