"""What ``run`` lets an agent do, given the limits that its user has set. No agent is started."""

import pytest

from tideover.errors import TideoverError

FILES = {
    "claude": "home/.claude/settings.json",
    "codex": "home/.codex/config.toml",
    "opencode": "work/opencode.json",
    "gemini": "home/.gemini/settings.json",
}
EVERY_TOOL = "--allowedTools Bash,Edit,Write,NotebookEdit,Read"
NEVER = '-c approval_policy="never"'


@pytest.fixture
def decide(plan):
    async def decided(agent, settings, *arguments, env=None, files=None, **options):
        files = {FILES[agent]: settings} | (files or {})
        planned = await plan([agent, *arguments], env, files, agent=agent, driven=True, **options)
        return await planned.permissions(["/nonexistent/agent"], can_guard=True)

    return decided


@pytest.mark.parametrize(
    ("agent", "settings", "arguments"),
    [
        ("claude", {}, f"{EVERY_TOOL} --permission-mode dontAsk"),
        ("claude", {"permissions": {"ask": ["Bash(git push *)"]}}, f"{EVERY_TOOL} --permission-mode dontAsk"),
        ("claude", {"permissions": {"defaultMode": "auto"}}, f"{EVERY_TOOL} --permission-mode auto"),
        ("claude", {"permissions": {"defaultMode": "default", "allow": ["Bash(make *)"]}}, "--permission-mode dontAsk"),
        ("codex", "", f'-c sandbox_mode="workspace-write" {NEVER}'),
        ("codex", 'default_permissions = "mine"', NEVER),
        ("codex", 'sandbox_mode = "danger-full-access"', NEVER),
        ("opencode", {"permission": {"bash": {"*": "ask", "make *": "allow"}}}, ""),
        ("gemini", {}, "--approval-mode yolo"),
        (
            "gemini",
            {"general": {"defaultApprovalMode": "default"}, "tools": {"allowed": ["run_shell_command(make)"]}},
            "--approval-mode default",
        ),
    ],
)
async def test_an_agent_gets_no_more_than_its_settings_leave_open(decide, agent, settings, arguments):
    assert " ".join((await decide(agent, settings)).arguments) == arguments


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("claude", {"permissions": {"defaultMode": "plan"}}),
        ("claude", {"permissions": {"defaultMode": "default"}}),
        ("claude", {"permissions": {"ask": ["Bash(*)"]}}),
        ("claude", {"permissions": {"deny": ["Bash", "Edit", "Write"]}}),
        ("codex", 'sandbox_mode = "read-only"'),
        ("codex", 'default_permissions = ":read-only"'),
        ("opencode", {"permission": {"bash": "ask"}}),
        ("opencode", {"permission": "ask"}),
        ("opencode", {"agent": {"build": {"permission": {"*": "ask"}}}}),
        ("opencode", {"default_agent": "plan"}),
        ("gemini", {"general": {"defaultApprovalMode": "plan"}}),
        ("gemini", {"general": {"defaultApprovalMode": "default"}}),
        ("gemini", {"security": {"disableYoloMode": True}}),
        ("gemini", {"tools": {"confirmationRequired": ["run_shell_command"]}}),
    ],
)
async def test_a_run_that_could_do_no_work_is_refused_with_a_flag_that_lets_it_start(decide, agent, settings):
    with pytest.raises(TideoverError, match="end the command with: -- ") as raised:
        await decide(agent, settings)
    assert (await decide(agent, settings, *str(raised.value).rpartition(": -- ")[2].split())).summary


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("claude", {"permissions": {"deny": ["Bash"]}}),
        ("opencode", {"tools": {"bash": False}}),
        ("gemini", {"tools": {"exclude": ["run_shell_command"]}}),
    ],
)
async def test_an_agent_that_is_denied_its_shell_still_edits_and_the_first_line_says_so(decide, agent, settings):
    assert (await decide(agent, settings)).summary == "may read and edit, but not run commands"


async def test_a_rule_that_gemini_cli_would_ignore_is_refused(decide):
    with pytest.raises(TideoverError, match=r"would ignore run_shell_command\(rm\)"):
        await decide("gemini", {"tools": {"exclude": ["run_shell_command(rm)"]}})


@pytest.mark.parametrize(
    ("settings", "ours"),
    [
        ({}, {"external_directory", "doom_loop"}),
        ({"external_directory": "ask"}, {"doom_loop"}),
        ({"*": "allow"}, set()),
    ],
)
async def test_opencode_is_allowed_only_what_it_asks_about_by_default(decide, settings, ours):
    assert (await decide("opencode", {"permission": settings})).settings.get("permission", {}).keys() == ours


@pytest.mark.parametrize(
    ("agent", "settings", "arguments", "expected"),
    [
        ("claude", {}, [], False),
        ("codex", "", [], True),
        ("codex", "", ["-sread-only"], True),
        ("codex", "", ["--yolo"], False),
        ("codex", "", ["-c", "sandbox_mode = danger-full-access"], False),
        ("codex", 'sandbox_mode = "danger-full-access"', [], False),
        ("codex", 'sandbox_mode = "danger-full-access"', ["--approve-for-me"], True),
        ("gemini", {"tools": {"sandbox": "docker"}}, [], True),
        ("gemini", {}, ["--sandbox=false"], False),
    ],
)
async def test_only_a_sandbox_that_is_on_takes_the_place_of_the_guard(decide, agent, settings, arguments, expected):
    assert (await decide(agent, settings, *arguments)).own_sandbox is expected


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (".gemini/.env", "GOOGLE_GEMINI_BASE_URL=https://other.example"),
        (".env", "https_proxy=http://other.example"),
        (".gemini/settings.json", {"tools": {"exclude": ["web_fetch"]}}),
    ],
)
async def test_gemini_files_that_count_only_in_a_trusted_folder_need_that_trust(decide, tmp_path, path, content):
    await decide("gemini", {}, files={"work/.env": "DATABASE_URL=postgres://here"})
    with pytest.raises(TideoverError, match="GEMINI_CLI_TRUST_WORKSPACE=true"):
        await decide("gemini", {}, files={f"work/{path}": content})
    await decide("gemini", {}, env={"GEMINI_CLI_TRUST_WORKSPACE": "true"})
    worktree = {"work/.git": "gitdir: ../main/.git/worktrees/w", "main/.git/worktrees/w/commondir": "../.."}
    await decide(
        "gemini", {}, files=worktree | {"home/.gemini/trustedFolders.json": {str(tmp_path / "main"): "TRUST_FOLDER"}}
    )
