"""Codex. Its address is changed with ``-c``, which beats its config files. A project's file cannot set an address."""

import base64
import contextlib
import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tideover.agents.codex import permissions
from tideover.agents.routing import chatgpt, folders, json_settings
from tideover.agents.routing.command_line import (
    TIMEOUT_MS,
    CommandLine,
    has_option,
    option,
    take_option,
    with_options,
    without,
)
from tideover.agents.routing.destination import NO_TLS_CHECK, Destination, direct, kept, relayed, unusable
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Router
from tideover.errors import TideoverError
from tideover.providers.routes import host_of
from tideover.wires.payloads import Json, obj

SYSTEM = Path("/etc/codex")
_DOMAIN = "com.openai.codex"
_API = "https://api.openai.com/v1"
_BUILT_IN_SLOT = "openai_base_url"
_KEY = "CODEX_API_KEY"
_PERSONAL_PLANS = ("free", "go", "plus", "pro", "prolite")
_MOST_RETRIES = 100
_OPTIONS_WITH_VALUES = (
    *("-c", "--config", "-m", "--model", "-p", "--profile", "-s", "--sandbox", "-C", "--cd"),
    *("-a", "--ask-for-approval", "--enable", "--disable", "--add-dir", "--local-provider"),
)


def overrides(url: str, provider: str) -> list[str]:
    """The ``-c`` values for a kept route, which is a provider of its own that sends the lease token."""
    table: Json = {
        "name": "tideover",
        "base_url": f"{url}/v1",
        "env_key": "TIDEOVER_TOKEN",
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    if provider == "openai":
        table |= {
            "name": "OpenAI",  # Codex compacts on the server only for a provider of this name
            "supports_standalone_web_search": True,
            "env_http_headers.OpenAI-Organization": "OPENAI_ORGANIZATION",
            "env_http_headers.OpenAI-Project": "OPENAI_PROJECT",
        }
    return _written({"model_provider": "tideover"} | {f"model_providers.tideover.{key}": table[key] for key in table})


def _written(settings: Json) -> list[str]:
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


class CodexRouter(Router):
    name = "codex"
    title = "Codex"
    vendor = "openai"
    wire = "openai-responses"
    headless = ("exec",)
    how_to_log_in = "run `codex login`, or set OPENAI_API_KEY"
    housekeeping = (
        *("apply", "archive", "completion", "debug", "delete", "doctor", "features", "help", "login", "logout"),
        *("mcp", "plugin", "sandbox", "unarchive", "update"),
    )

    @cached_property
    def _home(self) -> Path:
        return self.situation.folder("CODEX_HOME", ".codex")

    @cached_property
    def _managed(self) -> Json:
        """What an administrator has set. It beats ``-c`` too."""
        layers = [json_settings.read_toml(SYSTEM / name) for name in ("managed_config.toml", "requirements.toml")]
        preferences = folders.managed_preferences(_DOMAIN)
        for key in ("config_toml_base64", "requirements_toml_base64"):
            try:
                text = base64.b64decode(text_at(preferences, key)).decode()
            except ValueError:
                raise TideoverError(f"{key} of {_DOMAIN} is not base64; ask your administrator") from None
            layers.append(json_settings.parse_toml(text, f"{key} of {_DOMAIN}"))
        return json_settings.layered(layers)

    @cached_property
    def _given(self) -> Json:
        return json_settings.layered(map(_override, take_option(_spaced(self.situation.command), "-c", "--config")[0]))

    @cached_property
    def _settings(self) -> Json:
        command, files = _spaced(self.situation.command), [SYSTEM / "config.toml"]
        if not has_option(command, "--ignore-user-config"):
            files.append(self._home / "config.toml")
        if profile := option(command, "-p", "--profile"):
            files.append(self._home / f"{profile}.config.toml")
        settings = json_settings.layered([*map(json_settings.read_toml, files), self._given, self._managed])
        # Older versions of Codex keep their profiles in the main file.
        return json_settings.merged(settings, obj(at(settings, "profiles", profile or text_at(settings, "profile"))))

    @property
    def interactive(self) -> bool:
        words = take_option(self.situation.command, *_OPTIONS_WITH_VALUES)[1][1:]
        subcommand = next((word for word in words if not word.startswith("-")), None)
        return not self.situation.driven and subcommand not in ("exec", "e", "review", "app-server", "mcp-server")

    async def destinations(self) -> list[Destination]:
        command, provider = self.situation.command, text_at(self._settings, "model_provider") or "openai"
        if has_option(command, "--remote", "--cloud"):
            return [direct("codex", "", "the session runs outside this command")]
        if has_option(command, "--oss"):
            provider = option(command, "--local-provider") or text_at(self._settings, "oss_provider") or "oss"
        table = obj(at(self._settings, "model_providers", provider))
        destination = await self._built_in() if provider == "openai" else self._custom(provider, table)
        if provider != "openai" and (key := text_at(table, "env_key")) and not self._env.get(key, "").strip():
            destination = replace(destination, missing=f"Codex's provider {provider} needs a key: set {key}")
        fixed = at(self._managed, *destination.slot.split(".")) or "allowed_model_providers" in self._managed
        if fixed or (destination.mode == "kept" and "model_provider" in self._managed):
            address = destination.request.base_url or _API
            variables = [*destination.variables, _KEY]
            return [direct(provider, address, "managed settings fix its provider", variables=variables)]
        return [destination]

    def _custom(self, provider: str, table: Json) -> Destination:
        address, slot = text_at(table, "base_url"), f"model_providers.{provider}.base_url"
        variables = [text_at(table, "env_key") or (_KEY if table.get("requires_openai_auth") else "")]
        variables += map(str, obj(table.get("env_http_headers")).values())
        if not address or not re.fullmatch(r"[\w-]+", provider):
            return direct(provider, address, "Codex does not let its address be changed", variables=variables)
        if table.keys() & {"aws", "gateway_oauth"}:
            return direct(provider, address, "its credential is bound to its address", slot=slot, variables=variables)
        return relayed(provider, address, self._env, slot=slot, variables=variables)

    @cached_property
    def _env(self) -> dict[str, str]:
        env = {**self.situation.env, **json_settings.read_dotenv(self._home / ".env")}
        return without(env, [NO_TLS_CHECK])  # Codex is not a Node program

    async def _built_in(self) -> Destination:
        situation, address = self.situation, text_at(self._settings, _BUILT_IN_SLOT)
        key = "" if self.interactive else situation.get(_KEY)  # only ``codex exec`` reads it
        login = None if key else await self._login()
        has_usual_key = key == situation.get("OPENAI_API_KEY") if key else login is None
        # Codex ignores OPENAI_BASE_URL, but the key beside that variable belongs to that address.
        if has_usual_key and situation.keeps("openai", address or situation.get("OPENAI_BASE_URL")):
            return kept("openai", _BUILT_IN_SLOT)
        if login == "chatgpt" and await self._is_regional(address):
            return direct("chatgpt", address or chatgpt.ADDRESS, chatgpt.REGIONAL)
        if login == "unknown" and not address:
            return direct("openai", "", "it has a kind of login that tideover does not know")
        if not (key or login or address):
            return unusable("openai", _API, "no key or login was found", self.needs_login())
        name, default = ("chatgpt", chatgpt.ADDRESS) if login == "chatgpt" else ("openai", _API)
        found = relayed(name, address or default, self._env, slot=_BUILT_IN_SLOT, variables=[_KEY] if key else [])
        return replace(found, account=chatgpt.ACCOUNT if login == "chatgpt" and found.mode == "relayed" else "")

    async def _login(self) -> str | None:
        """``chatgpt``, ``key``, ``unknown``, or ``None`` if it has none."""
        if self.situation.get("CODEX_ACCESS_TOKEN"):
            return "unknown"
        if text_at(self._settings, "cli_auth_credentials_store") in ("keyring", "auto"):
            said = (await self.ask("login", "status")).lower()
            signs = {"not logged in": None, "chatgpt": "chatgpt", "api key": "key"}
            return next((login for sign, login in signs.items() if sign in said), "unknown")
        stored = json_settings.read_if_there(self._home / "auth.json")
        mode = text_at(stored, "auth_mode") or ("apikey" if stored.get("OPENAI_API_KEY") else "chatgpt")
        return {"apikey": "key", "chatgpt": "chatgpt"}.get(mode.lower(), "unknown") if any(stored.values()) else None

    async def _is_regional(self, address: str) -> bool:
        """A workspace can move Codex to a backend of its own, but not from an address at another host."""
        host = host_of(address or chatgpt.ADDRESS)
        if address and host != host_of(text_at(self._settings, "chatgpt_base_url") or chatgpt.ADDRESS):
            return False
        token = text_at(json_settings.read_if_there(self._home / "auth.json"), "tokens", "id_token")
        if chatgpt.account(token).get("chatgpt_plan_type") in _PERSONAL_PLANS:
            return False
        hello = {"clientInfo": {"name": "tideover", "version": "0"}, "capabilities": {"experimentalApi": True}}
        questions: list[Json] = [
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "initialized"},
            {"id": 2, "method": "account/read", "params": {}},
        ]
        command = _spaced(self.situation.command)
        given = [word for each in take_option(command, "-c", "--config")[0] for word in ("-c", each)]
        answer = (await self.converse(["app-server", *given], questions, ("id", 2))).get("result")
        origin, region = (
            text_at(answer, "workspaceRouting", key) for key in ("backendOrigin", "accountRoutingOverride")
        )
        return answer is None or host_of(origin) not in ("", host) or region.upper() not in ("", "NO_CONSTRAINT")

    async def permissions(self, *, can_guard: bool) -> Permissions:
        command = _spaced(self.situation.command)
        return await permissions.decide(self, command, self._settings, self._given, can_guard=can_guard)

    def limits(self) -> set[str]:
        found = set()
        for folder in permissions.project_folders(self.situation.directory):
            settings = json_settings.read_toml(folder / "config.toml")
            found |= json_settings.leaves({key: settings.get(key) for key in (*permissions.KEYS, "permissions")})
            found.update(*(json_settings.text_of(file).splitlines() for file in folder.glob("rules/*.rules")))
        return found - {""}

    def credential_sources(self) -> list[object]:
        return [self._settings, self._env, json_settings.read_if_there(self._home / "auth.json")]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        [(destination, url)] = connection.routes
        table = destination.slot.removesuffix("base_url")
        ours: Json = {}
        if destination.mode == "relayed":
            # The provider keeps its name, since ``resume --last`` finds only the sessions of that name.
            ours[destination.slot] = url
        if destination.mode == "relayed" and destination.slot != _BUILT_IN_SLOT:
            ours |= {f"{table}stream_idle_timeout_ms": TIMEOUT_MS, f"{table}supports_websockets": False}
        elif destination.mode == "direct" and table:
            ours |= {f"{table}stream_max_retries": _MOST_RETRIES, f"{table}request_max_retries": _MOST_RETRIES}
        if notice:
            with contextlib.suppress(TideoverError):
                theirs = text_at(self._settings, "developer_instructions")
                ours["developer_instructions"] = f"{theirs}\n\n{notice}".strip()
        # Overrides after a subcommand can replace those before it, so all of them go in one place.
        given, command = take_option(_spaced(command), "-c", "--config")
        route = overrides(url, destination.request.name) if destination.mode == "kept" else []
        return CommandLine(
            with_options(command, [word for each in [*given, *route, *_written(ours)] for word in ("-c", each)])
        )


def _spaced(command: list[str]) -> list[str]:
    """Write ``-pNAME`` as ``-p NAME``, and ``-c`` and ``-s`` likewise."""
    end = command.index("--") if "--" in command else len(command)
    options = [[word[:2], word[2:]] if re.match(r"-[cps][^=]", word) else [word] for word in command[:end]]
    return [*(word for words in options for word in words), *command[end:]]


def _override(text: str) -> Json:
    """Read ``-c a.b=VALUE`` as Codex does: the value is TOML, or else plain text."""
    path, _, written = text.partition("=")
    try:
        value = json_settings.parse_toml(f"value = {written}", "-c")["value"]
    except TideoverError:
        value = written.strip().strip("\"'")
    for key in reversed(path.strip().split(".")):
        value = {key: value}
    return obj(value)


ROUTER = CodexRouter
