"""The tables as they are today. A change here needs a revision in ``migrations/versions``."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    false,
)

REVISION = "0003"

metadata = MetaData()
_Json = JSON(none_as_null=True)

# A run and its lease are one row. Instants are Unix times.
runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("parent_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), index=True),
    Column("carved", Boolean, nullable=False),  # spends its parent's caps, and ends with it
    Column("kind", Text, nullable=False),
    Column("title", Text, nullable=False),
    Column("directory", Text),
    Column("provider", Text, nullable=False),  # empty when the lease has no kept provider
    Column("model", Text),
    Column("fallbacks", _Json, nullable=False),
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
    Column("turns_spent", Integer, nullable=False),  # its children's too
    Column("reissue", Integer),  # the turn that the harness's next call repeats
    Column("finale_turns", Integer),  # left, once the finale is open
    Column("stop", _Json),
    Column("ending", _Json),
    Column("outcome", Text),  # the ending's, so that a list can be filtered by it
    Column("agent", Text),
    Column("routes", _Json, nullable=False, server_default="[]"),
    Column("branch", Text),
    Column("origin", Text),  # the user's own folder, when the run has a worktree
    Column("notes", _Json, nullable=False, server_default="[]"),
    Column("reported", _Json),  # what the agent says that it used on direct routes
    Column("earlier", _Json, nullable=False, server_default="[]"),  # the leases before a resume
    Column("first_turn", Integer, nullable=False, server_default="0"),  # lower turns are from before a resume
    Column("stop_asked", Text),
    Column("refused_calls", Integer, nullable=False, server_default="0"),  # by a cap
    Column("tallied_usd", Double, nullable=False, server_default="0"),  # the cost of its tallied attempts
    Column("turns_past_cap", Integer, nullable=False, server_default="0"),  # write-ups, its children's too
    # What agents have reported under all its leases, its children's too, so that a call need not add it up.
    Column("reported_turns", Integer, nullable=False, server_default="0"),
    Column("reported_usd", Double, nullable=False, server_default="0"),
)

attempts = Table(
    "attempts",
    metadata,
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
    Column("gave_up", _Json),
    Column("provider_bytes", BigInteger, nullable=False),
    Column("keepalives", Integer, nullable=False),
    Column("silences", _Json, nullable=False),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cache_read_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    Column("cost_usd", Double),
    Column("estimate_usd", Double, key="estimated_cost_usd"),
    Column("reserved_usd", Double),
    Column("message", Text),
    Column("request_id", Text),
    Column("begun", Boolean, nullable=False, server_default=false()),
    Column("tallied", Boolean, nullable=False, server_default=false()),  # its cost is in its run's tallied_usd
    Index("ix_attempts_run_turn", "run_id", "turn"),
    Index("ix_attempts_run_tallied", "run_id", "tallied"),
)

marks = Table(
    "marks",
    metadata,
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("label", Text, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("ended_at", Double),
)

# The fields of ``records.Work``. They can be large, and every model call reads its row of ``runs``.
work = Table(
    "work",
    metadata,
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("field", Text, primary_key=True),
    Column("value", _Json, nullable=False),
)

# What ``tideover tell`` has sent, numbered from 1.
messages = Table(
    "messages",
    metadata,
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("text", Text, nullable=False),
)
