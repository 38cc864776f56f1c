"""Which of the installed agents are logged in. No provider is called, and no login is refreshed."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tideover.agents import registry
from tideover.agents.plan import Plan, plan_routes
from tideover.agents.routing import shims
from tideover.config import Config
from tideover.errors import TideoverError


@dataclass(frozen=True, slots=True)
class Readiness:
    agent: str
    program: str
    plan: Plan | None
    """``None`` if its settings cannot be read."""
    problem: str = ""
    """With its fix. It is empty if the agent is logged in."""


async def survey(directory: Path, config: Config) -> list[Readiness]:
    """One for each installed agent, as it would do a task in ``directory``."""
    return list(await asyncio.gather(*(_readiness(name, directory, config) for name in registry.installed(None))))


async def _readiness(agent: str, directory: Path, config: Config) -> Readiness:
    plan, program = None, shims.real_program(agent, os.environ.get("PATH")) or agent
    try:
        command = [agent, *registry.router_for([agent], None).headless]
        plan = await plan_routes(command, directory=directory, config=config)
        await plan.ready()
    except TideoverError as error:
        return Readiness(agent, program, plan, str(error))
    anonymous = all(each.anonymous for each in plan.destinations)
    return Readiness(agent, program, plan, plan.router.needs_login() if anonymous else "")


async def default_agent(directory: Path, config: Config, command_for: Callable[[str], str]) -> str:
    """The one agent that is logged in. ``command_for`` writes the user's command with an agent named in it."""
    found = await survey(directory, config)
    ready = [each.agent for each in found if not each.problem]
    if len(ready) == 1:
        return ready[0]
    if ready:
        commands = "".join(f"\n  {command_for(agent)}" for agent in ready)
        raise TideoverError(
            f'several agents are logged in. Choose one, or set agent = "{ready[0]}" in the config file:{commands}'
        )
    if found:
        steps = "".join(f"\n  {each.problem.rstrip('.')}. Then:\n    {command_for(each.agent)}" for each in found)
        raise TideoverError(f"no agent is logged in.{steps}")
    commands = "".join(f"\n  {command_for(agent)}" for agent in registry.NAMES)
    raise TideoverError(
        "no coding agent is on PATH. With only an API key, give -m PROVIDER/MODEL. "
        f"Or install an agent, log in to it, and use its command:{commands}"
    )
