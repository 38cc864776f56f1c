"""Claude Code. Its address goes into a private ``--settings`` file, which beats every layer but the managed one."""

from dataclasses import replace
from functools import cached_property

from tideover.agents.claude import clouds, layers, permissions, skipped
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import (
    TIMEOUT_MS,
    CommandLine,
    has_option,
    no_proxy,
    option,
    take_option,
    with_options,
)
from tideover.agents.routing.destination import Destination, direct, kept, relayed, unusable
from tideover.agents.routing.json_settings import at
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Router
from tideover.agents.routing.sdk import SUBSCRIPTION_TOKEN
from tideover.wires.payloads import Json, obj

_ADDRESS, _KEY, _BEARER = "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"
_LOGIN = "CLAUDE_CODE_OAUTH_TOKEN"
_UNRELAYABLE_VARIABLES = ("CLAUDE_CODE_CLIENT_CERT", "ANTHROPIC_UNIX_SOCKET")
_RUNS_ELSEWHERE = ("--bg", "--background", "--cloud", "--desktop", "--environment")
_SNAPSHOT = "--system-prompt-snapshot"
_DIRECT_RETRIES = "100"
STREAM_VARIABLES = {
    "API_TIMEOUT_MS": str(TIMEOUT_MS),
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
    # Otherwise it answers an error in a stream by asking again without a stream, which nothing can keep alive.
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",
}


def _subscription(address: str, variables: list[str]) -> Destination:
    found = direct(
        "anthropic", address, "tideover never handles the login of a Claude subscription", variables=variables
    )
    return replace(found, account="your Claude subscription")


class ClaudeRouter(Router):
    name = "claude"
    title = "Claude Code"
    vendor = "anthropic"
    wire = "anthropic-messages"
    headless = ("-p",)
    how_to_log_in = "run `claude auth login`, or set ANTHROPIC_API_KEY"
    housekeeping = (
        *("accept-program", "agents", "attach", "auth", "auto-mode", "config", "doctor", "gateway", "import"),
        *("install", "kill", "logs", "mcp", "plugin", "plugins", "purge", "respawn", "rm", "setup-token", "stop"),
        *("update", "upgrade"),
    )
    _settings_load = False
    _has_snapshots = False

    @cached_property
    def _layers(self) -> layers.Layers:
        return layers.read(self.situation)

    @property
    def interactive(self) -> bool:
        situation = self.situation
        return situation.in_terminal and not situation.driven and not has_option(situation.command, "-p", "--print")

    async def destinations(self) -> list[Destination]:
        if self._layers.sets_route:
            await self._refuse_skipped_settings()
        found = clouds.destinations(self._layers, self.situation) or [await self._anthropic()]
        return [self._unless_unroutable(destination) for destination in found]

    async def _refuse_skipped_settings(self) -> None:
        if self._layers.is_set_up and not self._settings_load:
            await skipped.refuse(self)
            self._settings_load = self.program() is not None

    async def _anthropic(self) -> Destination:
        own, situation = self._layers, self.situation
        address = own.env.get(_ADDRESS, "https://api.anthropic.com")
        variables = [name for name in (_KEY, _BEARER) if name in own.env and (name != _KEY or self._uses_key())]
        if any(own.env[name].startswith(SUBSCRIPTION_TOKEN) for name in variables):
            return _subscription(address, variables)
        helper = own.settings.get("apiKeyHelper")
        if variables == [_KEY] and not helper and self._is_plain() and situation.keeps("anthropic", address):
            return kept("anthropic", _ADDRESS)
        status = {} if variables or helper or _LOGIN in own.env else await self.ask_for_json("auth", "status")
        # A Console login gives Claude Code an API key, which may be in the system's keychain.
        has_console_key = status.get("authMethod") == "api_key" and status.get("apiKeySource") == "/login managed key"
        if variables or helper or has_console_key:
            from_the_process = [name for name in variables if own.env[name] == situation.get(name)]
            return relayed("anthropic", address, own.env, slot=_ADDRESS, variables=from_the_process)
        if status.get("loggedIn") and status.get("authMethod") not in ("claude.ai", "oauth_token"):
            return direct("anthropic", address, "it has a kind of login that tideover does not know")
        if status.get("loggedIn", own.has_login):
            return _subscription(address, [_LOGIN])
        missing = self.needs_login() if "loggedIn" in status else ""
        found = unusable("anthropic", address, "no key or login was found", missing)
        return replace(found, displaceable=_ADDRESS in own.env)

    def _uses_key(self) -> bool:
        """In a terminal, Claude Code prefers its login to a key that the user has not approved."""
        own = self._layers
        approved = at(own.state, "customApiKeyResponses", "approved")
        if not self.interactive or not own.has_login or has_option(self.situation.command, "--bare"):
            return True
        return isinstance(approved, list) and own.env[_KEY][-20:] in approved

    def _is_plain(self) -> bool:
        """Whether its settings add nothing to the key that the proxy would have to know of."""
        own = self._layers.env
        same_network = not self.situation.changes_network(own)
        return own[_KEY] == self.situation.get(_KEY) and "ANTHROPIC_CUSTOM_HEADERS" not in own and same_network

    def _unless_unroutable(self, destination: Destination) -> Destination:
        own, request = self._layers, destination.request
        if destination.mode == "direct":
            return destination
        if destination.slot in own.managed_env:
            reason = "managed settings fix its address"
        elif own.awaits_trust and self.interactive:
            reason = "this folder's settings apply only once you have told Claude Code to trust it"
        elif names := [name for name in _UNRELAYABLE_VARIABLES if name in own.env]:
            reason = f"the proxy cannot connect as {names[0]} asks"
        elif has_option(self.situation.command, *_RUNS_ELSEWHERE):
            reason = "the session runs outside this command"
        else:
            return destination
        address = request.base_url or own.env.get(_ADDRESS, "https://api.anthropic.com")
        return direct(request.name, address, reason, variables=[*destination.variables, _KEY])

    async def fallback_models(self) -> list[str]:
        """Claude Code falls back only on errors that the proxy hides, so the proxy has to do it."""
        given = option(self.situation.command, "--fallback-model") or self._layers.settings.get("fallbackModel") or []
        names = [str(name).strip() for name in (given if isinstance(given, list) else str(given).split(","))]
        names = [name.removesuffix("[1m]") for name in names if name]
        models = [self._layers.env.get(f"ANTHROPIC_DEFAULT_{name.upper()}_MODEL", name) for name in names]
        # On a cloud, it would call models to see which are there.
        aliases = (
            await self._model_aliases()
            if any(map(str.isalpha, models)) and not clouds.destinations(self._layers, self.situation)
            else {}
        )
        models = [aliases.get(model, model).removesuffix("[1m]") for model in models]
        return [model for model in models if not model.isalpha()]

    async def _model_aliases(self) -> dict[str, str]:
        """What names such as ``sonnet`` stand for. No model is called."""
        arguments = ["-p", "--safe-mode", "--no-session-persistence", "--verbose"]
        arguments += ["--input-format", "stream-json", "--output-format", "stream-json"]
        for name in ("--settings", "--setting-sources"):
            arguments += [name, value] if (value := option(self.situation.command, name)) is not None else []
        question = {"type": "control_request", "request_id": "1", "request": {"subtype": "initialize"}}
        models = at(
            await self.converse(arguments, [question], ("type", "control_response")), "response", "response", "models"
        )
        return {
            str(model.get("value")).removesuffix("[1m]"): str(model["resolvedModel"])
            for model in map(obj, models if isinstance(models, list) else [])
            if "resolvedModel" in model
        }

    async def permissions(self, *, can_guard: bool) -> Permissions:
        await self._refuse_skipped_settings()
        return await permissions.decide(self, self._layers)

    def limits(self) -> set[str]:
        own = self._layers
        modes = {"defaultMode": at(own.settings, "permissions", "defaultMode"), "sandbox": own.settings.get("sandbox")}
        return json_settings.leaves(own.rules | modes | {"allow": None})

    async def prepare(self) -> None:
        self._has_snapshots = (self.interactive or self.situation.driven) and _SNAPSHOT in await self.ask("--help")

    def credential_sources(self) -> list[object]:
        return [self._layers.settings, {"key": self._layers.state.get("primaryApiKey")}]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        ours: Json = {}
        env: dict[str, str] = {}
        own_variables: dict[str, str] = {}
        for destination, url in connection.routes:
            if destination.mode == "kept":
                ours, env = {"apiKeyHelper": ""}, self._kept_variables(url, connection.grant.token)
            elif destination.mode == "relayed":
                ours, own_variables = self._own_credentials()
                env |= {destination.slot: url} | no_proxy(self._layers.env, url)
                if destination.request.name == "foundry":
                    env["ANTHROPIC_FOUNDRY_RESOURCE"] = ""  # it refuses a resource beside an address
        env |= STREAM_VARIABLES if env else self._retry_variables()
        theirs = layers.given(command, self.situation.directory)
        file = connection.scratch / "claude-settings.json"
        json_settings.write(file, json_settings.joined(json_settings.merged(theirs, ours | {"env": env}), settings))
        options, command = ["--settings", str(file)], take_option(command, "--settings")[1]
        if notice:
            texts, command = take_option(command, "--append-system-prompt")
            files, command = take_option(command, "--append-system-prompt-file")
            read = [json_settings.text_of(self.situation.directory / name, required=True) for name in files[-1:]]
            (appended := connection.scratch / "claude-notice.md").write_text("\n\n".join([*texts[-1:], *read, notice]))
            options += ["--append-system-prompt-file", str(appended)]
            if self._has_snapshots and not has_option(command, _SNAPSHOT):
                options += [_SNAPSHOT, "off"]  # or a continued session would keep the deadline of its first launch
        return CommandLine(with_options(command, options), own_variables | env)

    def _own_credentials(self) -> tuple[Json, dict[str, str]]:
        """The key helper and the variables that its settings files give, for us to give again.

        A Claude Code that we cannot ask may skip the file, and would then send its login to the gateway.
        """
        own = self._layers
        names = [name for name in obj(own.settings.get("env")) if name in own.env and layers.is_about_routing(name)]
        helper = own.settings.get("apiKeyHelper")
        return {"apiKeyHelper": helper} if helper else {}, {name: own.env[name] for name in names}

    def _kept_variables(self, url: str, token: str) -> dict[str, str]:
        # In a terminal it asks before it uses a new key, but not before it uses a bearer token.
        as_bearer = self.interactive and not has_option(self.situation.command, "--bare")
        others = dict.fromkeys([*clouds.SWITCHES, _KEY, _BEARER], "")
        return others | {_ADDRESS: url, _BEARER if as_bearer else _KEY: token} | no_proxy(self.situation.env, url)

    def _retry_variables(self) -> dict[str, str]:
        """With no proxy, it has only its own retries. Under ``run`` tideover waits out a usage limit itself."""
        retries = {"CLAUDE_CODE_MAX_RETRIES": _DIRECT_RETRIES}
        if not self.situation.driven and not self.interactive:
            retries["CLAUDE_CODE_RETRY_WATCHDOG"] = "1"
        return {name: value for name, value in retries.items() if name not in self._layers.env}


ROUTER = ClaudeRouter
