"""Makes each of a run's agents ready before the lease opens, so that what would fail at night shows at bedtime."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tideover import config
from tideover.agents.driver import Driver, Options
from tideover.agents.plan import Plan, plan_routes
from tideover.agents.registry import AGENTS
from tideover.agents.routing.permissions import Permissions
from tideover.errors import TideoverError
from tideover.process.guard import Guard, plan_guard
from tideover.records import GuardKind
from tideover.run import folders
from tideover.run.lifecycle import Run
from tideover.run.spec import RunSpec
from tideover.run.terms import Traits


@dataclass(frozen=True, kw_only=True)
class ReadyAgent:
    driver: type[Driver]
    options: Options
    plan: Plan
    program: list[str]
    permissions: Permissions
    guard: Guard | None
    """For the check and the set-up, and for the agent unless its own sandbox is on."""

    @property
    def guard_kind(self) -> GuardKind | None:
        return "agent" if self.permissions.own_sandbox else self.guard.kind if self.guard else None

    def variables(self, run_id: str) -> dict[str, str]:
        """What its processes need under either guard. An agent's own sandbox allows all that is in ``TMPDIR``."""
        home = {"TIDEOVER_HOME": str(folders.childrens_home(run_id))} if self.guard_kind else {}
        private = self.guard.variables.get("TMPDIR") if self.guard else None
        return home | ({"TMPDIR": private} if private else {})

    @property
    def traits(self) -> Traits:
        driver = self.driver
        return Traits(
            title=driver.title,
            direct=any(destination.mode == "direct" for destination in self.plan.destinations[:1]),
            tags_calls=driver.tags_calls,
            reports_deltas=driver.reports_deltas,
            limits_commands=driver.limits_commands,
        )


def options_of(spec: RunSpec, name: str) -> Options:
    """Only the first agent gets the user's arguments."""
    return Options(arguments=spec.arguments, thinking=spec.thinking) if name == spec.agents[0] else Options()


async def plan_for(run: Run, name: str, *, is_new: bool) -> Plan:
    spec = run.store.spec
    first = name == spec.agents[0]
    return await plan_routes(
        [name, *options_of(spec, name).arguments],
        agent=spec.agent if first else name,
        directory=run.directory,
        config=run.config,
        provider=spec.provider if first else None,
        model=spec.model if first else None,
        shared_proxy=spec.proxy is not None,
        origin=Path(spec.directory) if spec.in_worktree and spec.directory and is_new else None,
        driven=True,
        allow_write=[*map(Path, spec.allow_write), folders.childrens_home(run.store.state.id)],
    )


async def make_ready(run: Run, name: str, plan: Plan) -> ReadyAgent:
    """Raises ``TideoverError`` if the agent is missing, has no login, or could not work within the user's limits."""
    store, driver = run.store, AGENTS[name].driver
    try:
        program = await driver.find(run.listener.say)
        await plan.ready()
        own = [store.agents_folder(name), folders.childrens_home(store.state.id)]
        for folder in own:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        asked = list(map(Path, store.spec.allow_write))
        ours = [config.home(), config.worktrees(), config.cache(), config.locate(store.spec.config)[0]]
        guard = await plan_guard(
            writable=[*run.workspace.writable, *asked, *own, run.scratch, *driver.writable(os.environ)],
            protected=[*ours, *([Path(store.place.origin)] if store.spec.in_worktree else [])],
            env=os.environ,
        )
        permissions = await plan.permissions(program, can_guard=guard is not None or Path("/") in asked)
    except TideoverError as error:
        raise error if name == store.spec.agents[0] else TideoverError(f"--fallback-agent {name}: {error}") from None
    if permissions.own_sandbox and guard is not None and not guard.allows_tmp:
        permissions = replace(permissions, arguments=[*permissions.arguments, *permissions.without_tmp])
    options = options_of(store.spec, name)
    return ReadyAgent(driver=driver, options=options, plan=plan, program=program, permissions=permissions, guard=guard)
