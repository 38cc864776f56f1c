"""From the options that a user gave to a request for a lease, and to the agents that will work."""

import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

import msgspec

from tideover.agents.plan import Plan
from tideover.agents.readiness import default_agent
from tideover.agents.registry import agent_name
from tideover.agents.routing import parent_run
from tideover.budgets import parse_duration
from tideover.config import Config, absolute, split_model, suggest
from tideover.deadline import parse_deadline
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.records import Delivery
from tideover.run.connection import inside_a_run
from tideover.run.spec import RunSpec
from tideover.run.store import Store

_PROMPT_SHOWN = 200


def make_request(
    config: Config,
    *,
    lease: str | None,
    max_turns: int | None,
    max_cost: float | None,
    delivery: str | None,
    fallbacks: Sequence[str] | None,
) -> LeaseRequest:
    """What is left out is filled in by the proxy, from its config or from the parent's lease."""
    delivery = delivery and delivery.strip().lower()
    if delivery is not None and delivery not in get_args(Delivery):
        raise TideoverError(f"--delivery: unknown delivery {delivery!r}{suggest(delivery, get_args(Delivery))}")
    return LeaseRequest(
        lease_seconds=config.budgets.lease if lease is None else parse_duration(lease, "--lease"),
        max_turns=max_turns,
        max_cost=max_cost,
        delivery=cast(Delivery | None, delivery),
        fallbacks=["/".join(split_model(fallback)) for fallback in fallbacks or ()],
    )


def with_routes(request: LeaseRequest, plan: Plan) -> LeaseRequest:
    """Add where the calls go. Raises ``TideoverError`` for a fallback on calls that the proxy will not see."""
    if request.fallbacks:
        plan.refuse_fallbacks()
    return msgspec.structs.replace(
        request,
        agent=plan.agent,
        provider=plan.provider,
        model=plan.model,
        routes=plan.routes,
        fallbacks=request.fallbacks or plan.fallbacks,
    )


def deadline_of(deadline: str | None, lease: object) -> float | None:
    if deadline is not None and lease is not None:
        raise TideoverError("--deadline and --lease both say when the run ends; give one of them")
    return None if deadline is None else parse_deadline(deadline, time.time())


def ending_at(request: LeaseRequest, ends_at: float | None) -> LeaseRequest:
    if ends_at is not None and ends_at <= time.time():
        raise TideoverError("the deadline passed before the work could begin; give a later one")
    return request if ends_at is None else msgspec.structs.replace(request, lease_seconds=ends_at - time.time())


async def choose_agents(store: Store, config: Config) -> None:
    """Complete a new run's spec from the config file, and from what this machine is logged in to."""
    store.spec = spec = await with_defaults(store.spec, config)
    store.state.agent = store.state.agent if store.state.sessions else spec.agents[0]


async def with_defaults(spec: RunSpec, config: Config) -> RunSpec:
    spec.check()
    agent = None if spec.agent is None else agent_name(spec.agent)
    if spec.agent is None and spec.provider is None and "/" not in (spec.model or ""):
        parent = parent_run.read(os.environ)
        inherits = inside_a_run() and (parent is None or bool(parent.grant.provider))
        if config.agent is not None and not inherits:
            agent = agent_name(config.agent, "agent in the config file")
        elif not (inherits or config.model or spec.proxy):
            agent = await default_agent(Path(spec.directory or ""), config, _as_typed_with_agent)
    listed = spec.fallback_agents or ([] if inside_a_run() else config.fallback_agents)
    fallbacks = [agent_name(name, "--fallback-agent") for name in listed]
    paths = existing([*spec.allow_write, *config.allow_write])
    return msgspec.structs.replace(spec, agent=agent, fallback_agents=fallbacks, allow_write=paths)


def _as_typed_with_agent(name: str) -> str:
    """The user's own command. Without its other options, it would work in another place or to another deadline."""
    program = Path(sys.argv[0])
    if "tideover" not in (program.name, program.parent.name):
        return f'tideover.run(..., agent="{name}")'
    words = [word if len(word) <= _PROMPT_SHOWN and word.isprintable() else "TEXT" for word in sys.argv[1:]]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join(["tideover", *words[:end], "--agent", name, *words[end:]])


def existing(allow_write: Sequence[str]) -> list[str]:
    """The full paths. A mistyped one would otherwise show only when the agent is refused, at night."""
    paths = [absolute(path) for path in allow_write]
    if missing := next((path for path in paths if not path.exists()), None):
        raise TideoverError(f"--allow-write: there is no {missing}; create it first, or leave it out")
    return list(dict.fromkeys(str(path.resolve()) for path in paths))
