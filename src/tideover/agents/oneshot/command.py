"""What each one-shot agent must supply, and the row in the table of drivers that is made from it."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from tideover.agents.oneshot.events import Reader
from tideover.agents.oneshot.orders import Orders
from tideover.agents.protocol import Options, Say, Setup
from tideover.agents.routing import shims
from tideover.config import suggest
from tideover.errors import TideoverError
from tideover.wires.payloads import Json


@dataclass(frozen=True, slots=True)
class Invocation:
    """One launch, before the route is added. The prompt goes to standard input."""

    arguments: list[str]
    settings: Json = field(default_factory=dict)
    """In the agent's own format. They are laid over the user's."""
    variables: dict[str, str] = field(default_factory=dict)


class Command:
    """One agent's command line, hooks and events. An instance serves one lease."""

    name: ClassVar[str]
    """The name of its program."""
    title: ClassVar[str]
    tested_version: ClassVar[str]
    package: ClassVar[str]
    """Its name on npm."""
    reserved_flags: ClassVar[Collection[str]]
    """Those that tideover sets itself, or that would take the session out of its hands."""
    permission_flags: ClassVar[Collection[str]]
    """Any of these among the user's arguments replaces our permissions."""
    default_permissions: ClassVar[str] = "may read, edit and run commands"
    thinking_levels: ClassVar[Sequence[str]] = ()
    untimed_tool: ClassVar[str | None] = None
    """The name of its shell tool, if the agent cannot be given a time limit for a command."""
    keeps_failed_prompt: ClassVar[bool] = True
    """Whether a prompt stays in the session when the first model call for it fails."""
    why_hooks_are_off: ClassVar[str]

    def __init__(self, setup: Setup, orders: Orders, note: Say) -> None:
        self.setup = setup
        self.orders = orders
        self.note = note
        """Tells the user something, once."""

    async def invocation(self, session: str | None, *, read_only: bool) -> Invocation:
        """``read_only`` is for a write-up when the hooks cannot refuse tools."""
        raise NotImplementedError

    def reader(self) -> Reader:
        raise NotImplementedError

    @classmethod
    def check(cls, options: Options) -> None:
        if ours := flags_among(options.arguments, {"--", *cls.reserved_flags}):
            raise TideoverError(
                f"{cls.title}'s {ours[0]} cannot be used under `tideover run`, which sets the prompt, session, "
                "folder and output itself; leave it out, or use `tideover exec`"
            )
        if (level := options.thinking) is not None and level not in cls.thinking_levels:
            fix = suggest(level, cls.thinking_levels) if cls.thinking_levels else "; set it in its own settings"
            raise TideoverError(f"--thinking: {cls.title} has no level {level!r}{fix}")

    @classmethod
    async def find(cls, say: Say) -> list[str]:
        if (found := shims.real_program(cls.name, os.environ.get("PATH"))) is None:
            raise TideoverError(
                f"--agent {cls.name}: {cls.title} is not installed, or `{cls.name}` is not on PATH; "
                f"install it with `npm install -g {cls.package}`"
            )
        return [str(Path(found).absolute())]

    @classmethod
    def own_permissions(cls, options: Options) -> list[str]:
        """The user's flags that replace our permissions."""
        return flags_among(options.arguments, cls.permission_flags)

    @classmethod
    def permissions(cls, options: Options) -> str:
        theirs = cls.own_permissions(options)
        return f"has the permissions of your {' and '.join(theirs)}" if theirs else cls.default_permissions


def flags_among(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """Those of the flags that are given, as ``FLAG`` or ``FLAG=VALUE``."""
    return list(dict.fromkeys(name for word in arguments if (name := word.partition("=")[0]) in flags))
