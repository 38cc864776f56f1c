"""A user's own pi. It runs on a private config folder, with links to the user's files that we do not change."""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tideover.agents.pi import install, settings
from tideover.agents.pi.settings import with_full_paths
from tideover.agents.routing import folders, json_settings
from tideover.agents.routing.choice import is_defined
from tideover.agents.routing.command_line import (
    CommandLine,
    has_option,
    option,
    options_among,
    take_option,
    with_options,
)
from tideover.agents.routing.destination import Destination, direct, kept, relayed, unusable
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.router import Connection, Router
from tideover.agents.routing.sdk import SUBSCRIPTION_TOKEN
from tideover.budgets import MAX_LEASE
from tideover.config import CATALOGUED
from tideover.errors import TideoverError
from tideover.providers import network
from tideover.wires.payloads import Json, load, obj

_REPORTER = Path(__file__).with_name("report-models.js")
_RELAYABLE = {
    "openai-completions",
    "openai-responses",
    "openai-codex-responses",
    "anthropic-messages",
    "google-generative-ai",
}
_MODEL_FIELDS = (
    *("id", "name", "api", "reasoning", "thinkingLevelMap", "input", "inputLimits", "cost", "promptCache"),
    *("contextWindow", "maxTokens", "samplingParams", "samplingParamsByThinkingLevel", "compat"),
)
_RESUMES = ("-c", "--continue", "-r", "--resume", "--session", "--session-id", "--fork")
_ANTHROPIC_BEARERS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN")
_APPROVALS = ("-a", "--approve", "-na", "--no-approve")
_APPEND = "--append-system-prompt"
_DIRECT_RETRIES = 100


class PiRouter(Router):
    name = "pi"
    title = "pi"
    headless = ("-p",)
    how_to_log_in = "start `pi` and type /login, or set a provider's key"
    housekeeping = ("auth", "config", "install", "list", "mcp", "remove", "uninstall", "update", "--list-models")
    _report: Json

    @cached_property
    def _folder(self) -> Path:
        given = option(self.situation.command, "--agent-dir")
        return self.situation.directory / given if given else self.situation.folder("PI_CODING_AGENT_DIR", ".pi/agent")

    def _file(self, name: str) -> Json:
        return json_settings.read_if_there(self._folder / name)

    @cached_property
    def _env(self) -> dict[str, str]:
        """Its ``httpProxy`` setting is the default for both variables."""
        proxy = text_at(self._file("settings.json"), "httpProxy")
        defaults = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy} if proxy else {}
        return network.as_node_reads({**defaults, **self.situation.env})

    @property
    def interactive(self) -> bool:
        command = self.situation.command
        return (
            not self.situation.driven and not has_option(command, "-p", "--print") and option(command, "--mode") is None
        )

    def named_provider(self) -> str | None:
        command = self.situation.command
        provider, slash, _ = (option(command, "--model") or "").partition("/")
        return option(command, "--provider") or (provider if slash else None)

    def default_provider(self) -> str | None:
        return text_at(self._file("settings.json"), "defaultProvider") or None

    def model_arguments(self, model: str, provider: str) -> list[str]:
        return [*(["--provider", provider] if provider else []), "--model", model]

    async def destinations(self) -> list[Destination]:
        own = obj(self._file("models.json").get("providers"))
        credentials = self._file("auth.json")
        self._report = await self._ask()
        if at(self._report, "model", "provider") == "unknown":  # its placeholder for no model
            del self._report["model"]
        main = text_at(self._report, "model", "provider") or self.named_provider() or self.default_provider()
        if (named := self.named_provider()) in self.situation.config.providers and not self._models(named, own):
            main = named  # pi learns of it from us
        command = self.situation.command
        is_open = self.interactive or has_option(command, *_RESUMES) or option(command, "--mode") == "rpc"
        others = [text_at(model, "provider") for model in self._report.get("models", [])] if is_open else []
        if not self.situation.may_ask:
            others = [*own, *filter(self.situation.keeps, CATALOGUED)]
        names = dict.fromkeys(filter(None, [main, *others]))
        found = [each for name in names for each in self._destinations_of(name, own, obj(credentials.get(name)))]
        found = found or [unusable("pi", "", "it reported no model that it can use")]
        if self._report.get("models") == [] and found[0].mode != "kept" and not has_option(command, "--api-key"):
            unset = [name for name in _variables_in(own.get(main or "", own)) if not self.situation.get(name)]
            found[0] = replace(found[0], missing=f"pi needs a key: set {unset[0]}" if unset else self.needs_login())
        return found

    async def _ask(self) -> Json:
        """Start pi with the options that choose its model, and no prompt."""
        command = self.situation.command
        if self.situation.driven and self.situation.may_ask:
            self.installed = await install.pi_command(lambda _: None)
        arguments = ["--mode", "rpc", "--offline", "--no-session", "--no-mcp", "-e", str(_REPORTER)]
        for name in ("--provider", "--model", "--models", "--agent-dir", "-e", "--extension"):
            arguments += [word for value in take_option(command, name)[0] for word in (name, value)]
        arguments += [*options_among(command, (*_APPROVALS, "-ne", "--no-extensions")), *self._approval()]
        answer = await self.converse(arguments, [], ("statusKey", "tideover-models"))
        return obj(load(text_at(answer, "statusText").encode()))

    def _models(self, name: str | None, own: Json) -> list[Json]:
        """A provider's models, each with its ``baseUrl`` and ``api``. The one in use comes first."""
        reported = [obj(self._report.get("model")), *self._report.get("models", [])]
        if models := [model for model in reported if model.get("provider") == name]:
            return models
        entry = obj(own.get(name or ""))
        defaults = {key: entry[key] for key in ("baseUrl", "api") if key in entry}
        return [defaults | model for model in _listed(entry) or [{}] if defaults or model]

    def _destinations_of(self, name: str, own: Json, stored: Json) -> list[Destination]:
        """One for each address among the provider's models."""
        situation, entry, models = self.situation, obj(own.get(name)), self._models(name, own)
        configured = situation.config.providers.get(name)
        has_own_key = stored or "apiKey" in entry or has_option(situation.command, "--api-key")
        usual = (configured and configured.api_key_env) or f"{name.upper().replace('-', '_')}_API_KEY"
        bearers = list(filter(situation.get, _ANTHROPIC_BEARERS)) if name == "anthropic" else []
        variables = _variables_in([entry, stored])
        variables += [] if has_own_key else [usual, *bearers]
        addresses = list(dict.fromkeys(text_at(model, "baseUrl") for model in models)) or [""]
        registered = name in self._report.get("registered", [])

        is_plain = not (has_own_key or bearers or registered or "baseUrl" in json.dumps(entry))
        is_keepable = situation.keeps(name) and not situation.changes_network(self._env)
        if configured and is_plain and (not models or is_keepable or is_defined(situation.config, name)):
            return [kept(name, name)]
        keys = [text_at(stored, "key"), text_at(entry, "apiKey"), *map(situation.get, variables)]
        is_login = stored.get("type") == "oauth" and name != "openai-codex"
        apis = {model.get("api") or "openai-completions" for model in models}
        if is_login or any(key.startswith(SUBSCRIPTION_TOKEN) for key in keys):
            reason = "tideover does not handle this login"
        elif registered:
            reason = "an extension sets its address"
        elif not models:
            reason = "pi did not report its address"
        elif not all(addresses) or "{" in "".join(addresses) or not apis <= _RELAYABLE:
            reason = "tideover cannot relay this provider"
        else:
            return [relayed(name, address, self._env, slot=name, variables=variables) for address in addresses]
        is_set_up = bool(has_own_key or models)
        return [direct(name, addresses[0], reason, slot=name, variables=variables, displaceable=is_set_up)]

    def credential_sources(self) -> list[object]:
        return [self._file("models.json"), self._file("auth.json")]

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        theirs, models = with_full_paths(self._file("settings.json"), self._folder), self._file("models.json")
        own, providers = obj(models.get("providers")), {}
        main = connection.routes[0][0].slot or connection.routes[0][0].request.name
        model = _named_model(command)
        if model is None and connection.chosen and theirs.get("defaultProvider") != main:
            theirs.pop("defaultModel", None)
            theirs |= {"defaultProvider": main} | ({"defaultModel": connection.model} if connection.model else {})
        if model is None and theirs.get("defaultProvider") == main:
            model = text_at(theirs, "defaultModel") or None

        kept_providers = set()
        for destination, url in connection.routes:
            name = destination.slot or destination.request.name
            if destination.mode == "kept":
                its_model = model if name == main else None
                providers[name] = _kept_entry(obj(own.get(name)), url, connection, destination, its_model)
                kept_providers.add(name)
            elif destination.mode == "relayed":
                providers[name] = _relayed_entry(obj(own.get(name)), self._models(name, own), connection.urls_of(name))
        files = {
            "settings.json": json_settings.joined(json_settings.merged(theirs, _own_settings(connection)), settings),
            "models.json": models | {"providers": own | providers},
        }
        if (credentials := self._file("auth.json")).keys() & kept_providers:
            # A stored key would beat the lease token. No login is copied, since its refresh could end the user's own.
            keys = {name: entry for name, entry in credentials.items() if at(entry, "type") != "oauth"}
            files["auth.json"] = {name: entry for name, entry in keys.items() if name not in kept_providers}
        command = self._with_notice(with_options(take_option(command, "--agent-dir")[1], self._approval()), notice)
        return CommandLine(command, {"PI_CODING_AGENT_DIR": str(self._private_folder(connection.scratch, files))})

    def _private_folder(self, scratch: Path, files: dict[str, Json]) -> Path:
        private = scratch / "pi"
        try:
            (self._folder / "sessions").mkdir(parents=True, exist_ok=True)
            json_settings.mirror(self._folder, private, but=files)
        except OSError as error:
            raise TideoverError(f"cannot use {error.filename}: {error.strerror}") from None
        for name, content in files.items():
            json_settings.write(private / name, content)
        return private

    def _with_notice(self, command: list[str], notice: str | None) -> list[str]:
        """The option turns off pi's search for ``APPEND_SYSTEM.md``, so the file that it would find is named too."""
        if not notice:
            return command
        projects = [self.situation.directory / ".pi/APPEND_SYSTEM.md"] if self._trusts_project() else []
        found = (
            []
            if has_option(command, _APPEND)
            else [*filter(Path.exists, [*projects, self._folder / "APPEND_SYSTEM.md"])]
        )
        return with_options(command, [word for text in [*map(str, found[:1]), notice] for word in (_APPEND, text)])

    def _trusts_project(self) -> bool:
        if given := options_among(self.situation.command, _APPROVALS):
            return given[-1] in ("-a", "--approve")
        saved = settings.saved_trust(self._file("trust.json"), self.situation.directory)
        return text_at(self._file("settings.json"), "defaultProjectTrust") == "always" if saved is None else saved

    def _approval(self) -> list[str]:
        """pi takes a worktree for a new project, and would leave out the extensions that guard its checkout."""
        directory, command = self.situation.directory, self.situation.command
        is_worktree = folders.in_main_checkout(directory) != directory
        return (
            ["--approve"] if is_worktree and not options_among(command, _APPROVALS) and self._trusts_project() else []
        )


def _own_settings(connection: Connection) -> Json:
    if connection.routes[0][0].mode == "direct":
        return {"retry": {"enabled": True, "maxRetries": _DIRECT_RETRIES}}
    return settings.timeouts(MAX_LEASE)


def _named_model(command: list[str]) -> str | None:
    model = option(command, "--model")
    # After --provider, a slash belongs to the model's own name.
    return model if model is None or option(command, "--provider") else model.partition("/")[2] or model


def _variables_in(settings: object) -> list[str]:
    return re.findall(r"\$\{?(\w+)", json.dumps(settings))


def _listed(entry: Json) -> list[Json]:
    return list(map(obj, entry["models"])) if isinstance(entry.get("models"), list) else []


def _kept_entry(theirs: Json, url: str, connection: Connection, destination: Destination, model: str | None) -> Json:
    grant = connection.grant_for(destination.request.name, model)
    ours = settings.provider(url, grant, model)
    if not theirs:
        return ours
    # The user's own description of the provider stands. Only its address and key change.
    address = settings.base_url(url, theirs["api"]) if "api" in theirs else ours["baseUrl"]
    models = [{key: value for key, value in each.items() if key != "baseUrl"} for each in _listed(theirs)]
    return theirs | {"baseUrl": address, "apiKey": ours["apiKey"]} | ({"models": models} if models else {})


def _relayed_entry(theirs: Json, models: list[Json], urls: dict[str, str]) -> Json:
    """A provider has one address in this file, so each model at another address is listed with its own."""
    [(usual, _)] = Counter(text_at(model, "baseUrl") for model in models).most_common(1)
    listed = {str(each.get("id")): each for each in _listed(theirs)}
    for model in models:
        name, address = str(model.get("id")), text_at(model, "baseUrl")
        if name in listed or address != usual:
            described = listed.get(name) or {key: model[key] for key in _MODEL_FIELDS if at(model, key) is not None}
            listed[name] = described | {"baseUrl": urls[address]}
    return theirs | {"baseUrl": urls[usual]} | ({"models": list(listed.values())} if listed else {})


ROUTER = PiRouter
