"""Gemini CLI. A variable changes its address. Settings of ours go into a private home that links to the user's."""

import os
import sys
from functools import cached_property
from pathlib import Path

from tideover.agents.gemini import permissions
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import TIMEOUT_MS, CommandLine, has_option
from tideover.agents.routing.json_settings import text_at
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Destination, Router, direct, kept, relayed, unusable
from tideover.errors import TideoverError
from tideover.providers import network
from tideover.wires.payloads import Json

SYSTEM = Path("/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli")
_ADDRESS, _KEY = "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"
_VERTEX_ADDRESS = "GOOGLE_VERTEX_BASE_URL"
_API = "https://generativelanguage.googleapis.com"
_WITH_KEY = "gemini-api-key"
_SANDBOX = "its sandbox may not reach the proxy"
_GOOGLE_LOGIN = "Google's terms forbid other software to use its login"


class GeminiRouter(Router):
    name = "gemini"
    title = "Gemini CLI"
    vendor = "google"
    wire = "gemini"
    headless = ("-p", "")
    how_to_log_in = "start `gemini` and sign in, or set GEMINI_API_KEY"
    housekeeping = ("mcp", "extensions", "extension", "skills", "skill", "hooks", "hook")

    @cached_property
    def _home(self) -> Path:
        return self.situation.folder("GEMINI_CLI_HOME", "")

    @cached_property
    def _users_settings(self) -> Json:
        return json_settings.read_if_there(self._home / ".gemini/settings.json")

    @cached_property
    def _settings(self) -> Json:
        situation = self.situation
        defaults = situation.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or SYSTEM / "system-defaults.json"
        system = situation.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or SYSTEM / "settings.json"
        below = [json_settings.read_if_there(Path(defaults)), self._users_settings]
        above = json_settings.read_if_there(Path(system))
        if self._is_trusted(json_settings.layered([*below, above])):
            below.append(json_settings.read_if_there(situation.directory / ".gemini/settings.json"))
        return json_settings.layered([*below, above])

    def _is_trusted(self, settings: Json) -> bool:
        """Whether the folder's own settings count. ``--skip-trust`` takes effect only after they are read."""
        situation = self.situation
        if (told := situation.get("GEMINI_CLI_TRUST_WORKSPACE")) in ("true", "false"):
            return told == "true"
        if json_settings.at(settings, "security", "folderTrust", "enabled") is False:
            return True
        file = situation.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or self._home / ".gemini/trustedFolders.json"
        rules = json_settings.read_if_there(Path(file))
        for path in sorted(rules, key=len, reverse=True):
            folder = Path(path).parent if rules[path] == "TRUST_PARENT" else Path(path)
            if situation.directory.resolve().is_relative_to(folder.resolve()):
                return rules[path] in ("TRUST_FOLDER", "TRUST_PARENT")
        return False

    @cached_property
    def _dotenv(self) -> Path | None:
        """It reads only the first ``.env`` that it finds, even if that is a folder."""
        directory, names = self.situation.directory, [".gemini/.env", ".env"]
        files = [folder / name for folder in [directory, *directory.parents] for name in names]
        ignores = json_settings.at(self._settings, "advanced", "ignoreLocalEnv")
        if ignores or has_option(self.situation.command, "--ignore-env"):
            files = [file for file in files if file.parent.name == ".gemini"]
        return next(filter(os.path.exists, [*files, *(self._home / name for name in names)]), None)

    @cached_property
    def _env(self) -> dict[str, str]:
        env = {**(json_settings.read_dotenv(self._dotenv) if self._dotenv else {}), **self.situation.env}
        return network.as_node_reads({name: value.strip() for name, value in env.items() if value.strip()})

    def _awaits_trust(self) -> bool:
        """Whether a project's file gives an address, which counts only if the user trusts the folder.

        Without a terminal, it does not start at all in a folder that is not trusted.
        """
        from_the_file = {_ADDRESS, _VERTEX_ADDRESS} & (self._env.keys() - self.situation.env.keys())
        is_users = self._dotenv in (self._home / ".gemini/.env", self._home / ".env")
        may_ask = self.interactive and not has_option(self.situation.command, "--skip-trust")
        return bool(from_the_file) and not is_users and may_ask and not self._is_trusted(self._settings)

    @property
    def interactive(self) -> bool:
        situation = self.situation
        return situation.in_terminal and not situation.driven and not has_option(situation.command, "-p", "--prompt")

    def _auth_type(self) -> str:
        if selected := text_at(self._settings, "security", "auth", "selectedType"):
            return selected
        if self._env.get("GOOGLE_GENAI_USE_GCA") == "true":
            return "oauth-personal"
        if self._env.get("GOOGLE_GENAI_USE_VERTEXAI") == "true":
            return "vertex-ai"
        return _WITH_KEY if self._env.keys() & {_KEY, _ADDRESS} else ""

    async def destinations(self) -> list[Destination]:
        situation, env, auth_type = self.situation, self._env, self._auth_type()
        if self._awaits_trust():
            return [direct("google", "", f"the address in {self._dotenv} applies only if you trust this folder")]
        if auth_type == "vertex-ai":
            return [self._vertex()]
        if auth_type not in (_WITH_KEY, "gateway"):
            if not auth_type:
                return [unusable("google", "", "no key or login was found", self.needs_login())]
            return [direct("google", "cloudcode-pa.googleapis.com", _GOOGLE_LOGIN)]
        address = env.get(_ADDRESS, _API)
        if self._is_sandboxed():
            return [direct("google", address, _SANDBOX, variables=[_KEY])]
        is_plain = "GEMINI_CLI_CUSTOM_HEADERS" not in env and not situation.changes_network(env)
        if is_plain and situation.keeps("google", address):
            return [kept("google", _ADDRESS)]
        return [relayed("google", address, env, slot=_ADDRESS, variables=[_KEY])]

    def _is_sandboxed(self) -> bool:
        by_variable = self._env.get("GEMINI_SANDBOX", "").lower() not in ("", "0", "false")
        by_option = has_option(self.situation.command, "-s", "--sandbox")
        return by_variable or by_option or bool(json_settings.at(self._settings, "tools", "sandbox"))

    def _vertex(self) -> Destination:
        env, slot, variables = self._env, _VERTEX_ADDRESS, ["GOOGLE_API_KEY"]
        if slot not in env and ("GOOGLE_API_KEY" not in env or "GOOGLE_CLOUD_LOCATION" in env):
            return direct("vertex", "", "its address depends on its Google Cloud login", variables=variables)
        address = env.get(slot, "https://aiplatform.googleapis.com")
        if self._is_sandboxed():
            return direct("vertex", address, _SANDBOX, variables=variables)
        return relayed("vertex", address, env, slot=slot, variables=variables)

    async def permissions(self, *, can_guard: bool) -> Permissions:
        return await permissions.decide(self)

    def credential_sources(self) -> list[object]:
        return [self._settings, self._env]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        [(destination, url)] = connection.routes
        env = {}
        if destination.mode != "direct":
            env = {destination.slot or _ADDRESS: url, "GEMINI_API_HEADERS_TIMEOUT_MS": str(TIMEOUT_MS)}
        if destination.mode == "kept":
            env[_KEY] = connection.grant.token
        selected = text_at(self._settings, "security", "auth", "selectedType")
        if _ADDRESS in env and selected != _WITH_KEY and (destination.mode == "kept" or not selected):
            # With an address and no such setting, it refuses to start.
            settings = json_settings.merged(settings, {"security": {"auth": {"selectedType": _WITH_KEY}}})
        if settings:
            env["GEMINI_CLI_HOME"] = str(self._private_home(connection.scratch, settings))
        return CommandLine(command, env)

    def _private_home(self, scratch: Path, settings: Json) -> Path:
        real, private = self._home, scratch / "gemini"
        try:
            for kept_there in ("tmp", "history"):  # its sessions
                (real / ".gemini" / kept_there).mkdir(parents=True, exist_ok=True)
            json_settings.mirror(real / ".gemini", private / ".gemini", but=["settings.json"])
            json_settings.mirror(real, private, but=[".gemini"])
        except OSError as error:
            raise TideoverError(f"cannot use {error.filename}: {error.strerror}") from None
        json_settings.write(private / ".gemini/settings.json", json_settings.joined(self._users_settings, settings))
        return private


ROUTER = GeminiRouter
