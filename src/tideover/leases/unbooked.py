"""The record of a run whose ending could not be booked, from what its harness knows."""

import time

from tideover.lease_messages import Grant, LeaseRequest
from tideover.ledger.summaries import with_work
from tideover.records import Ending, Reported, RunRecord


def record(ask: LeaseRequest, grant: Grant, ending: Ending) -> RunRecord:
    """Its attempts are in the ledger, so it has no totals but what the agent reported."""
    started_at, reported = grant.expires_at - grant.lease_seconds, ending.reported or Reported()
    run = RunRecord(
        id=grant.id,
        parent=None,
        kind=ask.kind,
        title=ask.title,
        provider=grant.provider or next((route.name for route in ask.routes), ""),
        model=grant.model,
        outcome=ending.outcome,
        answer=ending.answer,
        error=ending.error,
        notes=ending.notes,
        unsent_follow_ups=ending.unsent_follow_ups,
        started_at=started_at,
        lease_seconds=grant.lease_seconds,
        elapsed_seconds=round(ending.elapsed_seconds or max(time.time() - started_at, 0), 3),
        turns=reported.turns,
        retries=reported.retries,
        lost_seconds=reported.lost_seconds,
        usage=reported.usage,
        cost_usd=reported.cost_usd,
        total_cost_usd=reported.cost_usd,
        salvage=ending.salvage,
        agent=ask.agent,
        directory=ask.directory,
        routes=ask.routes,
        branch=ask.branch,
        check=ending.check,
        denied_tools=ending.denied_tools,
        max_turns=ask.max_turns,
        max_cost=ask.max_cost,
        origin=ask.origin,
        exit_status=ending.exit_status,
        attempts=[],
    )
    return with_work(run, ending.work)
