"""What each agent must supply for ``run`` to drive it."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

import msgspec

from tideover.agents.hooks import Hooks
from tideover.agents.reader import Reader
from tideover.agents.routing import json_settings, shims
from tideover.agents.routing.command_line import CommandLine, options_among
from tideover.agents.routing.launcher import Launcher
from tideover.agents.routing.permissions import Permissions
from tideover.config import suggest
from tideover.errors import TideoverError
from tideover.files import write_atomic
from tideover.wires.payloads import Json, dump

Say = Callable[[str], None]


class Process(Protocol):
    """A process whose three standard streams are pipes."""

    process: asyncio.subprocess.Process

    async def end(self) -> int:
        """End it and all that it started, and return its exit status."""


class Options(msgspec.Struct, frozen=True):
    """What the user asked of the agent."""

    arguments: Sequence[str] = ()
    """The agent's own arguments, from after ``--``."""
    thinking: str | None = None


class Setup(msgspec.Struct, frozen=True):
    """All that an agent needs to work under one lease."""

    program: list[str]
    """What ``Driver.find`` returned."""
    options: Options
    folder: Path
    """Private to this agent in this run. It outlives the lease, and the agent may write to it."""
    directory: Path
    """Where the agent works."""
    run_id: str
    route: Launcher
    compaction: bool
    tool_timeout: float
    briefing: str
    """For the model, beside its own instructions and the user's."""
    permissions: Permissions
    spawn: Callable[[list[str], dict[str, str]], Awaitable[Process]]
    """Starts a whole command line with a whole environment, in ``directory``."""
    log: Callable[[bytes], None]
    """Takes each line for the transcript, without its line ending."""


class Place(NamedTuple):
    """All that says where an agent's sessions are. ``folder`` and ``directory`` are as in ``Setup``."""

    env: Mapping[str, str]
    folder: Path
    directory: Path


class Driver:
    """One agent's command line, events and files. An instance serves one lease."""

    name: ClassVar[str]
    """The name of its program."""
    title: ClassVar[str]
    tested_version: ClassVar[str]
    package: ClassVar[str]
    """Its name on npm."""
    reserved_flags: ClassVar[Collection[str]]
    """Those that tideover sets itself, or that would take the session out of its hands."""
    thinking_levels: ClassVar[Sequence[str]] = ()
    tags_calls: ClassVar[bool] = False
    """Whether a failure names its request. If not, it is the latest attempt."""
    reports_deltas: ClassVar[bool] = False
    """Whether each piece of a reply is a sign of life."""
    limits_commands: ClassVar[bool] = False
    """Whether it ends a command at ``tool_timeout`` itself."""
    keeps_failed_prompt: ClassVar[bool] = True
    """Whether a prompt stays in the session when the first model call for it fails."""
    why_hooks_are_off: ClassVar[str] = ""

    def __init__(self, setup: Setup, hooks: Hooks) -> None:
        self.setup = setup
        self.hooks = hooks

    @classmethod
    def check(cls, options: Options) -> None:
        """Raises ``TideoverError`` for options that cannot be used."""
        if ours := options_among(options.arguments, {"--", *cls.reserved_flags}):
            raise TideoverError(
                f"{cls.title}'s {ours[0]} cannot be used under `tideover run`, which sets the prompt, session, "
                "folder and output itself; leave it out, or use `tideover exec`"
            )
        if (level := options.thinking) is not None and level not in cls.thinking_levels:
            fix = suggest(level, cls.thinking_levels) if cls.thinking_levels else "; set it in its own settings"
            raise TideoverError(f"--thinking: {cls.title} has no level {level!r}{fix}")

    @classmethod
    async def find(cls, say: Say) -> list[str]:
        """The command that starts the agent. Raises ``TideoverError`` if there is none."""
        if (found := shims.real_program(cls.name, os.environ.get("PATH"))) is None:
            raise TideoverError(
                f"--agent {cls.name}: {cls.title} is not installed, or `{cls.name}` is not on PATH; "
                f"install it with `npm install -g {cls.package}`"
            )
        return [str(Path(found).absolute())]

    @classmethod
    def writable(cls, env: Mapping[str, str]) -> list[Path]:
        """The agent's own folders and files. Its sessions are in the first."""
        raise NotImplementedError

    async def command_line(self, session: str | None) -> CommandLine:
        """One launch, without the prompt."""
        raise NotImplementedError

    def reader(self, session: str | None) -> Reader:
        """For one launch."""
        raise NotImplementedError

    @classmethod
    def session_file(cls, place: Place, session: str) -> Path | None:
        raise NotImplementedError

    @classmethod
    async def export(cls, place: Place, session: str) -> bytes:
        """The session as JSON Lines, or nothing if it cannot be found."""
        file = cls.session_file(place, session)
        return await asyncio.to_thread(file.read_bytes) if file else b""

    @classmethod
    async def install(cls, place: Place, records: list[Json]) -> str | None:
        """Make a new session from an export, and return its id. No path, provider or permission is taken from it."""
        raise NotImplementedError

    @classmethod
    def home(cls, place: Place) -> Path:
        return place.directory / cls.writable(place.env)[0]

    @property
    def place(self) -> Place:
        return Place(self.setup.route.env, self.setup.folder, self.setup.directory)

    @property
    def read_only(self) -> bool:
        """Whether the next launch must go without tools, since they are off and the hooks cannot refuse them."""
        return self.hooks.tools_are_off and not self.hooks.refuse_tools()

    @property
    def permissions(self) -> Permissions:
        """For the next launch."""
        return Permissions(summary="") if self.read_only else self.setup.permissions

    def routed(self, arguments: list[str], settings: Json, variables: Mapping[str, str]) -> CommandLine:
        """Add the route, the briefing and the permissions' settings. ``settings`` are in the agent's own format."""
        setup = self.setup
        settings = json_settings.joined(self.permissions.settings, settings)
        return setup.route.start([*setup.program, *arguments], settings, variables, setup.briefing or None)


def folder_in(env: Mapping[str, str], variable: str, below_home: str) -> Path:
    """The folder that a variable names, or else its default in the home folder."""
    given = env.get(variable, "").strip()
    return Path(os.path.expanduser(given)) if given else Path(env.get("HOME") or Path.home(), below_home)  # noqa: PTH111


def write_session(file: Path, records: list[Json]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(file, b"".join(dump(record) + b"\n" for record in records))
