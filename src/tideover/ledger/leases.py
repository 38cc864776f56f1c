"""A lease's life in the ledger: opened, steered by its harness, ended, resumed."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from sqlalchemy import CTE, ColumnElement, Connection, Executable, Row, bindparam, func, or_, select, true

from tideover.budgets import FINALE_TURNS
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.ledger import owners, secrets, work
from tideover.ledger.deferred import Deferred, merged
from tideover.ledger.schema import runs
from tideover.records import LOST, Delivery, Ending, Kind, Reported, Route, Stop, StopMode
from tideover.records import SPENT as SPENT
from tideover.verdicts import Cause, Outcome

ENDED = Stop(Outcome.STOPPED, Cause.LEASE_SPENT, "The lease has ended, or was revoked.")
REVOKED = Stop(Outcome.STOPPED, Cause.STOPPED, "The lease was revoked.")
STOP_ASKED = Stop(Outcome.STOPPED, Cause.STOPPED, "Stopped by `tideover stop`.")
ORPHANED = Stop(Outcome.STOPPED, Cause.STOPPED, "The run that this one was started in is over.")
PARENT_OVER = "the lease that this run was started in is over"

_COLUMN_NAMES = list(map(str, runs.c.keys()))
# Building a statement costs more than running it, so the frequent ones are built once.
_UPDATE = runs.update().where(runs.c.id == bindparam("lease"))
_LOOP_ENDS = select(runs.c.token_hash, runs.c.loop_ends_at).where(
    runs.c.token_hash.in_(bindparam("hashes")), runs.c.ended_at.is_(None)
)


class UnknownKeyError(TideoverError):
    def __init__(self) -> None:
        super().__init__("this harness no longer holds its run: it was resumed elsewhere, or deleted")


class EarlierLease(msgspec.Struct, frozen=True):
    """What is kept of a lease when its run is resumed under a new one."""

    started_at: float
    ended_at: float
    reported: Reported | None


class Lease(msgspec.Struct, kw_only=True):
    """A row of ``runs``."""

    id: str
    parent_id: str | None = None
    carved: bool = False
    kind: Kind
    title: str
    directory: str | None
    provider: str
    model: str | None
    fallbacks: list[str]
    delivery: Delivery
    token_hash: str
    key_hash: str
    owner: str | None
    started_at: float
    lease_seconds: float
    loop_ends_at: float
    seen_at: float
    ended_at: float | None = None
    max_turns: int | None
    max_cost: float | None
    turns: int = 0
    turns_spent: int = 0
    reissue: int | None = None
    finale_turns: int | None = None
    stop: Stop | None = None
    ending: Ending | None = None
    agent: str | None = None
    routes: list[Route] = []
    branch: str | None = None
    origin: str | None = None
    notes: list[str] = []
    reported: Reported | None = None
    earlier: list[EarlierLease] = []
    first_turn: int = 0
    stop_asked: StopMode | None = None
    refused_calls: int = 0
    turns_past_cap: int = 0
    reported_turns: int = 0
    reported_usd: float = 0

    @classmethod
    def of(cls, row: Row[Any]) -> "Lease":
        """``row`` begins with the columns of ``runs``. Reading it by position is much quicker than by name."""
        return msgspec.convert(dict(zip(_COLUMN_NAMES, row, strict=False)), cls)

    @property
    def expires_at(self) -> float:
        return self.started_at + self.lease_seconds

    @property
    def reports(self) -> list[Reported]:
        """What the agent has reported under each of the run's leases."""
        return [each for each in (*(lease.reported for lease in self.earlier), self.reported) if each is not None]

    def ended(self) -> Stop | None:
        if self.ending is None:
            return None
        error = self.ending.error
        return Stop(self.ending.outcome, error.cause, error.message, error.resets_at) if error else SPENT

    def refusal(self, now: float) -> Stop | None:
        """Why this lease takes no more calls."""
        if self.ending is not None:
            return ENDED
        if self.stop_asked == "now":
            return STOP_ASKED
        capped = self.stop is not None and self.stop.outcome is Outcome.LIMIT_REACHED
        return SPENT if now >= self.loop_ends_at and not capped else self.stop

    def outcome(self, now: float) -> Outcome:
        if self.ending is not None:
            return self.ending.outcome
        if self.owner is None:
            return Outcome.LEASE_SPENT if now >= self.expires_at else Outcome.RUNNING
        return Outcome.LOST if owners.is_gone(self.owner, self.seen_at, now) else Outcome.RUNNING

    def standing(self, now: float) -> tuple[Ending, float]:
        """The ending, booked or not, and the instant up to which this lease has run."""
        if self.ending is not None and self.ended_at is not None:
            ending, until = self.ending, self.ended_at
        elif (outcome := self.outcome(now)) is Outcome.LOST:
            ending, until = Ending.of(LOST), self.seen_at
        elif outcome is Outcome.LEASE_SPENT:
            ending, until = Ending.of(SPENT), self.expires_at
        else:
            ending, until = Ending(outcome=outcome), max(now, self.seen_at)
        return ending, max(until, self.started_at)

    def clip(self, start: float, end: float, until: float) -> float:
        """Bring ``end`` within the lease that ``start`` lies in. The latest lease has run up to ``until``."""
        if start < self.started_at:
            ends = [each.ended_at for each in self.earlier if each.started_at <= start]
            if ends:
                until = ends[-1]
        return max(start, min(end, until))


def locked(connection: Connection, lease_id: str | None) -> Lease | None:
    return _find(connection, "id", lease_id, True)


def by_token(connection: Connection, token_hash: str, *, lock: bool = False) -> Lease | None:
    return _find(connection, "token_hash", token_hash, lock)


def by_key(connection: Connection, key_hash: str, *, lock: bool = False) -> Lease:
    """Raises ``UnknownKeyError``."""
    lease = _find(connection, "key_hash", key_hash, lock)
    if lease is None:
        raise UnknownKeyError
    return lease


def by_secret(connection: Connection, digest: str) -> Lease | None:
    """By the hash of its token or of its harness key."""
    return by_token(connection, digest) or _find(connection, "key_hash", digest, False)


def by_id(connection: Connection, lease_id: str | None) -> Lease | None:
    return _find(connection, "id", lease_id, False)


def lineage(connection: Connection, lease: Lease, *, lock: bool = True) -> list[Lease]:
    """A lease and those that it was carved from, nearest first. It locks them in that order."""
    line = [lease]
    while line[-1].carved and (parent := _find(connection, "id", line[-1].parent_id, lock)):
        line.append(parent)
    return line


def by_prefix(connection: Connection, prefix: str | None, directory: Path | None = None) -> Lease:
    """The run whose id begins so. With no prefix, the latest of the repository of ``directory``, or else of all."""
    query = select(runs).order_by(runs.c.started_at.desc()).limit(2)
    if prefix is None:
        # A child starts after its parent, but the parent is what the user started.
        query = query.where(~runs.c.carved)
        for place in places(directory):
            if row := connection.execute(query.where(place)).first():
                return Lease.of(row)
        raise TideoverError("there are no runs yet; try `tideover demo`")
    if not prefix.strip():
        raise TideoverError("the run's id is empty; `tideover runs` lists them")
    query = query.where(runs.c.id.startswith(prefix.strip().lower(), autoescape=True))
    found = connection.execute(query).all() if prefix.isprintable() else []
    if not found:
        raise TideoverError(f"no run's id begins with {prefix!r}; `tideover runs` lists them")
    if len(found) > 1:
        raise TideoverError(f"several runs begin with {prefix!r}; give more of the id")
    return Lease.of(found[0])


def places(directory: Path | None) -> list[ColumnElement[bool]]:
    """Where to look for the run that a user in ``directory`` means: in its repository, and then anywhere."""
    root = directory and repository_of(directory)
    if root is None:
        return [true()]
    start = secrets.storable(str(root), []) + "/"
    folders = (runs.c.directory, runs.c.origin)
    return [or_(*(func.substr(folder + "/", 1, len(start)) == start for folder in folders)), true()]


def repository_of(directory: Path) -> Path | None:
    """The top of the repository that a folder is in, or else the folder. ``None`` if it was deleted."""
    try:
        folder = directory.resolve()
        return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), folder)
    except (OSError, ValueError):
        return None


def family(lease_id: str) -> CTE:
    """The ids of a lease and of all that were carved from it."""
    ids = select(runs.c.id).where(runs.c.id == lease_id).cte("family", recursive=True)
    return ids.union_all(select(runs.c.id).join(ids, runs.c.parent_id == ids.c.id).where(runs.c.carved))


def update(connection: Connection, lease_id: str, **values: object) -> None:
    connection.execute(_UPDATE, {"lease": lease_id, **msgspec.to_builtins(values)})


def add(connection: Connection, lease: Lease) -> None:
    if by_id(connection, lease.id) is not None:
        raise TideoverError(f"there is a run {lease.id} already")
    connection.execute(runs.insert(), msgspec.to_builtins(lease))


def each_once(*lists: list[str]) -> list[str]:
    return list(dict.fromkeys(text for texts in lists for text in texts))


def require_resumable(old: Lease, ask: LeaseRequest, parent_id: str | None, now: float) -> None:
    """Raise unless ``old`` may go on under those terms, carved from that parent or by itself."""
    outcome = old.outcome(now)
    if outcome is Outcome.RUNNING:
        raise TideoverError(f"run {old.id} is still running; `tideover stop {old.id}` stops it")
    if outcome is Outcome.COMPLETED and not ask.resume_completed:
        raise TideoverError(f"run {old.id} completed, so there is nothing to resume; give it a new instruction")
    if parent_id not in (None, old.parent_id):
        raise TideoverError(f"run {old.id} is not a task of run {parent_id}")
    # For a child, the cap that was reached may have been its parent's.
    same_caps = (ask.max_turns, ask.max_cost) == (old.max_turns, old.max_cost) != (None, None)
    if outcome is Outcome.LIMIT_REACHED and same_caps and parent_id is None:
        raise TideoverError(f"run {old.id} reached its cap; resume it with a higher --max-turns or --max-cost")


def renew(connection: Connection, lease: Lease, ask: LeaseRequest) -> None:
    """Put a run that is over under a new lease. Of two who try at once, the second is refused."""
    old = locked(connection, lease.id)
    if old is None:
        raise TideoverError(f"run {lease.id} was deleted, so there is nothing to resume")
    require_resumable(old, ask, lease.parent_id, lease.started_at)
    _, until = old.standing(lease.started_at)
    _end_children(connection, old.id, lease.started_at)
    kept = {
        "parent_id": old.parent_id,
        "turns": old.turns,
        "first_turn": old.turns + 1,
        "turns_spent": old.turns_spent,
        "reported_turns": old.reported_turns,
        "reported_usd": old.reported_usd,
        "earlier": [*old.earlier, EarlierLease(old.started_at, until, old.reported)],
    }
    update(connection, old.id, **msgspec.structs.asdict(lease) | kept, outcome=None)


def open_finale(connection: Connection, lease: Lease, ends_at: float) -> None:
    """Let the write-up through, whatever the caps say. A lease has one finale."""
    if lease.finale_turns is None:
        ends_at = min(ends_at, lease.expires_at)
        update(connection, lease.id, stop=None, reissue=None, finale_turns=FINALE_TURNS, loop_ends_at=ends_at)


def take_report(connection: Connection, lease: Lease, reported: Reported | None) -> None:
    """Replace what a locked lease's agent has reported, and count the difference toward every cap above it."""
    if reported is None or reported == lease.reported:
        return
    last = lease.reported or Reported()
    turns, usd = reported.turns - last.turns, (reported.cost_usd or 0) - (last.cost_usd or 0)
    update(connection, lease.id, reported=reported)
    for each in lineage(connection, lease):
        update(connection, each.id, reported_turns=each.reported_turns + turns, reported_usd=each.reported_usd + usd)


def finish(connection: Connection, key_hash: str, ending: Ending, now: float) -> str:
    """Book an ending, and return the run's id. See ``merged`` for a second one."""
    _end_children(connection, by_key(connection, key_hash).id, now)
    lease = by_key(connection, key_hash, lock=True)
    work.save(connection, lease.id, ending.work)
    ending = msgspec.structs.replace(ending, work=None)
    if lease.ending is not None and lease.ended_at is not None:
        ending, ended_at = merged(lease.ending, ending), lease.ended_at
    else:
        # The wall clock may have been set back since the start.
        ended_at = max(now, lease.seen_at, lease.started_at + (ending.elapsed_seconds or 0))
    take_report(connection, lease, ending.reported)
    update(connection, lease.id, ending=ending, outcome=ending.outcome, ended_at=ended_at)
    _end_children(connection, lease.id, now)  # one may have been carved before the lock was taken
    return lease.id


def book_deferred(connection: Connection, entry: Deferred) -> None:
    """Book an ending that was left in a file."""
    lease = by_id(connection, entry.run_id)
    if lease is not None and lease.key_hash == entry.key_hash:  # otherwise the run has been resumed since
        elapsed = entry.ending.elapsed_seconds  # what the harness has told its user
        finish(connection, entry.key_hash, entry.ending, lease.started_at + elapsed if elapsed else entry.ended_at)


def revoke(connection: Connection, prefix: str, now: float) -> str:
    lease = by_prefix(connection, prefix)
    if lease.ending is None:
        finish(connection, lease.key_hash, Ending.of(REVOKED), now)
    return lease.id


def loop_ends(connection: Connection, token_hashes: Collection[str]) -> dict[str, float]:
    """When each token's loop ends. A token is left out if its run has ended, or was resumed with a new one."""
    rows = connection.execute(_LOOP_ENDS, {"hashes": list(token_hashes)})
    return {row.token_hash: row.loop_ends_at for row in rows}


def _end_children(connection: Connection, lease_id: str, now: float) -> None:
    """Deepest first, which is the order in which a call locks these rows."""
    children = select(runs.c.id).where(runs.c.parent_id == lease_id, runs.c.carved, runs.c.ended_at.is_(None))
    for child in connection.scalars(children).all():
        _end_children(connection, child, now)
        if (lease := locked(connection, child)) and lease.ending is None:
            update(connection, child, ending=Ending.of(ORPHANED), outcome=ORPHANED.outcome, ended_at=now)


def _find(connection: Connection, column: str, value: str | None, lock: bool) -> Lease | None:
    row = connection.execute(_lookup(column, lock), {"value": value}).first()
    return None if row is None else Lease.of(row)


@cache
def _lookup(column: str, lock: bool) -> Executable:
    query = select(runs).where(runs.c[column] == bindparam("value"))
    return query.with_for_update(key_share=True) if lock else query
