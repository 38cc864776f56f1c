"""Gemini CLI under ``tideover run``."""

import json
from pathlib import Path

from tideover.agents.gemini.events import SHELL, GeminiReader
from tideover.agents.oneshot.agent import driver
from tideover.agents.oneshot.command import Command, Invocation
from tideover.agents.routing.command_line import take_option
from tideover.budgets import MAX_LEASE

_NO_ROLLBACK = Path(__file__).with_name("no-rollback.cjs")
_SWITCHES = ("-y", "--yolo")
_WITH_VALUES = ("--approval-mode", "--allowed-tools")


class GeminiCli(Command):
    name = "gemini"
    title = "Gemini CLI"
    tested_version = "0.72.0"
    package = "@google/gemini-cli"
    reserved_flags = (
        *("-p", "--prompt", "-i", "--prompt-interactive", "-o", "--output-format", "--acp", "--experimental-acp"),
        *("-r", "--resume", "--session-id", "--session-file", "-w", "--worktree"),
    )
    permission_flags = (*_SWITCHES, *_WITH_VALUES)
    default_permissions = "may read, edit, run commands and use its other tools"
    untimed_tool = SHELL
    keeps_failed_prompt = False
    why_hooks_are_off = "Look for hooksConfig.enabled in its settings, or a sandbox."

    async def invocation(self, session: str | None, *, read_only: bool) -> Invocation:
        theirs = [*self.setup.options.arguments]
        if read_only:
            _, (_, *rest) = take_option([self.name, *theirs], *_WITH_VALUES)
            theirs = [*(word for word in rest if word not in _SWITCHES), "--approval-mode", "default"]
        elif not self.own_permissions(self.setup.options):
            # --allowed-tools looks narrower, but it beats the user's deny rules, and this mode does not.
            theirs += ["--approval-mode", "yolo"]
        arguments = ["-o", "stream-json", "--skip-trust", *theirs, *(["--resume", session] if session else [])]
        # The model hooks run for every chunk. They are needed only where no proxy checks that a stream is whole.
        of_model = ("BeforeModel", "AfterModel") if self.setup.route.direct else ()
        settings = {
            "hooks": self.orders.hooks("SessionStart", "BeforeTool", "AfterTool", *of_model),
            # Its own limit counts silence. tool_timeout takes its place.
            "tools": {"shell": {"inactivityTimeout": MAX_LEASE}},
            # When it retries a stream that was cut after a tool call, it runs the calls of both attempts.
            "general": {"maxAttempts": 1},
        }
        preload = f"--require {json.dumps(str(_NO_ROLLBACK), ensure_ascii=False)}"
        variables = {
            "NODE_OPTIONS": f"{self.setup.route.env.get('NODE_OPTIONS', '')} {preload}".strip(),
            # Otherwise it runs as a child of itself, and takes seconds to stop.
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
        return Invocation(arguments, settings, variables)

    def reader(self) -> GeminiReader:
        return GeminiReader(self.orders.finish_reason)


DRIVER = driver(GeminiCli)
