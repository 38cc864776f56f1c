"""Turns a plan's open routes into the agent's whole command line and environment."""

import os
from collections.abc import Collection, Mapping, Sequence

import msgspec

from tideover.agents.routing import parent_run, sdk, shims
from tideover.agents.routing.command_line import CommandLine, lease_variables, with_options, without
from tideover.agents.routing.destination import Destination
from tideover.agents.routing.router import Connection, Router
from tideover.lease_messages import Grant
from tideover.providers.routes import host_of
from tideover.wires.payloads import Json

_MEANINGS = {"kept": "tideover holds the key", "relayed": "with its own credential"}


class Launcher:
    def __init__(
        self,
        router: Router,
        connection: Connection,
        command: list[str],
        model_arguments: Sequence[str],
        withheld: Collection[str],
        agents: Sequence[str],
    ) -> None:
        """``agents`` get shims, and ``withheld`` names the variables that the command must not see."""
        self._router, self._connection, self._withheld = router, connection, withheld
        self._command, self._model_arguments, self._agents = command, model_arguments, agents
        self._base = without(router.situation.env, withheld)
        self._base |= lease_variables(self._base, connection.proxy_url, connection.grant)
        self._users_path = self._base.get("PATH")
        if agents:
            folder = shims.write(connection.scratch, agents)
            self._base["PATH"] = os.pathsep.join([str(folder), self._users_path or os.defpath])

    @property
    def line(self) -> str:
        """The sentence that says where the calls go, and in which mode."""
        connection = self._connection
        remote = None if connection.config else connection.proxy_url
        return describe(self._router, [destination for destination, _ in connection.routes], remote, self._agents)

    @property
    def direct(self) -> bool:
        """Whether the calls to the main model bypass the proxy."""
        return any(destination.mode == "direct" for destination, _ in self._connection.routes[:1])

    @property
    def chosen(self) -> bool:
        """Whether a provider that the user chose takes the place of the agent's own set-up."""
        return self._connection.chosen

    @property
    def grant(self) -> Grant:
        return self._connection.grant

    @property
    def url(self) -> str:
        """The proxy's root for the first route's provider."""
        routes = self._connection.routes
        return routes[0][1] if routes and routes[0][0].mode == "kept" else self._connection.proxy_url

    @property
    def env(self) -> dict[str, str]:
        """The environment without any setting that is particular to the agent."""
        return self._with_parent_run(self._base, [])

    def start(
        self,
        command: list[str] | None = None,
        settings: Json | None = None,
        variables: Mapping[str, str] | None = None,
        notice: str | None = None,
    ) -> CommandLine:
        """Call it again for each relaunch. The default command is the planned one.

        ``settings`` are in the agent's own format, and are laid over the user's with lists joined.
        ``notice`` is added to the system prompt, unless the agent is Gemini CLI or an unknown command.
        """
        router, connection = self._router, self._connection
        command = with_options(command or self._command, self._model_arguments)
        if router.name in self._agents and "/" not in command[0]:  # the agent itself, and not its shim
            command[0] = shims.real_program(command[0], self._users_path) or command[0]
        launch = router.launch(command, connection, settings or {}, notice)
        # An agent with several wires would take the token for a vendor's key, and send it to that vendor.
        for_its_tools = sdk.chosen_variables(connection) if connection.chosen and router.wire else {}
        env = self._base | for_its_tools | launch.env | dict(variables or {})
        return CommandLine(launch.command, self._with_parent_run(env, launch.command[1:]))

    def _with_parent_run(self, env: dict[str, str], arguments: Sequence[str]) -> dict[str, str]:
        situation, connection = self._router.situation, self._connection
        replaced_keys = {name for name in situation.env if env.get(name) == connection.grant.token}
        run = parent_run.ParentRun(
            grant=parent_run.public_grant(connection.grant),
            binding=connection.binding,
            shared=connection.config is None,
            model=situation.config.model,
            providers=parent_run.public_providers(situation.config),
            changes=parent_run.changes(situation.env, env, {*self._withheld, *replaced_keys}),
            scratch=os.fsencode(connection.scratch),
            command=parent_run.command_checksum(self._router.name or "", arguments),
            aws=dict(situation.proxys_aws),
        )
        return env | {parent_run.VARIABLE: msgspec.json.encode(run).decode()}


def describe(router: Router, destinations: Sequence[Destination], remote_url: str | None, agents: Sequence[str]) -> str:
    """``remote_url`` is that of a proxy whose providers we do not know. ``agents`` have shims."""
    main, title = next(iter(destinations), None), router.title
    if main and len(destinations) == 1 and main.account:
        way = "itself" if main.mode == "direct" else "through tideover"
        return f"{title} uses {main.account}, and calls {host_of(main.request.base_url or '')} {way}."
    if main and len(destinations) == 1 and main.anonymous and main.mode == "direct":
        return f"{title}'s calls are left as they are, since {main.reason}."
    places = []
    for destination in destinations:
        request = destination.request
        if request.mode == "kept" and remote_url:
            where = f" through {host_of(remote_url)}"
        else:
            where = f" at {host}" if (host := request.record(router.situation.config).host) else ""
        places.append(f"{request.name}{where} ({request.mode}: {destination.reason or _MEANINGS[request.mode]})")
    if not places:
        later = " Agents that the command starts are routed as they start." if agents else ""
        return f"No provider is chosen, and the environment has no key or address to route.{later}"
    return f"{title}'s calls go to {', '.join(dict.fromkeys(places))}."
