"""Attempts and marks as rows. Each is written under its own id, so writing it twice books it once."""

import uuid
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import msgspec
from sqlalchemy import Connection, Executable, Table, bindparam, case, func, select

from tideover.ledger import secrets
from tideover.ledger.schema import attempts, marks, runs
from tideover.records import Booking, Mark, Usage
from tideover.verdicts import Cause, Sign

# The ids of the marks for an extension, a message or a request to stop lie between these two.
_STEERING_IDS = ("steer", "stees")
_NO_USAGE = dict.fromkeys(Usage.__struct_fields__)
_KNOWN_RUNS = select(runs.c.id).where(runs.c.id.in_(bindparam("ids")))
_OF_RUN = (
    select(attempts)
    .where(attempts.c.run_id == bindparam("run"), attempts.c.turn >= bindparam("since"))
    .order_by(attempts.c.started_at, attempts.c.turn, attempts.c.number)
)
_COLUMN_NAMES = list(map(str, attempts.c.keys()))  # msgspec takes no subclass of str as a key
_STEERING_MARKS = (
    select(marks)
    .where(marks.c.run_id == bindparam("run"), marks.c.id.between(*_STEERING_IDS))
    .order_by(marks.c.started_at)
)


def to_row(booking: Booking) -> dict[str, Any]:
    row: dict[str, Any] = msgspec.to_builtins(booking)
    usage = row.pop("usage") or _NO_USAGE
    for name in ("message", "request_id"):  # a provider wrote these, and one bad character would fail a whole batch
        row[name] = row[name] and secrets.storable(row[name], [])
    return row | usage


def usage_in(row: dict[str, Any]) -> Usage | None:
    if row["input_tokens"] is None and row["output_tokens"] is None:
        return None
    # PostgreSQL's sums are decimals.
    counts: list[Any] = [None if row[name] is None else int(row[name]) for name in Usage.__struct_fields__]
    return Usage(*counts)


def save(connection: Connection, rows: Sequence[dict[str, Any]], withdrawn: Collection[str] = ()) -> None:
    """``withdrawn`` are reservations that came to no attempt. Rows of a run that was deleted go with it."""
    known = set(connection.scalars(_KNOWN_RUNS, {"ids": list({row["run_id"] for row in rows})}))
    if kept := [row for row in rows if row["run_id"] in known]:
        connection.execute(upsert(connection.dialect.name, attempts), kept)
    if withdrawn:
        connection.execute(attempts.delete().where(attempts.c.id.in_(withdrawn)))


def of_run(connection: Connection, run_id: str, since_turn: int = 0) -> list[Booking]:
    """A run's attempts, in the order in which they began."""
    return from_rows(connection.execute(_OF_RUN, {"run": run_id, "since": since_turn}))


def from_rows(whole_rows: Iterable[Sequence[Any]]) -> list[Booking]:
    rows = (dict(zip(_COLUMN_NAMES, row, strict=True)) for row in whole_rows)
    return [msgspec.convert(row | {"usage": usage_in(row)}, Booking) for row in rows]


def abandoned(booking: Booking) -> Booking:
    """How an attempt reads when its proxy never closed it."""
    if not booking.open:
        return booking
    return msgspec.structs.replace(booking, open=False, cause=Cause.DISCONNECTED, detail="its proxy went away")


def responders(connection: Connection, run_id: str) -> dict[tuple[str, str], bool]:
    """Each provider and model that has given this run a real response, and whether any of its attempts was whole."""
    whole = func.max(case((attempts.c.cause.is_(None) & ~attempts.c.open, 1), else_=0))
    query = select(attempts.c.provider, attempts.c.model, whole).where(
        attempts.c.run_id == run_id,
        attempts.c.status.is_not(None),
        attempts.c.sign.is_distinct_from(Sign.UNREACHED.value),
    )
    rows = connection.execute(query.group_by(attempts.c.provider, attempts.c.model))
    return {(provider, model): bool(any_whole) for provider, model, any_whole in rows}


def save_marks(connection: Connection, run_id: str, new: Sequence[Mark]) -> None:
    if new:
        rows = [msgspec.to_builtins(mark) | {"run_id": run_id} for mark in new]
        connection.execute(upsert(connection.dialect.name, marks), rows)


def marks_of(connection: Connection, run_id: str, since: float = 0) -> list[Mark]:
    """A run's marks, but for those that ended before ``since``."""
    recent = marks.c.ended_at.is_(None) | (marks.c.ended_at >= since)
    rows = connection.execute(select(marks).where(marks.c.run_id == run_id, recent).order_by(marks.c.started_at))
    return msgspec.convert(rows.all(), list[Mark], from_attributes=True)


def add_steering_mark(connection: Connection, run_id: str, label: str, now: float) -> None:
    """Record an extension, a message or a request to stop, where the harness and every listener will see it."""
    mark = Mark(id=_STEERING_IDS[0] + uuid.uuid4().hex, kind="note", label=label, started_at=now, ended_at=now)
    save_marks(connection, run_id, [mark])


def steering_marks(connection: Connection, run_id: str) -> list[Mark]:
    rows = connection.execute(_STEERING_MARKS, {"run": run_id})
    return msgspec.convert(rows.all(), list[Mark], from_attributes=True)


@cache
def upsert(dialect: str, table: Table) -> Executable:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    statement: Executable = insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={column.key: insert.excluded[column.key] for column in table.c if not column.primary_key},
        where=table.c.get("open"),  # a write that comes late must not reopen an attempt
    )
    return statement
