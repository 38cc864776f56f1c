"""Codex under ``tideover run``."""

import json
import time
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tideover.agents.codex.events import CodexReader
from tideover.agents.codex.subagents import Subagents
from tideover.agents.codex.survey import list_hooks
from tideover.agents.driver import Driver, Place, folder_in, write_session
from tideover.agents.lines import SessionFile
from tideover.agents.routing.command_line import CommandLine, take_option
from tideover.wires.payloads import Json, obj

_EVENTS = ("SessionStart", "PreToolUse", "PostToolUse")
_SWITCHES = ("--approve-for-me", "--dangerously-bypass-approvals-and-sandbox", "--yolo", "--full-auto")
_READ_ONLY = ('sandbox_mode="read-only"', "features.shell_tool=false", 'approval_policy="never"')
_HEADER = ("timestamp", "originator", "cli_version", "source", "base_instructions")


class Codex(Driver):
    name = "codex"
    title = "Codex"
    tested_version = "0.177.3"
    package = "@openai/codex"
    reserved_flags = (
        *("exec", "resume", "fork", "review", "--last", "--json", "--ephemeral"),
        *("-C", "--cd", "--worktree", "--cloud", "--remote"),
    )
    thinking_levels = ("minimal", "low", "medium", "high", "xhigh", "max")
    why_hooks_are_off = "Look for features.hooks in its config.toml, or a rule that allows only managed hooks."

    _listed: list[Json] | None = None

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        names = ["CODEX_HOME", *{"CODEX_SQLITE_HOME"} & env.keys()]
        return [folder_in(env, name, ".codex") for name in names]

    async def command_line(self, session: str | None) -> CommandLine:
        setup = self.setup
        given = [*setup.options.arguments, *self.permissions.arguments]
        theirs, rest = take_option([self.name, *given], "-c", "--config")
        self.hooks.brief(setup.briefing if session else "")  # a session keeps its first developer instructions
        commands = {event: self.hooks.command(event) for event in _EVENTS}
        ours = [
            f'hooks.{event}=[{{hooks=[{{type="command",command={_quoted(commands[event])}}}]}}]' for event in _EVENTS
        ]
        if self._listed is None:
            self._listed = await list_hooks(setup, _as_options([*theirs, *ours]))
        ours.append(_trust([hook for hook in self._listed if hook.get("command") in commands.values()]))
        if setup.options.thinking:
            ours.append(f'model_reasoning_effort="{setup.options.thinking}"')
        if self.read_only:
            rest = [word for word in take_option(rest, "-s", "--sandbox")[1] if word not in _SWITCHES]
            ours += _READ_ONLY
        # It refuses a flag that is given twice.
        flags = [*rest[1:], *(flag for flag in ("--json", "--skip-git-repo-check") if flag not in rest)]
        # Without -C, it would run commands in the folder where the session began.
        resume = ["-C", str(setup.directory), "resume", session] if session else []
        # Overrides after a subcommand replace those before it, so all of them go last.
        return self.routed(["exec", *flags, *resume, "-", *_as_options([*theirs, *ours])], {}, {})

    def reader(self, session: str | None) -> CodexReader:
        return CodexReader(
            SessionFile(partial(self.session_file, self.place), session), Subagents(self.home(self.place))
        )

    @classmethod
    def session_file(cls, place: Place, session: str) -> Path | None:
        days = sorted(cls.home(place).glob("sessions/*/*/*"), reverse=True)
        return next((file for day in days for file in day.glob(f"rollout-*-{session}.jsonl")), None)

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        if records[0].get("type") != "session_meta":
            return None
        session, theirs = str(uuid.uuid4()), obj(records[0].get("payload"))
        header = {key: theirs[key] for key in _HEADER if key in theirs}
        header |= {"id": session, "session_id": session, "cwd": str(place.directory)}
        said = [record for record in records if record.get("type") in ("response_item", "compacted")]
        kept = [record | {"ordinal": n} for n, record in enumerate([records[0] | {"payload": header}, *said])]
        write_session(
            cls.home(place) / time.strftime(f"sessions/%Y/%m/%d/rollout-%Y-%m-%dT%H-%M-%S-{session}.jsonl"), kept
        )
        return session


def _trust(hooks: list[Json]) -> str:
    """Codex skips a hook that the user has not trusted. This override trusts these, for one launch."""
    entries = [f"{_quoted(hook.get('key'))}={{trusted_hash={_quoted(hook.get('currentHash'))}}}" for hook in hooks]
    return f"hooks.state={{{','.join(entries)}}}"


def _as_options(overrides: list[str]) -> list[str]:
    return [word for override in overrides for word in ("-c", override)]


def _quoted(value: object) -> str:
    """A TOML string."""
    return json.dumps(str(value), ensure_ascii=False)
