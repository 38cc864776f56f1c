"""Runs, attempts and marks."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        Column("parent_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), index=True),
        Column("carved", Boolean, nullable=False),
        Column("kind", Text, nullable=False),
        Column("title", Text, nullable=False),
        Column("directory", Text),
        Column("provider", Text, nullable=False),
        Column("model", Text),
        Column("fallbacks", JSON, nullable=False),
        Column("delivery", Text, nullable=False),
        Column("token_hash", Text, nullable=False, unique=True),
        Column("key_hash", Text, nullable=False, unique=True),
        Column("owner", Text),
        Column("started_at", Double, nullable=False, index=True),
        Column("lease_seconds", Double, nullable=False),
        Column("loop_ends_at", Double, nullable=False),
        Column("seen_at", Double, nullable=False),
        Column("ended_at", Double),
        Column("max_turns", Integer),
        Column("max_cost", Double),
        Column("turns", Integer, nullable=False),
        Column("turns_spent", Integer, nullable=False),
        Column("reissue", Integer),
        Column("finale_turns", Integer),
        Column("stop", JSON),
        Column("ending", JSON),
    )

    op.create_table(
        "attempts",
        Column("id", Text, primary_key=True),
        Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        Column("turn", Integer, nullable=False),
        Column("number", Integer, nullable=False),
        Column("call", Text),
        Column("target", Integer, nullable=False),
        Column("provider", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("wire", Text, nullable=False),
        Column("open", Boolean, nullable=False),
        Column("status", Integer),
        Column("cause", Text),
        Column("detail", Text),
        Column("sign", Text),
        Column("started_at", Double, nullable=False),
        Column("elapsed_seconds", Double, nullable=False),
        Column("ttft_seconds", Double),
        Column("retry_after", Double),
        Column("wait_seconds", Double),
        Column("gave_up", JSON),
        Column("provider_bytes", BigInteger, nullable=False),
        Column("keepalives", Integer, nullable=False),
        Column("silences", JSON, nullable=False),
        Column("input_tokens", BigInteger),
        Column("output_tokens", BigInteger),
        Column("cache_read_tokens", BigInteger),
        Column("cache_write_tokens", BigInteger),
        Column("cost_usd", Double),
        Column("estimate_usd", Double),
        Column("reserved_usd", Double),
        Index("ix_attempts_run_turn", "run_id", "turn"),
    )

    op.create_table(
        "marks",
        Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
        Column("id", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("label", Text, nullable=False),
        Column("started_at", Double, nullable=False),
        Column("ended_at", Double),
    )
