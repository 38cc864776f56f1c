"""Codex under ``tideover run``."""

import json

from tideover.agents.codex.events import SHELL, CodexReader
from tideover.agents.codex.survey import Survey, survey
from tideover.agents.oneshot.agent import driver
from tideover.agents.oneshot.command import Command, Invocation, flags_among
from tideover.agents.protocol import Options
from tideover.agents.routing.command_line import take_option
from tideover.wires.payloads import Json

_EVENTS = ("SessionStart", "PreToolUse", "PostToolUse")
_NEVER_ASK = 'approval_policy="never"'
_SANDBOX = ("-s", "--sandbox")
_SWITCHES = ("--approve-for-me", "--dangerously-bypass-approvals-and-sandbox", "--yolo", "--full-auto")
_PERMISSION_KEYS = ("sandbox_mode", "default_permissions")


class Codex(Command):
    name = "codex"
    title = "Codex"
    tested_version = "0.177.3"
    package = "@openai/codex"
    reserved_flags = (
        *("exec", "resume", "fork", "review", "--last", "--json", "--ephemeral"),
        *("-C", "--cd", "--worktree", "--cloud", "--remote"),
    )
    permission_flags = (*_SANDBOX, *_SWITCHES)
    default_permissions = "may read, edit and run commands in its sandbox"
    thinking_levels = ("minimal", "low", "medium", "high", "xhigh", "max")
    untimed_tool = SHELL
    why_hooks_are_off = "Look for features.hooks in its config.toml, or a rule that allows only managed hooks."

    _survey: Survey | None = None

    @classmethod
    def own_permissions(cls, options: Options) -> list[str]:
        values, _ = take_option([cls.name, *options.arguments], "-c", "--config")
        return super().own_permissions(options) + flags_among(values, _PERMISSION_KEYS)

    async def invocation(self, session: str | None, *, read_only: bool) -> Invocation:
        options = self.setup.options
        theirs, rest = take_option([self.name, *options.arguments], "-c", "--config")
        command = self.orders.hook_command
        ours = [f'hooks.{event}=[{{hooks=[{{type="command",command={_quoted(command)}}}]}}]' for event in _EVENTS]
        self._survey = self._survey or await survey(self.setup, _as_options([*theirs, *ours]))
        ours.append(_trust([hook for hook in self._survey.hooks if hook.get("command") == command]))
        if options.thinking:
            ours.append(f'model_reasoning_effort="{options.thinking}"')
        if read_only:
            rest = [word for word in take_option(rest, *_SANDBOX)[1] if word not in _SWITCHES]
            ours += ['sandbox_mode="read-only"', "features.shell_tool=false", _NEVER_ASK]
        elif not self.own_permissions(options):
            ours += [*self._sandbox(self._survey), _NEVER_ASK]
        # It refuses a flag that is given twice.
        flags = [*rest[1:], *(flag for flag in ("--json", "--skip-git-repo-check") if flag not in rest)]
        resume = ["resume", session] if session else []
        # Overrides after a subcommand replace those before it, so all of them go last.
        return Invocation(["exec", *flags, *resume, "-", *_as_options([*theirs, *ours])])

    def reader(self) -> CodexReader:
        return CodexReader()

    def _sandbox(self, found: Survey) -> list[str]:
        """A sandbox mode would replace the user's permission profile, and with it the paths that the profile denies."""
        if not found.settings:
            self.note("Codex did not report its settings, so it has the permissions that they give it.")
        elif profile := found.settings.get("default_permissions"):
            self.note(f"Codex has the permissions of your profile {profile}.")
        else:
            return ['sandbox_mode="workspace-write"']
        return []


def _trust(hooks: list[Json]) -> str:
    """Codex skips a hook that the user has not trusted. This override trusts these, for one launch."""
    entries = [f"{_quoted(hook.get('key'))}={{trusted_hash={_quoted(hook.get('currentHash'))}}}" for hook in hooks]
    return f"hooks.state={{{','.join(entries)}}}"


def _as_options(overrides: list[str]) -> list[str]:
    return [word for override in overrides for word in ("-c", override)]


def _quoted(value: object) -> str:
    """A TOML string."""
    return json.dumps(str(value), ensure_ascii=False)


DRIVER = driver(Codex)
