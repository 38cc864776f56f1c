"""Gemini CLI under ``tideover run``."""

import json
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tideover.agents.driver import Driver, Place, folder_in, write_session
from tideover.agents.gemini.events import GeminiReader
from tideover.agents.lines import SessionFile
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import CommandLine, take_option
from tideover.budgets import MAX_LEASE
from tideover.wires.payloads import Json

_PRELOAD = Path(__file__).with_name("preload.cjs")


class GeminiCli(Driver):
    name = "gemini"
    title = "Gemini CLI"
    tested_version = "0.72.0"
    package = "@google/gemini-cli"
    reserved_flags = (
        *("-p", "--prompt", "-i", "--prompt-interactive", "-o", "--output-format", "--acp", "--experimental-acp"),
        *("-r", "--resume", "--session-id", "--session-file", "-w", "--worktree"),
    )
    keeps_failed_prompt = False
    why_hooks_are_off = "Look for hooksConfig.enabled in its settings, or a sandbox."

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        return [folder_in(env, "GEMINI_CLI_HOME", "") / ".gemini"]

    async def command_line(self, session: str | None) -> CommandLine:
        setup, hooks = self.setup, self.hooks
        given = [*self.permissions.arguments, *setup.options.arguments]
        if self.read_only:
            _, (_, *rest) = take_option([self.name, *given], "--approval-mode", "--allowed-tools")
            given = [*(word for word in rest if word not in ("-y", "--yolo")), "--approval-mode", "default"]
        if session and (unpacked := self._unpacked(self.place, session)).exists():
            given += ["--session-file", str(unpacked)]
        elif session:
            given += ["--resume", session]
        hooks.brief(setup.briefing)  # it cannot add to its system prompt, and SessionStart would hide a /command
        settings: Json = {
            "hooks": hooks.table({event: hooks.command(event) for event in ("BeforeAgent", "BeforeTool", "AfterTool")}),
            # Its own limit counts silence. tool_timeout takes its place.
            "tools": {"shell": {"inactivityTimeout": MAX_LEASE}},
            # When it retries a stream that was cut after a tool call, it runs the calls of both attempts.
            "general": {"maxAttempts": 1},
        }
        # Its own detector stops a model that only waits for a job. The run has one that can tell the difference.
        own = json_settings.read_if_there(self.home(self.place) / "settings.json")
        if json_settings.at(own, "model", "disableLoopDetection") is None:
            settings["model"] = {"disableLoopDetection": True}
        preload = f"--require {json.dumps(str(_PRELOAD), ensure_ascii=False)}"
        variables = {
            "NODE_OPTIONS": f"{setup.route.env.get('NODE_OPTIONS', '')} {preload}".strip(),
            # Otherwise it runs as a child of itself, and takes seconds to stop.
            "GEMINI_CLI_NO_RELAUNCH": "true",
        }
        return self.routed(["-o", "stream-json", "--skip-trust", *given], settings, variables)

    def reader(self, session: str | None) -> GeminiReader:
        return GeminiReader(SessionFile(partial(self.session_file, self.place), session))

    @classmethod
    def session_file(cls, place: Place, session: str) -> Path | None:
        """A file's name has only the start of the id. A resume leaves a nearly empty one beside it."""
        files = [
            *cls.home(place).glob(f"tmp/*/chats/session-*-{session[:8]}.jsonl"),
            *filter(Path.exists, [cls._unpacked(place, session)]),
        ]
        return max(files, key=lambda file: file.stat().st_size, default=None)

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        """Gemini CLI copies the file into a session of its own, whose id it reports at its next launch."""
        if "sessionId" not in records[0]:
            return None
        session = str(uuid.uuid4())
        header = {key: records[0].get(key) for key in ("projectHash", "startTime", "lastUpdated", "kind")}
        write_session(
            cls._unpacked(place, session), [header | {"sessionId": session}, *map(_without_folders, records[1:])]
        )
        return session

    @classmethod
    def _unpacked(cls, place: Place, session: str) -> Path:
        return place.folder / f"unpacked-{session}.jsonl"


def _without_folders(record: Json) -> Json:
    """A session can name more folders for the agent to work in."""
    kept = {key: value for key, value in record.items() if key not in ("directories", "sessionId")}
    return kept | {"$set": _without_folders(kept["$set"])} if isinstance(kept.get("$set"), dict) else kept
