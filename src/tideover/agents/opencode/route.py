"""OpenCode. Its providers' addresses are changed in ``OPENCODE_CONFIG_CONTENT``, which is merged over its files."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from tideover.agents.opencode import layers, permissions
from tideover.agents.opencode.providers import DEFAULT_PACKAGE, VENDORS, Provider
from tideover.agents.routing import json_settings
from tideover.agents.routing.command_line import TIMEOUT_MS, CommandLine, has_option, option
from tideover.agents.routing.destination import Destination, direct, unusable
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Router
from tideover.errors import TideoverError
from tideover.lease_messages import Grant
from tideover.wires.payloads import Json, load, obj

_PACKAGES = {
    "openai-chat": DEFAULT_PACKAGE,
    "openai-responses": "@ai-sdk/openai",
    "anthropic-messages": "@ai-sdk/anthropic",
    "gemini": "@ai-sdk/google",
}
# Its "timeout" option stays unset: when that expires, OpenCode does not retry.
_TIMEOUTS = dict.fromkeys(("chunkTimeout", "headerTimeout"), TIMEOUT_MS)
_DEFAULT_OUTPUT = 32_000


def provider(url: str, grant: Grant, name: str, model: str | None, key: str) -> Json:
    """The entry for a kept provider. One that OpenCode knows keeps its catalogue."""
    version = "v1beta" if name == "google" or (name not in VENDORS and grant.wire == "gemini") else "v1"
    entry: Json = {"options": {"baseURL": f"{url}/{version}", "apiKey": key, **_TIMEOUTS}}
    if name not in VENDORS:
        entry |= {"npm": _PACKAGES.get(grant.wire, DEFAULT_PACKAGE), "models": {model: {}} if model else {}}
    return entry


class OpenCodeRouter(Router):
    name = "opencode"
    title = "OpenCode"
    headless = ("run",)
    how_to_log_in = "run `opencode auth login`"
    housekeeping = (
        *("auth", "completion", "db", "debug", "export", "import", "mcp", "models", "plugin", "providers"),
        *("session", "stats", "uninstall", "upgrade"),
    )
    _asked: dict[str, list[Json]] | None = None

    @cached_property
    def _layers(self) -> layers.Layers:
        return layers.read(self.situation)

    @property
    def interactive(self) -> bool:
        command = self.situation.command
        headless = {"run", "serve", "acp"} & set(command) and not has_option(command, "-i", "--interactive")
        return not self.situation.driven and not headless

    def named_provider(self) -> str | None:
        return _provider_of(option(self.situation.command, "-m", "--model") or "")

    def default_provider(self) -> str | None:
        return _provider_of(self._default_model())

    def model_arguments(self, model: str, provider: str) -> list[str]:
        return ["--model", f"{provider}/{model}" if provider else model]

    async def own_model(self, model: str) -> str:
        if "/" in model:
            return model
        offered = [
            name for name, models in (await self._catalogue()).items() if any(m.get("id") == model for m in models)
        ]
        default = self.default_provider()
        if default and (default in offered or not offered):
            return f"{default}/{model}"
        if len(offered) != 1:
            found = f"{' and '.join(offered)} each have" if offered else "none of OpenCode's providers has"
            raise TideoverError(f"-m: {found} a model {model}; write it as PROVIDER/MODEL")
        return f"{offered[0]}/{model}"

    def _default_model(self) -> str:
        settings = self._layers.settings
        agent = option(self.situation.command, "--agent") or text_at(settings, "default_agent") or "build"
        model = text_at(settings, "agent", agent, "model") or text_at(settings, "model")
        return layers.expand(model, self.situation) or self._layers.recent_model

    def _side_models(self) -> list[str]:
        settings = self._layers.settings
        others = [
            text_at(each, "model") for kind in ("agent", "mode", "command") for each in obj(settings.get(kind)).values()
        ]
        return [layers.expand(model, self.situation) for model in [text_at(settings, "small_model"), *others] if model]

    async def destinations(self) -> list[Destination]:
        command, own = self.situation.command, self._layers
        if has_option(command, "--attach") or command[1:2] == ["attach"]:
            return [direct("opencode", "", "the session runs outside this command")]
        if any(obj(entry).get("type") == "wellknown" for entry in own.credentials.values()):
            return [direct("opencode", "", "its providers are set by your organisation's server")]
        main = self.named_provider() or self.default_provider()
        configured = list(obj(own.settings.get("provider")))
        resumes = has_option(command, "-c", "--continue", "-s", "--session") and not self.named_provider()
        others: list[str] = []
        # A continued session keeps its model, and on OpenCode's own screen the user can pick any.
        if resumes or self.interactive or {"serve", "acp"} & set(command) or not self.situation.may_ask:
            others = [*configured, *(await self._catalogue() or VENDORS)]
        elif main is None:  # it takes the first that it can use
            others = configured or list(await self._catalogue() or VENDORS)
        found = (await self._provider(main)).destinations() if main else []
        if found and found[0].mode == "direct" and not found[0].displaceable and self._asked:
            found[0] = replace(found[0], missing=f"OpenCode has no key for {main}: {self.how_to_log_in}")
        found += await self._usable([*map(_provider_of, self._side_models()), *others], but=main)
        return await self._unless_moved(found) or [unusable("opencode", "", "no provider was found in its settings")]

    async def side_destinations(self) -> list[Destination]:
        return await self._unless_moved(await self._usable(list(map(_provider_of, self._side_models())), but=None))

    async def _unless_moved(self, destinations: list[Destination]) -> list[Destination]:
        """A plugin can change an address after all settings are merged, ours too. Such a provider goes direct."""
        if not destinations or not self._layers.has_plugins or "--pure" in self.situation.command:
            return destinations
        in_force, found = await self.ask_for_json("debug", "config"), []
        for destination in destinations:
            name = destination.slot
            address, written = (
                text_at(settings, "provider", name, "options", "baseURL")
                for settings in (in_force, self._layers.settings)
            )
            if address and address != layers.expand(written, self.situation):
                variables = [*destination.variables, *(VENDORS[name][1] if name in VENDORS else [])]
                found.append(direct(name, address, "a plugin sets its address", slot=name, variables=variables))
            else:
                found.append(destination)
        return found

    async def _usable(self, names: list[str | None], but: str | None) -> list[Destination]:
        disabled = self._layers.settings.get("disabled_providers")
        skipped = [None, but, *(disabled if isinstance(disabled, list) else [])]
        providers = [await self._provider(name) for name in dict.fromkeys(names) if name and name not in skipped]
        return [destination for each in providers for destination in each.destinations() if destination.displaceable]

    async def _provider(self, name: str) -> Provider:
        if Provider(name, self._layers, self.situation, []).needs_catalogue:
            await self._catalogue()
        return self._known_provider(name)

    def _known_provider(self, name: str) -> Provider:
        described = Provider(name, self._layers, self.situation, [])
        return (
            replace(described, catalogue=(self._asked or {}).get(name, [])) if described.needs_catalogue else described
        )

    async def _catalogue(self) -> dict[str, list[Json]]:
        """The models of each provider that OpenCode can use, as it reports them."""
        if self._asked is None:
            self._asked = {}
            said = await self.ask("models", "--verbose", *{"--pure"} & set(self.situation.command))
            for block in re.findall(r"^\{$.*?^\}$", said, re.MULTILINE | re.DOTALL):
                model = obj(load(block.encode()))
                self._asked.setdefault(text_at(model, "providerID"), []).append(model)
        return self._asked

    async def permissions(self, *, can_guard: bool) -> Permissions:
        return permissions.decide(self, self._layers)

    def limits(self) -> set[str]:
        settings = self._layers.settings
        holders = {"": settings, **obj(settings.get("agent"))}
        rules = {name: [at(each, "permission"), at(each, "tools")] for name, each in holders.items()}
        return {rule for rule in json_settings.leaves(rules) if rule.endswith(("deny", "ask", "False"))}

    @contextlib.contextmanager
    def probe_environment(self) -> Iterator[Mapping[str, str]]:
        """Each of its commands starts an npm install, and can leave a lock that holds up the next for a minute."""
        with tempfile.TemporaryDirectory() as for_its_locks:
            yield {**self.situation.env, "XDG_STATE_HOME": for_its_locks, "npm_config_offline": "true"}

    def credential_sources(self) -> list[object]:
        return [self._layers.settings, self._layers.credentials]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        ours: Json = {"provider": {}}
        models, logins, env = [option(command, "-m", "--model") or ""], [], {}
        if connection.model and not _provider_of(models[0]):
            ours["model"] = models[0] = f"{connection.routes[0][0].request.name}/{connection.model}"
        with contextlib.suppress(TideoverError):  # it is among the warnings
            models += [self._default_model(), *self._side_models()]
            logins = [name for name, entry in self._layers.credentials.items() if at(entry, "type") == "oauth"]
        for destination, url in connection.routes:
            name = destination.slot or destination.request.name
            if destination.mode == "relayed":
                ours["provider"][name] = self._relayed_entry(name, connection.urls_of(name))
            elif destination.mode == "kept":
                used = [model.partition("/")[2] for model in models if _provider_of(model) == name]
                entries = (self._kept_entry(connection, destination, url, model) for model in used or [""])
                ours["provider"][name] = json_settings.layered(entries)
                if name in logins:  # the plugin for that login would send the calls to its own address
                    env["OPENCODE_DISABLE_DEFAULT_PLUGINS"] = "1"
        if notice:
            (file := connection.scratch / "notice.md").write_text(notice)
            ours["instructions"] = [str(file)]
        if settings.get("plugin") and self._needs_no_install(command):
            # With a plugin it would wait for npm before its first call. Ours removes both variables as it loads.
            env |= {"npm_config_offline": "true", "TIDEOVER_NPM_OFFLINE": "1"}
        merged = json_settings.joined(json_settings.joined(layers.content(self.situation), ours), settings)
        return CommandLine(command, env | {layers.CONTENT: json.dumps(merged)})

    def _needs_no_install(self, command: list[str]) -> bool:
        """Whether our plugin will load, and is the only script that OpenCode would wait on npm for."""
        names = {name.lower() for name in self.situation.env}
        if "--pure" in command or names & {"opencode_pure", "npm_config_offline"}:
            return False
        with contextlib.suppress(TideoverError):  # it is among the warnings
            return not (self._layers.has_plugins or self._layers.has_tools)
        return False

    def _relayed_entry(self, name: str, urls: dict[str, str]) -> Json:
        if len(urls) == 1:
            return {"options": {"baseURL": next(iter(urls.values())), **_TIMEOUTS}}
        apis = self._known_provider(name).apis()
        models = {model: {"provider": {"npm": api.package, "api": urls[api.address]}} for model, api in apis.items()}
        return {"options": _TIMEOUTS, "models": models}

    def _kept_entry(self, connection: Connection, destination: Destination, url: str, model: str) -> Json:
        grant = connection.grant_for(destination.request.name, model)
        entry = provider(url, grant, destination.slot or destination.request.name, model, grant.token)
        if model and (window := grant.context_window):
            # OpenCode needs both limits, and compacts when the window less the output limit is full.
            entry["models"] = {model: {"limit": {"context": window, "output": min(_DEFAULT_OUTPUT, window // 4)}}}
        return entry


def _provider_of(model: str) -> str | None:
    provider, slash, _ = model.partition("/")
    return provider if slash and provider else None


ROUTER = OpenCodeRouter
