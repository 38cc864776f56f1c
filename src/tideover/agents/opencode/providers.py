"""Where each of OpenCode's providers would send its calls, and with which credential."""

from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from tideover.agents.opencode import layers
from tideover.agents.opencode.layers import Layers
from tideover.agents.routing import chatgpt
from tideover.agents.routing.choice import is_defined
from tideover.agents.routing.destination import Destination, direct, kept, relayed
from tideover.agents.routing.json_settings import at, text_at
from tideover.agents.routing.router import Situation
from tideover.providers.network import is_loopback
from tideover.wires.payloads import Json, obj

VENDORS = {
    "anthropic": ("@ai-sdk/anthropic", ["ANTHROPIC_API_KEY"]),
    "openai": ("@ai-sdk/openai", ["OPENAI_API_KEY"]),
    "google": ("@ai-sdk/google", ["GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "GOOGLE_API_KEY"]),
    "openrouter": ("@openrouter/ai-sdk-provider", ["OPENROUTER_API_KEY"]),
}
"""The providers that need no look-up in OpenCode's catalogue, each with its package and its key variables."""
DEFAULT_PACKAGE = "@ai-sdk/openai-compatible"
# The packages whose wire the proxy knows, each with its default address and the variable that changes it.
_RELAYABLE = {
    DEFAULT_PACKAGE: ("", ""),
    "@ai-sdk/openai": ("https://api.openai.com/v1", "OPENAI_BASE_URL"),
    "@ai-sdk/anthropic": ("https://api.anthropic.com/v1", "ANTHROPIC_BASE_URL"),
    "@ai-sdk/google": ("https://generativelanguage.googleapis.com/v1beta", ""),
    "@openrouter/ai-sdk-provider": ("https://openrouter.ai/api/v1", ""),
    "@ai-sdk/cerebras": ("https://api.cerebras.ai/v1", ""),
    "@ai-sdk/groq": ("https://api.groq.com/openai/v1", ""),
    "@ai-sdk/mistral": ("https://api.mistral.ai/v1", ""),
    "@ai-sdk/togetherai": ("https://api.together.xyz/v1", ""),
    "@ai-sdk/xai": ("https://api.x.ai/v1", ""),
}


@dataclass(frozen=True, slots=True)
class Api:
    """How one model is called."""

    package: str
    address: str


@dataclass(frozen=True, slots=True)
class Provider:
    name: str
    own: Layers
    situation: Situation
    catalogue: list[Json]
    """Its models as OpenCode reports them. It is empty if OpenCode was not asked."""

    @property
    def entry(self) -> Json:
        return obj(at(self.own.settings, "provider", self.name))

    @property
    def stored(self) -> Json:
        return obj(self.own.credentials.get(self.name))

    @property
    def needs_catalogue(self) -> bool:
        entry = self.entry
        is_described = text_at(entry, "npm") and (text_at(entry, "options", "baseURL") or text_at(entry, "api"))
        return not (self.name in VENDORS or is_described or self._is_only_ours)

    @property
    def _is_only_ours(self) -> bool:
        return is_defined(self.situation.config, self.name) and not self.entry and not self.stored

    def apis(self) -> dict[str, Api]:
        """By model. The key is empty for a provider that lists none."""
        if self.catalogue:
            return {
                text_at(m, "id"): self._api(text_at(m, "api", "npm"), text_at(m, "api", "url")) for m in self.catalogue
            }
        if not self.entry and self.name not in VENDORS:
            return {}
        package = text_at(self.entry, "npm") or VENDORS.get(self.name, (DEFAULT_PACKAGE, []))[0]
        address = text_at(self.entry, "api")
        return {
            name: self._api(text_at(model, "provider", "npm") or package, text_at(model, "provider", "api") or address)
            for name, model in (obj(self.entry.get("models")) or {"": {}}).items()
        }

    def _api(self, package: str, listed: str) -> Api:
        default, variable = _RELAYABLE.get(package, ("", ""))
        given = layers.expand(text_at(self.entry, "options", "baseURL") or listed, self.situation)
        address = given or self.situation.get(variable) or default
        if package == "@ai-sdk/anthropic" and address.rstrip("/") == "https://api.anthropic.com":
            address = default  # that package adds the /v1 itself
        return Api(package, address)

    def destinations(self) -> list[Destination]:
        """One for each address among its models."""
        # OpenCode's own service has models that need no login.
        is_free = self.name == "opencode" and not (self.stored or self.entry or self.situation.get("OPENCODE_API_KEY"))
        return [replace(each, anonymous=True) if is_free else each for each in self._destinations()]

    def _destinations(self) -> list[Destination]:
        name, situation, apis = self.name, self.situation, self.apis().values()
        if self._is_only_ours:
            return [kept(name, name)]
        if self.stored.get("type") == "oauth":
            return [self._with_login()]
        usual = VENDORS[name][1] if name in VENDORS else [f"{name.upper().replace('-', '_')}_API_KEY"]
        has_own_key = self.stored or text_at(self.entry, "options", "apiKey")
        keys = [] if has_own_key else [variable for variable in usual if situation.get(variable)]
        if not (keys or has_own_key or self.entry or self.catalogue):
            # For a provider that tideover knows, the lease says which key is missing, if one is.
            unusable = kept(name, name) if name in situation.config.providers else direct(name, "", "it has no key")
            return [replace(unusable, displaceable=False, anonymous=True)]

        variables = [*layers.variables_in(self.entry), *keys]
        if (written := text_at(self.entry, "options", "baseURL")) and not layers.expand(written, situation):
            return [direct(name, "", f"its baseURL, {written}, is empty", slot=name, variables=variables)]
        addresses = list(dict.fromkeys(api.address for api in apis)) or [""]
        if not all(addresses) or any(api.package not in _RELAYABLE for api in apis):
            return [direct(name, addresses[0], "tideover cannot relay this provider", slot=name, variables=variables)]
        if at(self.own.managed, "provider", name, "options", "baseURL"):
            return [direct(name, addresses[0], "managed settings fix its address", slot=name, variables=variables)]
        if (
            name in VENDORS
            and variables == keys == usual[:1]
            and all(situation.keeps(name, each) for each in addresses)
        ):
            return [kept(name, name)]
        found = [relayed(name, address, situation.env, slot=name, variables=variables) for address in addresses]
        return [replace(each, missing=self._missing_key(each)) for each in found]

    def _missing_key(self, destination: Destination) -> str:
        """A server on this machine may not check the key, and a header may take its place."""
        written = text_at(self.entry, "options", "apiKey")
        is_local = is_loopback(urlsplit(destination.request.base_url or "").hostname or "")
        has_other = self.stored or at(self.entry, "options", "headers")
        if (
            not is_local
            and not has_other
            and written.startswith("{env:")
            and not layers.expand(written, self.situation)
        ):
            return f"OpenCode's provider {self.name} needs a key: set {' and '.join(layers.variables_in(written))}"
        return ""

    def _with_login(self) -> Destination:
        address = layers.expand(text_at(self.entry, "options", "baseURL"), self.situation)
        if self.name != "openai":
            return direct(self.name, address, "its login decides the address", slot=self.name)
        region = chatgpt.account(text_at(self.stored, "access")).get("chatgpt_compute_residency")
        if region not in (None, "no_constraint"):
            return direct("chatgpt", chatgpt.ADDRESS, chatgpt.REGIONAL, slot=self.name)
        # With this login, OpenCode sends a call for any address that ends in /v1 to ChatGPT.
        if not address or address.rstrip("/").endswith("/v1"):
            address = chatgpt.ADDRESS
        return replace(relayed("chatgpt", address, self.situation.env, slot=self.name), account=chatgpt.ACCOUNT)
