"""Any other command. It is routed through the variables that the vendors' SDKs read."""

import msgspec

from tideover.agents.routing.command_line import CommandLine, sdk_variables
from tideover.agents.routing.router import Connection, Destination, Router, direct, kept, relayed
from tideover.wires.payloads import Json


class _Vendor(msgspec.Struct, frozen=True):
    address_variable: str
    default_address: str
    key_variables: tuple[str, ...]
    """The usual one comes first."""
    below_root: str = ""
    """What the SDK expects in its address, after the proxy's root."""


_VENDORS = {
    "anthropic": _Vendor(
        "ANTHROPIC_BASE_URL", "https://api.anthropic.com", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    ),
    "openai": _Vendor("OPENAI_BASE_URL", "https://api.openai.com/v1", ("OPENAI_API_KEY",), "/v1"),
    "google": _Vendor(
        "GOOGLE_GEMINI_BASE_URL", "https://generativelanguage.googleapis.com", ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    ),
}
# Programs built on LiteLLM, such as aider, read these too. One that is set holds the address that they would use.
_OLDER_NAMES = {"openai": "OPENAI_API_BASE", "anthropic": "ANTHROPIC_API_BASE"}
SUBSCRIPTION_TOKEN = "sk-ant-oat"
"""How the token of a Claude subscription begins."""


class SdkRouter(Router):
    name = None
    title = "The command"

    async def destinations(self) -> list[Destination]:
        """One for each vendor whose key or address is in the environment."""
        situation, found = self.situation, []
        for name, vendor in _VENDORS.items():
            keys = [variable for variable in vendor.key_variables if situation.get(variable)]
            if any(situation.get(variable).startswith(SUBSCRIPTION_TOKEN) for variable in keys):
                address = situation.get(vendor.address_variable) or vendor.default_address
                found.append(direct(name, address, "tideover never handles a subscription's login", variables=keys))
                continue
            slots = [slot for slot in (vendor.address_variable, _OLDER_NAMES.get(name, "")) if situation.get(slot)]
            addresses = {slot: situation.get(slot) for slot in slots}
            usual_key = keys == [vendor.key_variables[0]]
            if usual_key and all(situation.keeps(name, address) for address in [*addresses.values(), ""]):
                found += [kept(name, slot) for slot in {vendor.address_variable: ""} | addresses]
            elif keys or addresses:
                for slot, address in (addresses or {vendor.address_variable: vendor.default_address}).items():
                    found.append(relayed(name, address, situation.env, slot=slot, variables=keys))
        return found

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        if connection.chosen:
            return CommandLine(command, chosen_variables(connection))
        env = {}
        for destination, url in connection.routes:
            if destination.mode == "relayed":
                env[destination.slot] = url
            elif destination.mode == "kept":
                env |= _kept_variables(destination.request.name, url, connection.grant.token, destination.slot)
        return CommandLine(command, env)


def chosen_variables(connection: Connection) -> dict[str, str]:
    """Point the SDKs at the provider that the user chose."""
    (destination, url), token = connection.routes[0], connection.grant.token
    if connection.grant_for(destination.request.name, None).wire == "gemini":
        return _kept_variables("google", url, token)
    return sdk_variables(url, token)


def _kept_variables(name: str, url: str, token: str, slot: str = "") -> dict[str, str]:
    vendor = _VENDORS[name]
    return {slot or vendor.address_variable: url + vendor.below_root, vendor.key_variables[0]: token}
