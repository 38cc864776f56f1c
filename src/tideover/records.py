"""What tideover records: the public run record, and the fuller rows behind it."""

import os
import re
from typing import Literal

from msgspec import Struct, convert

from tideover.verdicts import Cause, Outcome, Sign, exit_status

DEFAULT_AGENT = "pi"

Delivery = Literal["hold", "live"]
Kind = Literal["run", "exec", "lease", "batch"]
MarkKind = Literal["lease", "tool", "warning", "finale", "wait", "note", "check", "remedy"]
GuardKind = Literal["landlock", "seatbelt", "agent"]
RouteMode = Literal["kept", "relayed", "direct"]
StopMode = Literal["write_up", "now"]


class Usage(Struct, frozen=True):
    """Token counts. ``input_tokens`` includes cache reads and writes on every wire."""

    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class RunError(Struct, frozen=True):
    """Why a run did not complete."""

    cause: Cause
    message: str
    resets_at: float | None = None
    """For a usage limit, the stated time of its reset."""


class Route(Struct, frozen=True):
    """One upstream of a lease.

    ``kept``: tideover holds the key. ``relayed``: the proxy forwards the agent's own credential.
    ``direct``: the calls do not pass the proxy.
    """

    name: str
    host: str
    mode: RouteMode


class Check(Struct, frozen=True):
    """How the command of ``--until`` fared. ``rounds`` counts its runs."""

    command: str
    passed: bool
    rounds: int
    passed_before: bool | None = None
    """Whether it passed before the agent started. That run is not a round."""
    changed_files: list[str] = []
    """Those of the check's own files that the agent changed."""
    output: str = ""
    """The end of what its latest run printed."""


class Change(Struct, frozen=True):
    """One file that a run changed. A binary file has no counts of lines."""

    path: str
    status: Literal["added", "modified", "deleted"]
    added: int | None
    removed: int | None


class Checkpoint(Struct, frozen=True):
    """A saved state of the run's folder. Number 0 is from before the run began."""

    number: int
    at: float
    reason: str


class Exchange(Struct, frozen=True):
    """A prompt of the user's, and the agent's latest answer to it."""

    prompt: str
    answer: str | None = None


class Session(Struct, frozen=True):
    """One conversation with an agent, and why it began."""

    agent: str
    reason: str


class Task(Struct, frozen=True):
    """One task of a batch. ``run`` and ``outcome`` come when it starts, and ``branch`` if it changes a file."""

    title: str
    run: str | None = None
    outcome: Outcome | None = None
    branch: str | None = None


class Work(Struct, kw_only=True, omit_defaults=True):
    """What a run has done so far, as its harness reports it. Each field that is given replaces the last one."""

    changes: list[Change] | None = None
    changes_known: bool | None = None
    """False says that the last ``changes`` and ``diff`` are out of date, until new ``changes`` come."""
    diff: str | None = None
    """The start of the changes' patch, for the page."""
    checkpoints: list[Checkpoint] | None = None
    exchanges: list[Exchange] | None = None
    sessions: list[Session] | None = None
    """The last one's agent is the record's ``agent``."""
    check: Check | None = None
    guard: GuardKind | None = None
    tasks: list[Task] | None = None


class Reported(Struct, frozen=True, kw_only=True):
    """What an agent says that it has used under one lease, on routes that the proxy does not see."""

    turns: int = 0
    retries: int = 0
    """The agent's own, and its relaunches after an error."""
    lost_seconds: float = 0
    """In silences that ended in a relaunch."""
    usage: Usage | None = None
    cost_usd: float | None = None


class Attempt(Struct, kw_only=True):
    """One try of a turn against a provider. ``cause`` is ``None`` when it was whole."""

    turn: int
    provider: str
    model: str
    wire: str
    status: int | None = None
    cause: Cause | None = None
    detail: str | None = None
    message: str | None = None
    """The start of the provider's own error text, with credentials blanked."""
    request_id: str | None = None
    started_at: float
    """Unix time."""
    elapsed_seconds: float = 0
    ttft_seconds: float | None = None
    wait_seconds: float | None = None
    """The ladder's wait before the next attempt."""
    provider_bytes: int = 0
    keepalives: int = 0
    usage: Usage | None = None
    cost_usd: float | None = None
    estimated_cost_usd: float | None = None
    """What a cost cap counts when ``cost_usd`` is unknown and the attempt may be billed."""

    @property
    def ended_at(self) -> float:
        return self.started_at + self.elapsed_seconds


class RunSummary(Struct, kw_only=True):
    """A run without its attempts. Totals add up what is known, and are ``None`` when nothing is."""

    id: str
    parent: str | None
    kind: Kind
    title: str
    provider: str
    model: str | None
    outcome: Outcome
    answer: str | None
    error: RunError | None
    notes: list[str]
    unsent_follow_ups: list[str]
    started_at: float
    """Unix time. After a resume this, ``lease_seconds`` and ``elapsed_seconds`` are the latest lease's."""
    lease_seconds: float
    elapsed_seconds: float
    turns: int
    retries: int
    usage: Usage | None
    cost_usd: float | None
    salvage: str | None
    agent: str | None = None
    directory: str | None = None
    routes: list[Route] = []
    branch: str | None = None
    check: Check | None = None
    denied_tools: list[str] = []
    lost_seconds: float = 0
    """The time that was spent on failed attempts and waits."""
    total_cost_usd: float | None = None
    """``cost_usd``, plus children and estimates: what a cost cap counts."""
    faults_survived: int = 0
    """The failures after which the run made progress again."""
    failed_turns: int = 0
    """The turns that ended on a provider's failure or refusal."""
    max_turns: int | None = None
    max_cost: float | None = None
    origin: str | None = None
    """The user's own folder, when ``directory`` is in a worktree of the run's own."""
    exit_status: int | None = None
    """What its ``tideover`` command exited with."""
    changes: list[Change] | None = None
    """``None`` if no checkpoint could tell."""
    checkpoints: list[Checkpoint] = []
    exchanges: list[Exchange] = []
    sessions: list[Session] = []
    guard: GuardKind | None = None
    tasks: list[Task] = []
    waiting_until: float | None = None
    """The planned end of the wait that a running run is in."""


class RunRecord(RunSummary, kw_only=True):
    """A run and every attempt that it made."""

    attempts: list[Attempt]


def status_of(run: RunSummary) -> int:
    """What a command that has followed the run to its end exits with."""
    return exit_status(run.outcome) if run.exit_status is None else run.exit_status


class Stop(Struct, frozen=True):
    """A decision to go no further, and the outcome that it gives a run."""

    outcome: Outcome
    cause: Cause
    message: str
    resets_at: float | None = None


SPENT = Stop(Outcome.LEASE_SPENT, Cause.LEASE_SPENT, "The lease is spent.")
LOST = Stop(Outcome.LOST, Cause.STOPPED, "The tideover process that ran this was killed.")


class Booking(Attempt, kw_only=True, frozen=True):  # type: ignore[misc]  # msgspec lets a subclass be frozen
    """An attempt as the ledger keeps it. It is written while still open, so that a crash leaves a trace."""

    id: str
    run_id: str
    number: int = 1
    """Its place among the attempts of its turn."""
    call: str | None = None
    """The harness's tag for the request, by which it finds its verdict."""
    target: int = 0
    """0 for the lease's provider, then 1, 2... for its fallbacks."""
    open: bool = True
    begun: bool = False
    """The model had begun, if only to reason."""
    sign: Sign | None = None
    retry_after: float | None = None
    gave_up: Stop | None = None
    reserved_usd: float | None = None
    """Under a cost cap, the most that the attempt can cost while it is open."""
    silences: list[tuple[float, float]] = []
    """Long gaps between events, in seconds from the attempt's start."""

    @property
    def had_output(self) -> bool:
        return self.ttft_seconds is not None


class Mark(Struct, kw_only=True):
    """Something that the harness did or saw, for progress and the timeline."""

    id: str
    kind: MarkKind
    label: str
    started_at: float
    ended_at: float | None = None


class Ending(Struct, kw_only=True):
    """What a harness has to say when its run is over."""

    outcome: Outcome
    answer: str | None = None
    error: RunError | None = None
    salvage: str | None = None
    notes: list[str] = []
    unsent_follow_ups: list[str] = []
    check: Check | None = None
    denied_tools: list[str] = []
    reported: Reported | None = None
    work: Work | None = None
    exit_status: int | None = None
    elapsed_seconds: float | None = None
    """By the harness's monotonic clock. It stands in when the wall clock was set back during the run."""

    @classmethod
    def of(cls, stop: Stop) -> "Ending":
        return cls(outcome=stop.outcome, error=RunError(stop.cause, stop.message, stop.resets_at))


def new_run_id() -> str:
    return os.urandom(6).hex()


def is_run_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{12}", text) is not None


def shortened(title: str, most: int) -> str:
    """A long title is cut after a word if there is one near the limit, and the cut is marked."""
    if len(title) <= most:
        return title
    words = title[:most].rpartition(" ")[0]
    return (words if len(words) > most // 2 else title[: most - 1]).rstrip() + "…"


class RunDetails(Struct, kw_only=True):
    """Everything known of one run, for reports."""

    run: RunSummary
    directory: str | None
    bookings: list[Booking]
    marks: list[Mark]
    children: list[RunSummary]
    as_of: float = 0
    """When this was read."""
    in_flight: list[Booking] = []
    """The attempts that are still open, with ``elapsed_seconds`` up to ``as_of``."""
    waited: dict[str, float] = {}
    """By attempt id, the time that was really spent waiting after it. ``wait_seconds`` is what was planned."""
    diff: str | None = None

    def record(self) -> RunRecord:
        attempts = convert(self.bookings, list[Attempt], from_attributes=True)
        summary = {name: getattr(self.run, name) for name in RunSummary.__struct_fields__}
        return RunRecord(**summary, attempts=attempts)
