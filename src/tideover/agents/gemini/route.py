"""Gemini CLI. A variable changes its address. Settings of ours go into a private home that links to the user's."""

import os
import re
import sys
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

from tideover.agents.gemini import permissions
from tideover.agents.routing import folders, json_settings
from tideover.agents.routing.command_line import TIMEOUT_MS, CommandLine, has_option, options_among
from tideover.agents.routing.destination import Destination, direct, kept, relayed, unusable
from tideover.agents.routing.json_settings import text_at
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Router
from tideover.errors import TideoverError
from tideover.providers import network
from tideover.wires.payloads import Json, objects

SYSTEM = Path("/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli")
_ADDRESS, _KEY = "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"
_VERTEX_ADDRESS = "GOOGLE_VERTEX_BASE_URL"
_TRUST, _SETTINGS = "GEMINI_CLI_TRUST_WORKSPACE", ".gemini/settings.json"
_MOVES_CALLS = re.compile(
    r"GOOGLE_\w+_BASE_URL|GOOGLE_GENAI_USE_\w+|CODE_ASSIST_ENDPOINT|GEMINI_CLI_\w+|(?i:(https?|all)_proxy)"
    r"|NODE_TLS_REJECT_UNAUTHORIZED|NODE_EXTRA_CA_CERTS"
)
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
        return json_settings.read_if_there(self._home / _SETTINGS)

    def _layered(self, project: Json) -> Json:
        situation = self.situation
        defaults = situation.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH") or SYSTEM / "system-defaults.json"
        system = situation.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or SYSTEM / "settings.json"
        below, above = json_settings.read_if_there(Path(defaults)), json_settings.read_if_there(Path(system))
        return reduce(json_settings.joined, [below, self._users_settings, project, above])

    @cached_property
    def _settings(self) -> Json:
        return self._layered(json_settings.read_if_there(self.situation.directory / _SETTINGS) if self._trust else {})

    @cached_property
    def _trust(self) -> bool | None:
        """Whether the folder's own settings count. ``None`` if the user has not said.

        ``--skip-trust`` takes effect only after they are read. ``run`` tells it in time. The trust in a checkout
        holds for its worktrees.
        """
        situation, directory = self.situation, self.situation.directory.resolve()
        if (told := situation.get(_TRUST)) in ("true", "false"):
            return told == "true"
        if json_settings.at(self._layered({}), "security", "folderTrust", "enabled") is False:
            return True
        places = [directory, folders.in_main_checkout(directory)]
        file = situation.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or self._home / ".gemini/trustedFolders.json"
        rules = json_settings.read_if_there(Path(file))
        for path in sorted(rules, key=len, reverse=True):
            folder = Path(path).parent if rules[path] == "TRUST_PARENT" else Path(path)
            if any(place.is_relative_to(folder.resolve()) for place in places):
                return rules[path] in ("TRUST_FOLDER", "TRUST_PARENT")
        return None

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

    def _awaiting_trust(self) -> list[str]:
        """The variables that would move its calls, from a file that counts only if the user trusts the folder."""
        if self._trust or self._dotenv in (None, self._home / ".gemini/.env", self._home / ".env"):
            return []
        return sorted(filter(_MOVES_CALLS.fullmatch, self._env.keys() - self.situation.env.keys()))

    def _require_trust(self) -> None:
        """Raises ``TideoverError`` if it would use, or ignore, files of a folder that the user has not trusted."""
        file = self.situation.directory / _SETTINGS
        if self._trust is False:
            problem = "you have told Gemini CLI not to trust this folder"
        elif variables := self._awaiting_trust():
            problem = f"{self._dotenv} sets {variables[0]}, and you have not told Gemini CLI to trust this folder"
        elif not self._trust and file != self._home / _SETTINGS and json_settings.read_if_there(file):
            problem = f"Gemini CLI would ignore {file}, since you have not told it to trust this folder"
        else:
            return
        raise TideoverError(f"{problem}. Start `gemini` there and trust it, or set {_TRUST}=true for this run.")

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
        if self._env.keys() & {_KEY, _ADDRESS}:
            return _WITH_KEY
        on_google_cloud = "true" in (self._env.get("CLOUD_SHELL"), self._env.get("GEMINI_CLI_USE_COMPUTE_ADC"))
        return "compute-default-credentials" if on_google_cloud else ""

    async def destinations(self) -> list[Destination]:
        situation, env, auth_type = self.situation, self._env, self._auth_type()
        if self._awaiting_trust() and self.interactive and not has_option(situation.command, "--skip-trust"):
            return [direct("google", "", f"{self._dotenv} applies only if you trust this folder")]
        if self._awaiting_trust() and not text_at(self._settings, "security", "auth", "selectedType"):
            self._require_trust()  # alone it refuses that address, and the setting that we add would let it pass
        if auth_type == "vertex-ai":
            return [self._vertex()]
        if auth_type not in (_WITH_KEY, "gateway"):
            if not auth_type:
                return [unusable("google", "", "no key or login was found", self.needs_login())]
            return [
                replace(direct("google", "cloudcode-pa.googleapis.com", _GOOGLE_LOGIN), account="your Google login")
            ]
        address = env.get(_ADDRESS, _API)
        if self._is_sandboxed():
            return [direct("google", address, _SANDBOX, variables=[_KEY])]
        is_plain = "GEMINI_CLI_CUSTOM_HEADERS" not in env and not situation.changes_network(env)
        if is_plain and situation.keeps("google", address):
            return [kept("google", _ADDRESS)]
        found = relayed("google", address, env, slot=_ADDRESS, variables=[_KEY])
        has_keychain = sys.platform == "darwin" or "DBUS_SESSION_BUS_ADDRESS" in env
        may_have_key = _KEY in env or has_keychain or (self._home / ".gemini/gemini-credentials.json").exists()
        return [found if may_have_key or auth_type != _WITH_KEY else replace(found, missing=self.needs_login())]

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
        self._require_trust()
        files = sorted((self._home / ".gemini/policies").glob("*.toml"))
        policies = [rule for file in files for rule in objects(json_settings.read_toml(file).get("rule"))]
        command = self.situation.command
        is_off = "--sandbox=false" in command or options_among(command, ["--no-sandbox"]) or "SANDBOX" in self._env
        is_off = is_off or self._env.get("GEMINI_SANDBOX", "").lower() in ("0", "false")
        return permissions.decide(self, self._settings, policies, sandboxed=self._is_sandboxed() and not is_off)

    def limits(self) -> set[str]:
        own = json_settings.read_if_there(self.situation.directory / _SETTINGS)
        tools = {key: json_settings.at(own, "tools", key) for key in ("exclude", "confirmationRequired", "sandbox")}
        return json_settings.leaves(tools | {"mode": json_settings.at(own, "general", "defaultApprovalMode")})

    def credential_sources(self) -> list[object]:
        return [self._settings, self._env]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        [(destination, url)] = connection.routes
        env = {}
        if destination.mode != "direct":
            env = {destination.slot or _ADDRESS: url, "GEMINI_API_HEADERS_TIMEOUT_MS": str(TIMEOUT_MS)}
        if destination.mode == "kept":
            env[_KEY] = connection.grant.token
        directory = self.situation.directory
        if self._trust and (self.situation.driven or folders.in_main_checkout(directory) != directory):
            env[_TRUST] = "true"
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
        json_settings.write(private / _SETTINGS, json_settings.joined(self._users_settings, settings))
        return private


ROUTER = GeminiRouter
