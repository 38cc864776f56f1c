"""The terms of a lease: fills in what a request leaves out, and refuses what cannot work."""

import asyncio
import math
import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from tideover.budgets import MAX_LEASE, format_duration
from tideover.config import Config, split_model
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.leases import caps
from tideover.ledger import leases
from tideover.ledger.leases import Lease
from tideover.providers import prices
from tideover.providers.routes import configured
from tideover.records import DEFAULT_AGENT, Route


def as_before(ask: LeaseRequest, old: Lease) -> LeaseRequest:
    """A resumed run keeps its terms, but for those that are given anew. Another agent brings its own model."""
    if ask.agent in (None, old.agent):
        ask = replace(ask, agent=old.agent, provider=old.provider, model=old.model, fallbacks=old.fallbacks)
    return replace(
        ask,
        resume=old.id,
        delivery=old.delivery,
        lease_seconds=old.lease_seconds if ask.lease_seconds is None else ask.lease_seconds,
        max_turns=old.max_turns if ask.max_turns is None else ask.max_turns,
        max_cost=old.max_cost if ask.max_cost is None else ask.max_cost,
        branch=ask.branch or old.branch,
        origin=ask.origin or old.origin,
    )


def with_defaults(ask: LeaseRequest, config: Config) -> LeaseRequest:
    provider, model = _kept_provider(ask), ask.model
    if provider is None:
        if config.model is None:
            flag = "-m PROVIDER/MODEL" if ask.kind == "run" else "--provider NAME"
            raise TideoverError(f"no model is chosen: give {flag}, or set model in the config file")
        provider, default_model = split_model(config.model)
        model = default_model if ask.kind == "run" else None
    return replace(
        ask,
        provider=provider,
        model=model,
        fallbacks=ask.fallbacks or [each for each in config.fallbacks if _can_stand_in(config, each, provider)],
        lease_seconds=config.budgets.lease if ask.lease_seconds is None else ask.lease_seconds,
        delivery=ask.delivery or "hold",
    )


def carved(ask: LeaseRequest, parent: Lease, config: Config, now: float, own_proxy: bool) -> LeaseRequest:
    """A child gets no time, and no kept key, that its parent lacks."""
    left, floor = parent.loop_ends_at - now, config.budgets.child_floor
    if parent.refusal(now) or parent.finale_turns is not None:
        raise TideoverError(leases.PARENT_OVER)
    if left < floor:
        raise TideoverError(
            f"only {format_duration(left)} is left of the run that this one was started in, "
            f"which is under child_floor ({format_duration(floor)}); do the work there"
        )
    if parent.kind == "batch":
        raise TideoverError("a batch's token opens no runs")
    provider = parent.provider if (asked := _kept_provider(ask)) is None else asked
    require_parents(_kept_names(provider, ask.fallbacks, ask.routes), [parent], own_proxy)
    agent = ask.agent or DEFAULT_AGENT
    model = ask.model or (parent.model if ask.kind == "run" and agent == (parent.agent or DEFAULT_AGENT) else None)
    if ask.kind == "run" and agent == DEFAULT_AGENT and model is None and asked != "":
        raise TideoverError(f"no model is chosen: give -m {provider or 'PROVIDER'}/MODEL")
    return replace(
        ask,
        provider=provider,
        model=model,
        fallbacks=ask.fallbacks or [each for each in parent.fallbacks if _can_stand_in(config, each, provider)],
        lease_seconds=min(config.budgets.lease if ask.lease_seconds is None else ask.lease_seconds, left),
        delivery=ask.delivery or parent.delivery,
    )


def task_of(ask: LeaseRequest, line: list[Lease], config: Config, now: float, own_proxy: bool) -> LeaseRequest:
    """A task of the batch that ``line`` begins with is asked for like any run. Only its time and caps are carved."""
    if line[0].kind != "batch":
        raise TideoverError("only a batch can open a run with its harness key")
    if line[0].refusal(now):
        raise TideoverError(leases.PARENT_OVER)
    ask = with_defaults(ask, config)
    require_parents(_kept_names(ask.provider or "", ask.fallbacks, ask.routes), line, own_proxy)
    return ask


def require_parents(providers: set[str], line: list[Lease], own_proxy: bool) -> None:
    """Raise if a child asks for a kept key that its parent lacks. ``line`` has its ancestors, nearest first.

    On a run's own proxy, a parent with no provider leaves the choice to the commands that it runs. A batch's tasks
    are bound only by a run that the batch is inside.
    """
    parent = next((each for each in line if each.kind != "batch"), None)
    if parent is None:
        return
    allowed = _kept_names(parent.provider, parent.fallbacks, parent.routes)
    if not allowed >= providers and (parent.provider or not own_proxy):
        names = ", ".join(sorted(allowed)) or "it keeps no key"
        raise TideoverError(f"a run inside a run can use only its parent's providers: {names}")


async def check(ask: LeaseRequest, config: Config, holds_keys: bool) -> None:
    """Raise if the terms cannot work. Only a process that ``holds_keys`` can tell that a key is missing."""
    assert ask.provider is not None and ask.lease_seconds is not None
    check_provider = config.require_key if holds_keys else config.provider
    if ask.provider or ask.kind == "lease":
        check_provider(ask.provider)
    if not 0 < ask.lease_seconds <= MAX_LEASE:
        raise TideoverError("a lease must be longer than zero, and at most 7 days")
    if ask.max_turns is not None and not 0 < ask.max_turns < 2**31:
        raise TideoverError("--max-turns must be at least 1")
    if ask.max_cost is not None and not 0 < ask.max_cost < math.inf:
        raise TideoverError("--max-cost must be a number of dollars above zero")
    if not "".join([ask.model or "", ask.owner or "", ask.agent or "", *ask.fallbacks]).isprintable():
        raise TideoverError("a model's name holds a control character; type it again")
    if ask.id is not None and not re.fullmatch("[0-9a-f]{12}", ask.id):
        raise TideoverError("a run's id is 12 hexadecimal digits; leave it out to be given one")
    caps.refuse_direct(ask.routes, [ask])
    for fallback in ask.fallbacks:
        if ask.provider and not _can_stand_in(config, fallback, ask.provider):
            raise TideoverError(
                f"fallback {fallback} does not speak {config.provider(ask.provider).wire}, as {ask.provider} does. "
                "Nothing is translated between wires, so choose one that does."
            )
        check_provider(split_model(fallback)[0])
    if ask.max_cost is not None:
        for name, model in [(ask.provider, ask.model), *map(split_model, ask.fallbacks)]:
            if name and model and await asyncio.to_thread(prices.ceiling, configured(config, name), model) is None:
                raise TideoverError(prices.unpriced(name, model))


def routes_of(ask: LeaseRequest, config: Config) -> list[Route]:
    """The routes that were asked for, and that of the kept provider."""
    if not ask.provider or ask.provider in _kept_names("", [], ask.routes):
        return ask.routes
    host = urlsplit(config.provider(ask.provider).base_url).netloc.rpartition("@")[2]
    return [Route(ask.provider, host, "kept"), *ask.routes]


def _kept_provider(ask: LeaseRequest) -> str | None:
    """The provider that was asked for: empty for none, and ``None`` for the default."""
    if ask.provider is None:
        return "" if ask.routes or ask.kind == "batch" else None
    return ask.provider.strip().lower()


def _kept_names(provider: str, fallbacks: list[str], routes: list[Route]) -> set[str]:
    kept = (route.name for route in routes if route.mode == "kept")
    return {provider, *(split_model(each)[0] for each in fallbacks), *kept} - {""}


def _can_stand_in(config: Config, fallback: str, provider: str) -> bool:
    return bool(provider and config.wires(split_model(fallback)[0]) & config.wires(provider))
