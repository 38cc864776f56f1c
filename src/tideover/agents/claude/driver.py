"""Claude Code under ``tideover run``."""

import re
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path

from tideover.agents.claude.events import ClaudeReader
from tideover.agents.driver import Driver, Place, folder_in, write_session
from tideover.agents.routing.command_line import CommandLine
from tideover.budgets import MAX_LEASE, milliseconds
from tideover.wires.payloads import Json

_CHILD_RUN = (sys.executable, "-I", "-S", str(Path(__file__).with_name("child_run.py")))
_CONVERSATION = ("user", "assistant", "attachment", "system", "cost-state")
_LONGEST_FOLDER = 200


class ClaudeCode(Driver):
    name = "claude"
    title = "Claude Code"
    tested_version = "2.1.358"
    package = "@anthropic-ai/claude-code"
    reserved_flags = (
        *("-p", "--print", "--output-format", "--input-format", "-w", "--worktree", "--bg", "--background"),
        *("-r", "--resume", "-c", "--continue", "--session-id", "--fork-session", "--no-session-persistence"),
        *("--cloud", "--teleport", "--from-pr", "--desktop"),
    )
    thinking_levels = ("low", "medium", "high", "xhigh", "max")
    reports_deltas = True
    limits_commands = True
    why_hooks_are_off = "Look for disableAllHooks or allowManagedHooksOnly in its settings, --bare or --safe-mode."

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        state = folder_in(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json"
        return [folder_in(env, "CLAUDE_CONFIG_DIR", ".claude"), *filter(Path.exists, [state])]

    async def command_line(self, session: str | None) -> CommandLine:
        setup, hooks = self.setup, self.hooks
        arguments = [
            *("-p", "--output-format", "stream-json", "--verbose"),
            *self.permissions.arguments,
            *("--include-partial-messages", "--include-hook-events"),
            *(["--effort", setup.options.thinking] if setup.options.thinking else []),
            *setup.options.arguments,
            *(["--tools", "", "--strict-mcp-config"] if self.read_only else []),
            *(["--resume", session] if session else []),
        ]
        variables = {
            "BASH_DEFAULT_TIMEOUT_MS": str(milliseconds(setup.tool_timeout)),
            "BASH_MAX_TIMEOUT_MS": str(milliseconds(MAX_LEASE)),
            # Otherwise a command that times out is moved to the background, and keeps Claude Code from exiting.
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
        }
        commands = {event: hooks.inline(event) for event in ("SessionStart", "PostToolUse", "PostToolUseFailure")}
        commands["PreToolUse"] = hooks.inline("PreToolUse", *_CHILD_RUN)
        return self.routed(arguments, {"hooks": hooks.table(commands), "env": variables}, variables)

    def reader(self, session: str | None) -> ClaudeReader:
        return ClaudeReader()

    @classmethod
    def session_file(cls, place: Place, session: str) -> Path | None:
        return next(cls.home(place).glob(f"projects/*/{session}.jsonl"), None)

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        session, directory = str(uuid.uuid4()), str(place.directory)
        ours = {"sessionId": session, "cwd": directory}
        kept = [record | ours for record in records if record.get("type") in _CONVERSATION]
        if not kept:
            return None
        project = re.sub(r"[^A-Za-z0-9]", "-", directory)[:_LONGEST_FOLDER]
        write_session(cls.home(place) / "projects" / project / f"{session}.jsonl", kept)
        return session
