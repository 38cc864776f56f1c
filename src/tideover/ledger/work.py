"""What a run has done and what it was told. Both belong to the run, so they outlast each of its leases."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import Connection, bindparam, func, select

from tideover.ledger.bookings import upsert
from tideover.ledger.schema import messages, work
from tideover.records import Work

_GROWING, _PAGE = ("checkpoints", "exchanges"), 10
"""Such a list is kept in rows of so many items, the last row not full. SQLite does not write an unchanged row again."""
_MESSAGES = (
    select(messages.c.text)
    .where(messages.c.run_id == bindparam("run"), messages.c.number > bindparam("heard"))
    .order_by(messages.c.number)
)


def save(connection: Connection, run_id: str, news: Work | None) -> None:
    """Each field that is given replaces the last one."""
    if fields := msgspec.to_builtins(news):
        if "changes" in fields:
            fields.setdefault("changes_known", True)
        for name in fields.keys() & _GROWING:
            items = fields.pop(name)
            fields |= {f"{name} {first}": items[first : first + _PAGE] for first in range(0, len(items) + 1, _PAGE)}
        rows = [{"run_id": run_id, "field": field, "value": value} for field, value in fields.items()]
        connection.execute(upsert(connection.dialect.name, work), rows)


def of_runs(connection: Connection, ids: Collection[str]) -> dict[str, Work]:
    """All but ``diff``. A run that has reported nothing is left out."""
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in connection.execute(select(work).where(work.c.run_id.in_(ids), work.c.field != "diff")):
        fields[row.run_id][row.field] = row.value
    return {run_id: msgspec.convert(_joined(each), Work) for run_id, each in fields.items()}


def _joined(fields: dict[str, Any]) -> dict[str, Any]:
    for name in _GROWING:
        while (page := fields.pop(f"{name} {len(fields.get(name, ()))}", None)) is not None:
            fields.setdefault(name, []).extend(page)
    return fields


def diff_of(connection: Connection, run_id: str) -> str | None:
    query = select(work).where(work.c.run_id == run_id, work.c.field.in_(["diff", "changes_known"]))
    done = Work(**{row.field: row.value for row in connection.execute(query)})
    return None if done.changes_known is False else done.diff


def add_message(connection: Connection, run_id: str, text: str) -> None:
    """The caller has locked the run's row."""
    count = connection.scalar(select(func.count()).where(messages.c.run_id == run_id)) or 0
    connection.execute(messages.insert().values(run_id=run_id, number=count + 1, text=text))


def messages_after(connection: Connection, run_id: str, heard: int) -> list[str]:
    return list(connection.scalars(_MESSAGES, {"run": run_id, "heard": heard}))
