"""What a run has done, the messages to it, and totals of what its agents reported."""

from collections import Counter

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, Text, column, select, table

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.drop_column("runs", "protocol")
    op.add_column("runs", Column("reported_turns", Integer, nullable=False, server_default="0"))
    op.add_column("runs", Column("reported_usd", Double, nullable=False, server_default="0"))
    op.create_table(
        "work",
        Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        Column("field", Text, primary_key=True),
        Column("value", JSON, nullable=False),
    )
    op.create_table(
        "messages",
        Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("text", Text, nullable=False),
    )
    _add_up_reports()


def _add_up_reports() -> None:
    ids = column("id", Text), column("parent_id", Text)
    totals = column("reported_turns", Integer), column("reported_usd", Double)
    runs = table("runs", *ids, *totals, column("carved", Boolean), column("reported", JSON), column("earlier", JSON))
    rows = {row.id: row for row in op.get_bind().execute(select(runs))}
    turns: Counter[str] = Counter()
    usd: Counter[str] = Counter()
    for row in rows.values():
        for reported in filter(None, [row.reported, *(lease["reported"] for lease in row.earlier)]):
            member = row
            while True:
                turns[member.id] += reported["turns"]
                usd[member.id] += reported["cost_usd"] or 0
                if not member.carved:
                    break
                member = rows[member.parent_id]
    for run_id, count in turns.items():
        op.execute(runs.update().where(runs.c.id == run_id).values(reported_turns=count, reported_usd=usd[run_id]))
