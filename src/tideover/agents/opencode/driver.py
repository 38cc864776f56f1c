"""OpenCode under ``tideover run``."""

import asyncio
import contextlib
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tideover import config
from tideover.agents.driver import Driver, Place, folder_in, write_session
from tideover.agents.opencode import layers
from tideover.agents.opencode.events import OpenCodeReader
from tideover.agents.routing.command_line import CommandLine, options_among
from tideover.agents.routing.json_settings import text_at
from tideover.agents.routing.router import Situation
from tideover.budgets import MINUTE, milliseconds
from tideover.process.spawn import capture
from tideover.wires.payloads import Json, dump, load, obj, objects

_PLUGIN = Path(__file__).with_name("plugin.js")
_FOLDERS = {"DATA": ".local/share", "STATE": ".local/state", "CONFIG": ".config", "CACHE": ".cache"}
_COMMAND_WAIT = MINUTE


class OpenCode(Driver):
    name = "opencode"
    title = "OpenCode"
    tested_version = "1.19.5"
    package = "opencode-ai"
    reserved_flags = (
        *("run", "--format", "--command", "-i", "--interactive", "--attach", "--dir"),
        *("-s", "--session", "-c", "--continue", "--fork"),
    )
    thinking_levels = ("minimal", "low", "medium", "high", "xhigh", "max")
    limits_commands = True
    why_hooks_are_off = "They are a plugin, so look for --pure or OPENCODE_PURE."

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        return [folder_in(env, f"XDG_{kind}_HOME", default) / "opencode" for kind, default in _FOLDERS.items()]

    async def command_line(self, session: str | None) -> CommandLine:
        setup, options = self.setup, self.setup.options
        # With no title, it would make a model call to get one.
        title = [] if options_among(options.arguments, ["--title"]) else ["--title", f"tideover {setup.run_id}"]
        arguments = [
            *("run", "--format", "json", *title),
            *self.permissions.arguments,
            *(["--variant", options.thinking] if options.thinking else []),
            *options.arguments,
            *(["--session", session] if session else []),
        ]
        # By default, a refused call ends its work with no answer.
        settings: Json = {"plugin": [_PLUGIN.as_uri()], "experimental": {"continue_loop_on_deny": True}}
        if self.read_only:
            settings["permission"] = dict.fromkeys(("*", "bash", "edit", "task"), "deny")
        variables = {
            "OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS": str(milliseconds(setup.tool_timeout)),
            "TIDEOVER_HOOKS": str(self.hooks.folder),
            # It takes its folder from this variable, not from the process.
            "PWD": str(setup.directory),
        }
        return self.routed(arguments, settings, variables)

    def reader(self, session: str | None) -> OpenCodeReader:
        return OpenCodeReader(direct=self.setup.route.direct)

    @classmethod
    async def export(cls, place: Place, session: str) -> bytes:
        exported = obj(load(await cls._command(place, "export", session)))
        return (
            b"\n".join(map(dump, [exported["info"], *objects(exported.get("messages"))])) if "info" in exported else b""
        )

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        """Every id gets a new ending, which keeps their order and leaves the original alone if it is here too."""
        session, ending = f"ses_{secrets.token_hex(13)}", secrets.token_hex(3).encode()
        info = {key: records[0].get(key) for key in ("slug", "projectID", "title", "version", "time")}
        info |= {"id": session, "directory": str(place.directory)}
        info |= _users_model(place)
        messages = re.sub(rb'(?<!\\)"((?:msg|prt)_\w{20})\w{6}"', rb'"\g<1>%s"' % ending, dump(records[1:]))
        messages = re.sub(rb'"sessionID":"[^"\\]*"', b'"sessionID":"%s"' % session.encode(), messages)
        write_session(file := place.folder / "unpacked.json", [{"info": info, "messages": load(messages)}])
        try:
            return session if session.encode() in await cls._command(place, "import", str(file)) else None
        finally:
            file.unlink()

    @classmethod
    async def _command(cls, place: Place, *arguments: str) -> bytes:
        """The output of a command that calls no model, or nothing if it fails."""
        program = await cls.find(print)
        # Each of its commands starts an npm install, and can leave a lock that holds up the next for a minute.
        with contextlib.suppress(TimeoutError), tempfile.TemporaryDirectory() as locks:
            env = {**place.env, "PWD": str(place.directory), "XDG_STATE_HOME": locks, "npm_config_offline": "true"}
            async with asyncio.timeout(_COMMAND_WAIT):
                done = await capture([*program, *arguments, "--pure"], env=env, directory=place.directory)
                return done.out if done.status == 0 else b""
        return b""


def _users_model(place: Place) -> Json:
    """OpenCode goes on with a session's own model, and else with that of its last prompt."""
    situation = Situation(command=[OpenCode.name], directory=place.directory, env=place.env, config=config.parse({}))
    own = layers.read(situation)
    provider, _, model = (layers.expand(text_at(own.settings, "model"), situation) or own.recent_model).partition("/")
    return {"model": {"providerID": provider, "id": model}} if model else {}
