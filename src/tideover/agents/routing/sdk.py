"""Any other command. It is routed through the variables that the vendors' SDKs read.

A script can give itself an address that we cannot see, such as ``${OPENAI_BASE_URL:-GATEWAY}``. Setting the variable
would send the gateway's key to the vendor, so where there is a sign of that, both variables are left alone.
"""

import re
import shutil
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from tideover.agents.routing.choice import is_defined
from tideover.agents.routing.command_line import CommandLine, sdk_variables
from tideover.agents.routing.destination import Destination, direct, kept, relayed
from tideover.agents.routing.router import Connection, Router
from tideover.wires.payloads import Json


class _Vendor(msgspec.Struct, frozen=True):
    address_variable: str
    default_address: str
    key_variables: tuple[str, ...]
    """The usual one comes first."""
    key_form: str
    """A pattern that is found in the vendor's own keys, and not in those of gateways."""
    below_root: str = ""
    """What the SDK expects in its address, after the proxy's root."""


_VENDORS = {
    "anthropic": _Vendor(
        "ANTHROPIC_BASE_URL", "https://api.anthropic.com", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "^sk-ant-"
    ),
    "openai": _Vendor(
        "OPENAI_BASE_URL", "https://api.openai.com/v1", ("OPENAI_API_KEY",), "^sk-(proj|svcacct|admin)-|T3BlbkFJ", "/v1"
    ),
    "google": _Vendor(
        "GOOGLE_GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        r"^(AIza|AQ\.)",
    ),
}
# Programs built on LiteLLM, such as aider, read these too. One that is set holds the address that they would use.
_OLDER_NAMES = {"openai": "OPENAI_API_BASE", "anthropic": "ANTHROPIC_API_BASE"}
_READS = {
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), ("package.json",)),
    "make": ("GNUmakefile", "makefile", "Makefile"),
    "just": ("justfile", "Justfile"),
}
"""The files that a program runs commands from without being given their names."""
_BYTES_READ = 2**20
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
            is_kept = usual_key and all(situation.keeps(name, address) for address in [*addresses.values(), ""])
            mention, foreign = (self._mention(name), self._foreign_key(name, keys)) if keys else ("", "")
            if not addresses and (doubt := mention or foreign):
                # A key that one of the installed agents has for its gateway is routed when that agent starts.
                if mention or not set(keys) <= set(situation.spared):
                    found.append(direct(name, "", f"{doubt}, so its key and address are left alone", variables=keys))
            elif is_kept and not mention:
                found += [kept(name, slot) for slot in {vendor.address_variable: ""} | addresses]
            elif keys or addresses:
                for slot, address in (addresses or {vendor.address_variable: vendor.default_address}).items():
                    found.append(relayed(name, address, situation.env, slot=slot, variables=keys))
        return found

    def _mention(self, name: str) -> str:
        for variable in filter(None, (_VENDORS[name].address_variable, _OLDER_NAMES.get(name))):
            if source := next((source for source, text in self._sources.items() if variable in text), None):
                return f"{source} mentions {variable}"
        return ""

    def _foreign_key(self, name: str, keys: list[str]) -> str:
        """A key that the config file or a parent run has taken for this provider needs no form."""
        situation = self.situation
        for key in [] if is_defined(situation.config, name) else keys:
            if (value := situation.get(key)) != situation.parent_token and not re.search(
                _VENDORS[name].key_form, value
            ):
                return f"{key} does not look like one of {name}'s own keys"
        return ""

    @cached_property
    def _sources(self) -> dict[str, str]:
        """The command, the files that it names, and each ``.env`` that it may load."""
        command, directory = self.situation.command, self.situation.directory
        words = [*command, *re.findall(r"[^\s;&|<>()='\"]+", " ".join(command))]
        names = [*words, *(name for word in words for name in _READS.get(word.rpartition("/")[2], ()))]
        names += [".env", *(str(folder / ".env") for folder in directory.parents)]
        names += filter(None, [shutil.which(command[0], path=self.situation.env.get("PATH"))])
        sources = {"the command": " ".join(command)}
        for name in dict.fromkeys(names):
            with suppress(OSError, RuntimeError):  # most words name no file, and ~WORD no user
                if (path := directory / Path(name).expanduser()).is_file():
                    with path.open("rb") as file:
                        sources[name] = file.read(_BYTES_READ).decode(errors="replace")
        return sources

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
