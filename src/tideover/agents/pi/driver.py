"""pi under ``tideover run``: on a private folder if a provider was chosen, and otherwise on the user's own set-up."""

import secrets
from collections.abc import Mapping
from pathlib import Path

from tideover.agents.driver import Driver, Place, Say, folder_in, write_session
from tideover.agents.pi import install, settings
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import CommandLine
from tideover.budgets import MAX_LEASE
from tideover.wires.payloads import Json

_EXTENSION = Path(__file__).with_name("extension.js")
# pi's own retry is off, so that one ladder and one classifier decide.
_SETTINGS: Json = {"retry": {"enabled": False, "provider": {"maxRetries": 0}}, "cacheWarming": "off"}


class Pi(Driver):
    """A session's id is the name of its file in the private folder."""

    name = "pi"
    title = "pi"
    tested_version = install.PI_VERSION
    reserved_flags = (
        *("--mode", "-p", "--print", "--provider", "--model", "--api-key", "--agent-dir", "--no-session", "--session"),
        *("-c", "--continue", "-r", "--resume", "--fork"),
    )
    thinking_levels = settings.THINKING_LEVELS
    tags_calls = True
    reports_deltas = True
    limits_commands = True

    small_window = False
    """Once set, a compaction keeps only the last message as it is."""

    @classmethod
    async def find(cls, say: Say) -> list[str]:
        return await install.pi_command(say)

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        return [folder_in(env, "PI_CODING_AGENT_DIR", ".pi")]

    async def command_line(self, session: str | None) -> CommandLine:
        assert session is not None
        setup, route = self.setup, self.setup.route
        arguments = [
            *("--mode", "rpc", "--session", str(setup.folder / session), "-e", str(_EXTENSION)),
            *(["--thinking", setup.options.thinking] if setup.options.thinking else []),
            *self.permissions.arguments,
        ]
        compaction: Json = {"keepRecentTokens": 1} if self.small_window else {}
        if route.chosen or not setup.compaction:
            compaction["enabled"] = setup.compaction
        ours, variables = _SETTINGS | {"compaction": compaction}, {"TIDEOVER_HOOKS": str(self.hooks.folder)}
        if not route.chosen:
            return self.routed([*arguments, "--offline", *setup.options.arguments], ours, variables)

        grant, folder = route.grant, setup.folder / "pi"
        assert grant.model is not None
        folder.mkdir(exist_ok=True)
        layers = [settings.timeouts(MAX_LEASE), self.permissions.settings, ours]
        json_settings.write(folder / "settings.json", json_settings.layered(layers))
        provider = settings.provider(route.url, grant, grant.model, thinks=setup.options.thinking not in (None, "off"))
        json_settings.write(folder / "models.json", {"providers": {grant.provider: provider}})
        arguments += [*settings.QUIET, "--provider", grant.provider, "--model", grant.model, *setup.options.arguments]
        arguments += ["--append-system-prompt", setup.briefing] if setup.briefing else []
        return CommandLine([*setup.program, *arguments], route.env | variables | {"PI_CODING_AGENT_DIR": str(folder)})

    @classmethod
    def session_file(cls, place: Place, session: str) -> Path | None:
        file = place.folder / session
        return file if file.name == session and file.is_file() else None

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        if records[0].get("type") != "session":
            return None
        header = {key: records[0].get(key) for key in ("type", "version", "timestamp")}
        header |= {"id": secrets.token_hex(16), "cwd": str(place.directory)}
        # pi goes on with the model that its session names last, or with the user's if it has no such model.
        forget = {"type": "model_change", "provider": "none", "modelId": "none", "timestamp": header["timestamp"]}
        forget |= {"id": secrets.token_hex(4), "parentId": records[-1].get("id")}
        write_session(place.folder / (session := new_session()), [header, *records[1:], forget])
        return session


def new_session() -> str:
    return f"session-{secrets.token_hex(4)}.jsonl"
