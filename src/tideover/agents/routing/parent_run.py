"""What a run tells the programs inside it, so that a shim or a nested run can plan routes of its own.

It travels in one variable, and holds no key that the run withholds.
"""

import os
import re
import zlib
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tideover.config import Config, Provider
from tideover.lease_messages import Grant

VARIABLE = "TIDEOVER_ROUTING"
_NO_IDENTITY = re.compile("REGION|BEARER_TOKEN|CA_BUNDLE|PAGER")


class Change(Struct, frozen=True, array_like=True):
    """How one variable differs from what the user had."""

    original: bytes | None
    """``None`` if it was not set, or was withheld."""
    withheld: bool
    checksum: int
    """Of the value that we gave it. A program that sets the variable anew keeps its own value."""


class ParentRun(Struct, frozen=True, kw_only=True):
    grant: Grant
    """Without its secrets."""
    binding: bool
    """The user chose the lease's provider for every program inside the run."""
    shared: bool
    model: str | None
    providers: dict[str, Provider]
    changes: dict[str, Change]
    scratch: bytes
    command: int
    """The checksum of the routed agent's name and arguments."""
    aws: dict[str, int] = {}
    """The ``aws_checksums`` of the proxy's process."""

    @property
    def config(self) -> Config:
        return Config(model=self.model, providers=self.providers)

    def binds(self, *, has_own_routes: bool) -> bool:
        """Whether a program inside the run must use the lease's provider."""
        return self.binding or (bool(self.grant.provider) and not has_own_routes)

    def users_environment(self, env: Mapping[str, str], token: str) -> dict[str, str]:
        """``env`` with our changes undone. A key that we withheld gets the lease token as its value."""
        restored = {name: value for name, value in env.items() if name != VARIABLE}
        for name, change in self.changes.items():
            if checksum(env.get(name)) == change.checksum:
                restored.pop(name, None)
                if change.withheld or change.original is not None:
                    restored[name] = token if change.original is None else os.fsdecode(change.original)
        return restored


def read(env: Mapping[str, str]) -> ParentRun | None:
    """``None`` outside a run, and under a lease that was handed over by ``TIDEOVER_TOKEN`` alone."""
    try:
        parent = msgspec.json.decode(os.fsencode(env.get(VARIABLE, "")), type=ParentRun)
    except (msgspec.DecodeError, UnicodeError):
        return None
    return parent if parent.grant.id == env.get("TIDEOVER_RUN") else None


def checksum(text: str | None) -> int:
    return -1 if text is None else zlib.crc32(os.fsencode(text))


def aws_checksums(env: Mapping[str, str]) -> dict[str, int]:
    """Of the variables that decide as whom a call to AWS is signed."""
    named = {name: value.strip() for name, value in env.items() if name.startswith("AWS_") or name == "HOME"}
    return {name: checksum(value) for name, value in named.items() if value and not _NO_IDENTITY.search(name)}


def command_checksum(agent: str, arguments: Sequence[str]) -> int:
    return checksum("\0".join([agent, *arguments]))


def changes(users: Mapping[str, str], ours: Mapping[str, str], withheld: Collection[str]) -> dict[str, Change]:
    return {
        name: Change(
            None if name in withheld or name not in users else os.fsencode(users[name]),
            name in withheld,
            checksum(ours.get(name)),
        )
        for name in sorted({*users, *ours})
        if (name in withheld or users.get(name) != ours.get(name))
        and not name.startswith("TIDEOVER_")
        and name != "PATH"
    }


def public_grant(grant: Grant) -> Grant:
    return replace(grant, token="", harness_key="")


def public_providers(config: Config) -> dict[str, Provider]:
    """The providers without the fields that can hold a credential."""
    return {
        name: replace(provider, base_url=provider.base_url.partition("?")[0], headers={}, query={}, hedge_after=None)
        for name, provider in config.providers.items()
    }
