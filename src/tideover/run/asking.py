"""From the lease options that a user gave to a request for a lease."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast, get_args

import msgspec

from tideover.budgets import parse_duration
from tideover.config import Config, split_model, suggest
from tideover.errors import TideoverError
from tideover.records import Delivery, LeaseRequest

if TYPE_CHECKING:
    from tideover.agents.plan import Plan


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


def with_routes(request: LeaseRequest, plan: "Plan") -> LeaseRequest:
    """Add where the calls go. Raises ``TideoverError`` for a cap on calls that the proxy will not see."""
    if plan.direct and (request.max_turns is not None or request.max_cost is not None):
        plan.refuse_caps()
    return msgspec.structs.replace(
        request,
        agent=plan.agent,
        provider=plan.provider,
        model=plan.model,
        routes=plan.routes,
        fallbacks=request.fallbacks or plan.fallbacks,
    )
