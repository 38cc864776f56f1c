"""A router finds where one agent would send its calls alone, and starts it with only the address changed."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import msgspec

from tideover.agents.routing import shims
from tideover.agents.routing.command_line import CommandLine, has_option
from tideover.agents.routing.destination import Destination
from tideover.agents.routing.permissions import MAY_WORK, Permissions
from tideover.budgets import MAX_EVENT, SECOND
from tideover.config import CATALOGUED, Config, Model
from tideover.lease_messages import Grant
from tideover.process.spawn import PIPE, Completed, capture, spawn
from tideover.providers import network
from tideover.wires.payloads import Json, load, obj

_ANSWER_WAIT = 60 * SECOND


@dataclass(frozen=True, slots=True, kw_only=True)
class Situation:
    """What the agent would have been started with, were it alone."""

    command: list[str]
    directory: Path
    env: Mapping[str, str] = field(repr=False)
    """Inside a run, a key that the parent run withheld has the lease token as its value."""
    config: Config
    parent_token: str | None = field(default=None, repr=False)
    driven: bool = False
    """``tideover run`` drives the agent."""
    in_terminal: bool = False
    spared: Collection[str] = ()
    """Key variables that must stay in the environment, since an agent that a script may start needs them."""
    may_ask: bool = True
    """Whether the agent may be started to report its own settings."""
    allow_write: Sequence[Path] = ()
    """Where it may write besides its folder, if its own sandbox is on."""
    proxys_aws: Mapping[str, int] = field(default_factory=dict)
    """The ``aws_checksums`` of the process that would sign its calls."""

    def get(self, variable: str) -> str:
        return self.env.get(variable, "").strip()

    def folder(self, variable: str, below_home: str) -> Path:
        """The folder that a variable names, or else its default in the home folder."""
        given = self.get(variable)
        return self.directory / os.path.expanduser(given) if given else Path.home() / below_home  # noqa: PTH111

    def keeps(self, provider: str, address: str = "") -> bool:
        """Whether the proxy holds the provider's usual key, and calls ``address``, if one is given, with it."""
        settings = self.config.providers.get(provider)
        if settings is None or settings.api_key_env in self.spared or not (key := self.get(settings.api_key_env or "")):
            return False
        same_address = not address or _root(address) == _root(settings.base_url)
        return same_address and self.parent_token in (None, key)

    def changes_network(self, agents_env: Mapping[str, str]) -> bool:
        """Whether the agent has a forward proxy or a CA file of its own, which only a relayed route can use."""
        ours, its = (
            {name: value.strip() for name, value in network.variables_in(env).items() if value.strip()}
            for env in (self.env, agents_env)
        )
        return ours != its


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1").removesuffix("/v1beta")


@dataclass(frozen=True, slots=True, kw_only=True)
class Connection:
    """The open routes of one agent under one lease."""

    routes: list[tuple[Destination, str]]
    """Each destination with the base URL that the agent is to use."""
    proxy_url: str
    grant: Grant = field(repr=False)
    scratch: Path
    """A private folder that lasts as long as the agent. The token may go here, but never on a command line."""
    config: Config | None
    """``None`` if the proxy has a config file of its own."""
    model: str | None = None
    """The kept provider's model, for an agent whose command line names none."""
    chosen: bool = False
    """The user chose the provider of the first route, so it takes the place of the agent's own."""
    binding: bool = False
    """That choice also holds for the agents that this one starts."""

    def urls_of(self, slot: str) -> dict[str, str]:
        """For a provider with several addresses, the URL that stands for each."""
        return {destination.request.base_url or "": url for destination, url in self.routes if destination.slot == slot}

    def grant_for(self, provider: str, model: str | None) -> Grant:
        """The grant, with what is known of one kept provider and model."""
        settings = self.config.providers.get(provider) if self.config else None
        if settings is None:
            return self.grant
        return msgspec.structs.replace(
            self.grant,
            provider=provider,
            wire=settings.wire,
            catalogued=provider in CATALOGUED,
            finish_reason=settings.finish_reason,
            context_window=settings.models.get(model or "", Model()).context_window,
        )


class Router:
    """How one agent is routed. Each method raises ``TideoverError`` for a settings file that cannot be read."""

    name: ClassVar[str | None]
    title: ClassVar[str]
    vendor: ClassVar[str | None] = None
    """The built-in provider that it calls by default, if it has one."""
    wire: ClassVar[str | None] = None
    """The one wire that it speaks, if it has only one."""
    headless: ClassVar[tuple[str, ...]] = ()
    """The arguments that make it do one task and exit."""
    housekeeping: ClassVar[Collection[str]] = ()
    """Its subcommands that call no model."""
    how_to_log_in: ClassVar[str] = ""

    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self.installed: list[str] | None = None
        """The command that starts the agent, if ``run`` has found it."""

    def needs_login(self) -> str:
        return f"{self.title} has no login or key: {self.how_to_log_in}"

    @property
    def interactive(self) -> bool:
        """Whether the command line opens the agent's own screen."""
        return False

    @property
    def calls_models(self) -> bool:
        command = self.situation.command
        informs = has_option(command, "--version", "--help", "-h") or command[1:] in (["-v"], ["-V"])
        return not informs and next(iter(command[1:]), None) not in self.housekeeping

    def named_provider(self) -> str | None:
        """The provider that the agent's own command line names."""
        return None

    def default_provider(self) -> str | None:
        """The provider that it would use if its command line named none."""
        return self.vendor

    async def own_model(self, model: str) -> str:
        """The agent's own spelling of a model that ``-m`` names in its own set-up."""
        return model.removeprefix(f"{self.vendor}/")

    def model_arguments(self, model: str, provider: str) -> list[str]:
        """The arguments that choose a model. ``provider`` is the chosen one, and is empty if there is none."""
        return ["--model", model]

    async def destinations(self) -> list[Destination]:
        """Where it would send its calls alone. Its main model's destination comes first."""
        raise NotImplementedError

    async def side_destinations(self) -> list[Destination]:
        """Where it still sends calls, such as those for titles, when a provider is chosen for its main model."""
        return []

    async def fallback_models(self) -> list[str]:
        """The models that it is set to fall back on."""
        return []

    async def permissions(self, *, can_guard: bool) -> Permissions:
        """Raises ``TideoverError`` if the agent could not work within the limits that the user has set."""
        return Permissions(summary=MAY_WORK)

    def limits(self) -> set[str]:
        """The rules that limit it in this folder, each as a text."""
        return set()

    async def prepare(self) -> None:
        """Ask the agent whatever ``launch`` needs to know."""

    def credential_sources(self) -> list[object]:
        """Those of its settings that can hold a credential."""
        return []

    def launch(self, command: list[str], connection: Connection, settings: Json, notice: str | None) -> CommandLine:
        """The command line, and the variables to add. It may be called again for each relaunch.

        ``settings`` are in the agent's own format. ``notice`` is text for its system prompt, if it takes any.
        """
        raise NotImplementedError

    def program(self) -> list[str] | None:
        """The agent itself, for questions. A wrapper is never asked, since it may take any argument for a task."""
        if self.installed:
            return self.installed
        first = self.situation.command[0]
        wanted = first if Path(first).name == self.name else str(self.name)
        found = shims.real_program(
            str(self.situation.directory / wanted) if "/" in wanted else wanted, self.situation.env.get("PATH")
        )
        return [found] if found and self.situation.may_ask else None

    @contextlib.contextmanager
    def probe_environment(self) -> Iterator[Mapping[str, str]]:
        """The environment in which the agent is asked a question."""
        yield self.situation.env

    async def run(self, *arguments: str) -> Completed | None:
        """Run a command of the agent's that calls no model. ``None`` if it cannot be started, or does not end."""
        if program := self.program():
            with contextlib.suppress(OSError, TimeoutError), self.probe_environment() as env:
                async with asyncio.timeout(_ANSWER_WAIT):
                    directory = self.situation.directory
                    return await capture([*program, *arguments], env=env, directory=directory, merge_stderr=True)
        return None

    async def ask(self, *arguments: str) -> str:
        """All that such a command prints. It is empty if the agent cannot be asked."""
        done = await self.run(*arguments)
        return done.out.decode(errors="replace") if done else ""

    async def ask_for_json(self, *arguments: str) -> Json:
        """The object that such a command prints, without any warnings around it."""
        said = await self.ask(*arguments)
        return obj(load(said[said.find("{") : said.rfind("}") + 1].encode()))

    async def converse(self, arguments: Sequence[str], messages: Sequence[Json], until: tuple[str, object]) -> Json:
        """Send lines of JSON, and return the first line that comes back with the key and value of ``until``."""
        if not (program := self.program()):
            return {}
        command, directory = [*program, *arguments], self.situation.directory
        # ValueError is a line over the limit. RuntimeError is uvloop's word for an agent that has already exited.
        with contextlib.suppress(OSError, TimeoutError, ValueError, RuntimeError), self.probe_environment() as env:
            async with (
                spawn(command, env=env, directory=directory, stdin=PIPE, stdout=PIPE, limit=MAX_EVENT) as child,
                asyncio.timeout(_ANSWER_WAIT),
            ):
                assert child.stdin and child.stdout
                child.stdin.write(b"".join(msgspec.json.encode(message) + b"\n" for message in messages))
                async for line in child.stdout:
                    if (answer := obj(load(line))).get(until[0]) == until[1]:
                        return answer
        return {}
