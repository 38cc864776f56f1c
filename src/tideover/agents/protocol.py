"""What the harness knows of an agent. Each agent's wording, events and files stay behind these types.

A ``Driver`` describes one kind of agent, and starts an ``Agent``: one session, across however many processes it
takes. The harness gives the agent a prompt and waits until it has ``AgentResult``, on an answer or on an error.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from tideover.agents.routing.command_line import CommandLine
from tideover.records import Grant, Usage
from tideover.verdicts import Verdict
from tideover.wires.payloads import Json

Say = Callable[[str], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentResult:
    """How an agent came to rest: on an ``answer``, or else on an ``error``."""

    answer: str | None = None
    cut_short: bool = False
    """The answer hit the model's output limit."""
    error: str = ""
    """The agent's own words."""
    verdict: Verdict | None = None
    """What the error itself shows: its cause, and any stated wait. It decides where the proxy has no verdict."""
    advice: str = ""
    """A sentence for the user, in case this error ends the run."""
    died: bool = False
    """The agent's process ended without being asked to. It can be launched again."""
    broken: bool = False
    """The agent would not start, or its output cannot be read. Trying again cannot help."""
    call: str | None = None
    """The tag of the request that failed, if the agent tags its requests."""
    progressed: bool = False
    """A turn was whole, and called a tool, on the way here."""

    @property
    def empty(self) -> bool:
        """The last turn was whole, but had no text and no tool call."""
        return self.answer == "" and not self.cut_short


@dataclass(kw_only=True)
class Transcript:
    """What a session holds so far. It is read from files, so it covers earlier leases too."""

    told: list[str] = field(default_factory=list)
    """The prompts and notices that the model was given."""
    unanswered: set[str] = field(default_factory=set)
    """Those that no whole turn has followed, before the next was given."""
    last_said: str | None = None
    poor_reply: bool = False
    """The session ends on a reply that was empty or cut short, so only a new prompt makes it go on."""


@dataclass(kw_only=True)
class Totals:
    """What the agent itself has reported under this lease, over all its launches."""

    turns: int = 0
    usage: Usage | None = None
    cost_usd: float | None = None
    denied_tools: list[str] = field(default_factory=list)
    """The names of tools that the agent's own permissions refused, each once."""


class Agent(Protocol):
    """``ask`` and ``again`` may be cancelled. The agent then goes on working until ``cut`` or ``close``."""

    def transcript(self) -> Transcript: ...

    def totals(self) -> Totals: ...

    async def ask(self, text: str) -> AgentResult:
        """Give the agent a new prompt."""

    async def again(self) -> AgentResult:
        """Go on from where the session stands, after an error, a crash or an earlier lease."""

    async def warn(self, text: str) -> None:
        """Have ``text`` go to the model with its next tool result."""

    async def cut(self, tools_off: str) -> None:
        """Abort the tool or turn in flight. From now on a tool call gets ``tools_off`` for its result."""

    async def close(self) -> None:
        """End the agent and every process that it started. It may be called twice."""


class Process(Protocol):
    """A process whose three standard streams are pipes."""

    process: asyncio.subprocess.Process

    async def end(self) -> int:
        """End it and all that it started, and return its exit status."""


class Route(Protocol):
    """Where the agent's calls go."""

    @property
    def url(self) -> str:
        """The proxy's address."""

    @property
    def env(self) -> dict[str, str]:
        """The environment, without the settings that are particular to the agent."""

    @property
    def direct(self) -> bool:
        """Whether the calls bypass the proxy."""

    @property
    def chosen(self) -> bool:
        """Whether the user chose a provider, in place of the agent's own set-up."""

    def start(self, command: list[str], settings: Json, variables: Mapping[str, str]) -> CommandLine:
        """The command with its route and model, and the whole environment. ``settings`` are laid over the user's."""


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked of the agent."""

    arguments: Sequence[str] = ()
    """The agent's own arguments, from after ``--``."""
    thinking: str | None = None


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """All that an agent needs to work under one lease."""

    program: list[str]
    """What ``Driver.find`` returned."""
    options: Options
    folder: Path
    """The run's private folder. It outlives the lease, so a resumed run finds its session there."""
    directory: Path
    """Where the agent works."""
    grant: Grant
    route: Route
    compaction: bool
    tool_timeout: float
    spawn: Callable[[list[str], dict[str, str]], Awaitable[Process]]
    """Starts a whole command line with a whole environment, in ``directory``."""
    on_tool: Callable[[str, str | None], None]
    """Hears a call's id with a label when its tool starts, and with ``None`` when it ends."""
    on_note: Say
    """Hears a sentence that belongs in the progress and in the record's notes, such as a hook that is off."""


class Driver(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of agent that ``run`` can drive."""

    name: str
    """As in ``--agent`` and the record."""
    title: str
    """As people write it."""
    check: Callable[[Options], None]
    """Raises ``TideoverError`` for options that cannot be used, such as a flag that tideover must set itself."""
    find: Callable[[Say], Awaitable[list[str]]]
    """The command that starts the agent, installed first if need be. Raises ``TideoverError`` if there is none."""
    permissions: Callable[[Options], str]
    """What the agent may do, as a phrase for the first line: "may read, edit and run commands"."""
    start: Callable[[Setup], Agent]
    """No process starts until the agent is first asked something."""
    transcript_file: str
    """The file in the run's folder that ``--output`` copies."""
    tags_calls: bool = False
    """Whether ``AgentResult.call`` names the failed request. If not, it is the latest attempt."""
