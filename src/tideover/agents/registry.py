"""The table of agents. Only the chosen agent's modules are imported."""

import importlib
import shutil
from pathlib import Path

from tideover.agents.protocol import Driver
from tideover.agents.routing.router import Router
from tideover.agents.routing.sdk import SdkRouter
from tideover.config import suggest
from tideover.errors import TideoverError
from tideover.records import DEFAULT_AGENT

NAMES = ("claude", "codex", "opencode", "gemini", "pi")
"""Each is a program's name, and a folder here with the modules ``route`` and ``driver``."""
NO_AGENT = "none"
_ALIASES = {"claude-code": "claude", "gemini-cli": "gemini"}


def driver_for(agent: str | None) -> Driver:
    """How ``run`` drives the agent that ``--agent`` names."""
    name = DEFAULT_AGENT if agent is None else _named(agent, NAMES)
    driver: Driver = importlib.import_module(f"tideover.agents.{name}.driver").DRIVER
    return driver


def router_for(command: list[str], agent: str | None) -> type[Router]:
    """How to route the agent that ``--agent`` names, or else the one that has the command's name."""
    name = Path(command[0]).stem.lower() if agent is None else _named(agent, (*NAMES, NO_AGENT))
    if name not in NAMES:
        return SdkRouter
    router: type[Router] = importlib.import_module(f"tideover.agents.{name}.route").ROUTER
    return router


def installed(path: str | None) -> list[str]:
    """The known agents on a search path."""
    return [name for name in NAMES if shutil.which(name, path=path)]


def _named(typed: str, known: tuple[str, ...]) -> str:
    name = typed.strip().lower()
    name = _ALIASES.get(name, name)
    if name not in known:
        raise TideoverError(f"--agent: unknown agent {typed!r}{suggest(name, known)}")
    return name
