"""The table of agents."""

import shutil
from pathlib import Path
from typing import NamedTuple

from tideover.agents.claude.driver import ClaudeCode
from tideover.agents.claude.route import ClaudeRouter
from tideover.agents.codex.driver import Codex
from tideover.agents.codex.route import CodexRouter
from tideover.agents.driver import Driver
from tideover.agents.gemini.driver import GeminiCli
from tideover.agents.gemini.route import GeminiRouter
from tideover.agents.opencode.driver import OpenCode
from tideover.agents.opencode.route import OpenCodeRouter
from tideover.agents.pi.driver import Pi
from tideover.agents.pi.route import PiRouter
from tideover.agents.routing.router import Router
from tideover.agents.routing.sdk import SdkRouter
from tideover.config import suggest
from tideover.errors import TideoverError


class Agent(NamedTuple):
    driver: type[Driver]
    router: type[Router]


AGENTS: dict[str, Agent] = {
    "claude": Agent(ClaudeCode, ClaudeRouter),
    "codex": Agent(Codex, CodexRouter),
    "opencode": Agent(OpenCode, OpenCodeRouter),
    "gemini": Agent(GeminiCli, GeminiRouter),
    "pi": Agent(Pi, PiRouter),
}
"""By the name of each one's program."""
NAMES = tuple(AGENTS)
NO_AGENT = "none"
_ALIASES = {"claude-code": "claude", "gemini-cli": "gemini"}


def agent_name(typed: str, option: str = "--agent", known: tuple[str, ...] = NAMES) -> str:
    """The key in ``AGENTS`` for what the user typed after ``option``. Raises ``TideoverError``."""
    name = typed.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in known:
        raise TideoverError(f"{option}: unknown agent {typed!r}{suggest(name, known)}")
    return name


def agent_of(program: str) -> str | None:
    """The agent that has exactly this program's name. ``./pi.py`` is an ordinary command."""
    return name if (name := Path(program).name) in AGENTS else None


def router_for(command: list[str], agent: str | None) -> type[Router]:
    """How to route the agent that ``--agent`` names, or else the one that has the command's name."""
    name = agent_of(command[0]) if agent is None else agent_name(agent, known=(*NAMES, NO_AGENT))
    return AGENTS[name].router if name in AGENTS else SdkRouter


def installed(path: str | None) -> list[str]:
    """The known agents on a search path."""
    return [name for name in NAMES if shutil.which(name, path=path)]
