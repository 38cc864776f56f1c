"""Plans where a command's model calls go, before its lease opens.

If the user has chosen a provider, the calls go there. Otherwise the agent's router finds where they would go if the
agent ran alone, and each of those destinations becomes a route. ``Plan.connect`` opens the routes under the lease.
"""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tideover.agents import registry
from tideover.agents.routing import choice as choices
from tideover.agents.routing import parent_run, secrets, worktrees
from tideover.agents.routing.choice import Choice
from tideover.agents.routing.command_line import with_options, withheld_variables
from tideover.agents.routing.destination import Destination, direct, kept
from tideover.agents.routing.launcher import Launcher, describe
from tideover.agents.routing.permissions import Permissions
from tideover.agents.routing.router import Connection, Router, Situation
from tideover.config import Config
from tideover.errors import TideoverError
from tideover.lease_messages import Grant
from tideover.providers.routes import host_of, open_route
from tideover.records import Route


@dataclass(kw_only=True)
class Plan:
    router: Router
    choice: Choice | None
    remote: bool
    """The proxy has a config file of its own, and relays nothing."""
    shimmed: list[str]
    """The agents that get a shim on ``PATH``."""
    command: list[str]
    own_model: str | None = None
    """What ``-m`` names in the agent's own set-up."""
    destinations: list[Destination] = field(default_factory=list)
    inner_destinations: list[Destination] = field(default_factory=list)
    """What the agents that a script may start would call."""
    fallbacks: list[str] = field(default_factory=list)
    """The agent's own fallback models, as ``PROVIDER/MODEL``, for a lease that is given no others."""
    warnings: list[str] = field(default_factory=list)

    @property
    def agent(self) -> str | None:
        return self.router.name

    @property
    def provider(self) -> str | None:
        """For the lease: its kept provider. It is empty if there is none, and ``None`` if the lease decides."""
        if self.choice is not None:
            return self.choice.provider
        main = self.destinations[0].request if self.destinations and self.agent else None
        return main.name if main and main.mode == "kept" else ""

    @property
    def model(self) -> str | None:
        """For the lease: the model that ``run`` asks its kept provider for."""
        if not self.router.situation.driven or self.provider == "":
            return None
        if self.choice is not None:
            return self.choice.model
        return self.own_model and self.own_model.removeprefix(f"{self.provider}/")

    @property
    def routes(self) -> list[Route]:
        """For the lease. A remote proxy adds the route of its own provider."""
        config = self.router.situation.config
        # A lease with a provider reaches only the kept providers that it lists.
        inner = [each for each in self.inner_destinations if each.mode == "kept" and self.provider]
        known = [each for each in [*self.destinations, *inner] if each.mode != "kept" or not self.remote]
        return list(dict.fromkeys(each.request.record(config) for each in known if each.request.name))

    @property
    def direct(self) -> bool:
        return any(destination.mode == "direct" for destination in self.destinations)

    @property
    def interactive(self) -> bool:
        return not self.router.situation.driven and self.router.interactive

    @property
    def line(self) -> str:
        """Where the calls will go, for a proxy of the run's own."""
        return describe(self.router, self.destinations, None, self.shimmed)

    @property
    def secrets(self) -> list[str]:
        """The credentials in the agent's environment and settings, longest first."""
        situation = self.router.situation
        sources: list[object] = [dict(situation.env)]
        with contextlib.suppress(TideoverError):  # it is among the warnings
            sources += self.router.credential_sources()
        sent = [situation.get(name) for each in self.destinations for name in each.variables]
        found = {secret for source in sources for secret in secrets.found_in(source)}
        found.update(situation.config.secrets(), *map(secrets.plausible, sent))
        return sorted(found, key=lambda secret: (-len(secret), secret))

    async def ready(self) -> None:
        """Raises ``TideoverError``, with the fix, if the agent surely has no login or key for its main model."""
        if not self.destinations or not self.agent:
            return
        main, situation = self.destinations[0], self.router.situation
        if main.missing:
            raise TideoverError(main.missing)
        if main.mode == "kept" and not self.remote and not situation.parent_token and main.request.name:
            situation.config.require_key(main.request.name)

    async def permissions(self, program: list[str], *, can_guard: bool = False) -> Permissions:
        """What the agent may do under ``run``. ``can_guard`` says whether this system has the write guard.

        Raises ``TideoverError`` if it could not work within the user's limits, or would ignore some of them.
        """
        self.router.installed = program
        return await self.router.permissions(can_guard=can_guard)

    def refuse_fallbacks(self) -> None:
        """Call this if ``--fallback`` is given."""
        if self.destinations and (main := self.destinations[0]).mode == "direct":
            raise TideoverError(
                f"--fallback cannot change the model of calls that do not pass through tideover ({main.reason}). "
                "To have another agent take over, use `tideover run --fallback-agent NAME`."
            )

    def refuse_caps(self) -> None:
        """Call this if ``exec`` is given a cap."""
        fix = (
            "Use `tideover run`, which counts what the agent reports"
            if self.agent
            else "Export the address that it calls"
        )
        for each in self.destinations:
            if each.mode == "direct":
                raise TideoverError(
                    f"a cap cannot be enforced on a direct route, and {each.request.name} is direct: {each.reason}. "
                    f"{fix}, or leave out --max-turns and --max-cost."
                )

    async def connect(self, proxy_url: str, grant: Grant, scratch: Path) -> Launcher:
        """``scratch`` is a private folder outside the state folder, since the agent's settings can hold a key."""
        situation, routes = self.router.situation, []
        # Only the harness key can add a kept provider that the lease lacks, as a fallback agent may need.
        secret = grant.harness_key if situation.driven and grant.harness_key else grant.token
        await self.router.prepare()
        for destination in self.destinations:
            request = replace(destination.request, name=destination.request.name or grant.provider)
            leases_own = request.mode == "kept" and request.name == grant.provider and not request.fallback_models
            if request.mode == "direct" and request.record(situation.config) in grant.routes:
                url = request.base_url or ""  # asking would start the proxy for nothing
            else:
                url = proxy_url if leases_own else await open_route(proxy_url, secret, request)
            routes.append((dataclasses.replace(destination, request=request), url))
        model = (self.choice.model or grant.model) if self.choice else None
        arguments = self.router.model_arguments(self.own_model, "") if self.own_model else []
        if model and situation.driven:
            arguments = self.router.model_arguments(model, routes[0][0].request.name)
        connection = Connection(
            routes=routes,
            proxy_url=proxy_url,
            grant=grant,
            scratch=scratch,
            config=None if self.remote else situation.config,
            model=model,
            chosen=self.choice is not None,
            binding=self.choice is not None and self.choice.binding,
        )
        return Launcher(self.router, connection, self.command, arguments, self._withheld(), self.shimmed)

    def _withheld(self) -> set[str]:
        """An agent whose routes are all kept needs no key, so it gets none. Any other keeps what it needs."""
        env, config = self.router.situation.env, self.router.situation.config
        providers = {each.request.name for each in self.destinations if each.mode == "kept"}
        providers |= {name for name in config.providers if choices.is_defined(config, name)}
        needs_no_key = self.choice or (self.agent and all(each.mode == "kept" for each in self.destinations))
        needed = {
            variable
            for destination in [*self.destinations, *self.inner_destinations]
            for variable in destination.variables
            if env.get(variable) != self.router.situation.parent_token
        }
        return withheld_variables(env, config, None if needs_no_key else providers) - needed


async def plan_routes(
    command: list[str],
    *,
    agent: str | None = None,
    directory: Path,
    config: Config,
    provider: str | None = None,
    model: str | None = None,
    shared_proxy: bool = False,
    driven: bool = False,
    in_shim: bool = False,
    origin: Path | None = None,
    allow_write: Sequence[Path] = (),
) -> Plan:
    """Raises ``TideoverError`` for wrong usage, and for a settings file of the agent's that cannot be read.

    ``agent``, ``provider`` and ``model`` are the options as typed. ``driven`` is set under ``run``.
    ``origin`` is the user's own folder, if ``directory`` is in a new worktree.
    ``allow_write`` are further places that the agent may change, for a sandbox of its own.
    """
    token = None if shared_proxy or not os.environ.get("TIDEOVER_URL") else os.environ.get("TIDEOVER_TOKEN", "").strip()
    run = parent_run.read(os.environ) if token else None
    env: Mapping[str, str] = run.users_environment(os.environ, token) if run and token else dict(os.environ)
    situation = Situation(
        command=command,
        directory=directory,
        env=env,
        config=config,
        parent_token=token or None,
        driven=driven,
        in_terminal=os.isatty(0) and os.isatty(1),
        allow_write=allow_write,
        proxys_aws=run.aws if run else parent_run.aws_checksums(env),
    )
    kind, model = registry.router_for(command, agent), model and model.strip()
    remote = shared_proxy or (bool(token) and (run is None or run.shared))
    # The default agent of ``run`` is tideover's own, and has no set-up of the user's.
    has_set_up = not driven or agent is not None
    inherits = bool(token) and (run is None or run.binds(has_own_routes=has_set_up and kind.name is not None))
    choice = choices.choose(kind(situation), provider, model, remote=remote, inherits=inherits, has_set_up=has_set_up)
    if choice is None and model:
        model = await kind(situation).own_model(model)
        named = with_options(command, kind(situation).model_arguments(model, ""))
        situation = dataclasses.replace(situation, command=named)

    plan = Plan(router=kind(situation), choice=choice, remote=remote, shimmed=[], command=command)
    if not driven and (agent or "").strip().lower() != registry.NO_AGENT:
        wrapped = kind.name if Path(command[0]).name != kind.name else None
        plan.shimmed = [name for name in registry.installed(env.get("PATH")) if name != wrapped]
    if choice is not None and has_set_up:
        plan.choice, plan.warnings = await choices.reviewed(choice, plan.router, remote=remote)
    if plan.choice is None:
        plan.destinations, plan.own_model = await plan.router.destinations(), model
    else:
        main = kept(plan.choice.provider or "", plan.router.named_provider() or "")
        plan.destinations = [main, *(await _side_destinations(plan, main))]
    holds_keys = choice or plan.destinations or any(choices.is_defined(config, name) for name in config.providers)
    if kind.name is None and holds_keys and not (choice and choice.binding):
        plan.inner_destinations = await _survey(plan)
        if plan.choice is None:
            spared = {variable for destination in plan.inner_destinations for variable in destination.variables}
            plan.destinations = await kind(dataclasses.replace(situation, spared=spared)).destinations()
    if origin is not None:
        inner = [] if plan.agent else [_headless(name, situation) for name in plan.shimmed]
        plan.warnings += await worktrees.compare(plan.router, inner, origin.resolve(), chosen=plan.choice is not None)
    _check_credentials(plan)
    await _add_fallbacks(plan, to_lease=not in_shim)
    return plan


async def _side_destinations(plan: Plan, main: Destination) -> list[Destination]:
    try:
        found = [
            each for each in await plan.router.side_destinations() if each.slot != (main.slot or main.request.name)
        ]
    except TideoverError:
        return []  # it is among the warnings
    reason = "a shared proxy serves only the lease's provider"
    return [
        direct(each.request.name, each.request.base_url or "", reason, slot=each.slot, variables=each.variables)
        if plan.remote
        else each
        for each in found
    ]


def _headless(agent: str, situation: Situation) -> Router:
    """An agent as a script would start it."""
    kind = registry.router_for([agent], None)
    return kind(dataclasses.replace(situation, command=[agent, *kind.headless], may_ask=False))


async def _survey(plan: Plan) -> list[Destination]:
    """What the installed agents would call. A key that one of them sends to an address of its own is not withheld."""
    situation, found = plan.router.situation, []
    for name in plan.shimmed:
        router = _headless(name, situation)
        with contextlib.suppress(TideoverError):  # its shim reports the error, if the script does start it
            if router.wire is None or choices.by_config(router, None) is None:
                found += await router.destinations()
    return [
        each for each in found if each.mode == "kept" or not choices.is_defined(situation.config, each.request.name)
    ]


def _check_credentials(plan: Plan) -> None:
    situation = plan.router.situation
    for destination in plan.destinations:
        values = {name: situation.get(name) for name in destination.variables if situation.get(name)}
        if set(values.values()) == {situation.parent_token}:
            raise TideoverError(
                f"{plan.router.title} would send {' and '.join(values)} to "
                f"{host_of(destination.request.base_url or '') or destination.request.name}, but the run that "
                "started it holds that key for another address. Give the agent its key in the script, or in its "
                "own settings."
            )


async def _add_fallbacks(plan: Plan, *, to_lease: bool) -> None:
    if not plan.destinations or (main := plan.destinations[0]).mode == "direct":
        return
    try:
        models = await plan.router.fallback_models()
    except TideoverError:
        return  # it is among the warnings
    if main.mode == "relayed" or (not to_lease and not plan.remote):
        plan.destinations[0] = dataclasses.replace(main, request=replace(main.request, fallback_models=models))
    elif main.request.name:
        plan.fallbacks = [f"{main.request.name}/{model}" for model in models]
