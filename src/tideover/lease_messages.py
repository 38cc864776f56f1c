"""What a harness and the proxy say to each other about a lease, in one process or over HTTP."""

from msgspec import Struct

from tideover.records import Booking, Delivery, Kind, Mark, Reported, Route, Stop, StopMode, Work


class LeaseRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """A request for a lease. A child may leave out the provider and model, and gets its parent's."""

    kind: Kind = "lease"
    provider: str | None = None
    """The kept provider. There is none if this is empty, or if it is left out and there are ``routes``."""
    model: str | None = None
    lease_seconds: float | None = None
    max_turns: int | None = None
    max_cost: float | None = None
    delivery: Delivery | None = None
    fallbacks: list[str] = []
    title: str = ""
    directory: str | None = None
    owner: str | None = None
    """The harness's process, so that its death can be seen."""
    resume: str | None = None
    """The id of a run that is to go on under this lease."""
    resume_completed: bool = False
    """Lets a completed run go on too, for a new instruction."""
    id: str | None = None
    """The id for a new run, from ``new_run_id``, when the harness needs it before the lease opens."""
    parent_key: str | None = None
    """The harness key of the batch that this run is a task of."""
    agent: str | None = None
    routes: list[Route] = []
    branch: str | None = None
    origin: str | None = None
    """The user's own folder, when ``directory`` is in a worktree of the run's own."""


class Grant(Struct, kw_only=True):
    """A lease that was just opened, with its secrets and all that a harness must know of the proxy."""

    id: str
    token: str
    harness_key: str
    provider: str
    """Empty, like ``wire``, when the lease has no kept provider."""
    model: str | None
    wire: str
    delivery: Delivery
    catalogued: bool
    """Whether agents know this provider's models by themselves."""
    finish_reason: bool
    context_window: int | None
    lease_seconds: float
    write_up: float
    expires_at: float
    ladder: tuple[float, ...]
    max_discards: int
    others: list[str] = []
    """The other runs that are at work in the same folder."""
    routes: list[Route] = []
    """Those that it was opened with."""


class Report(Struct, kw_only=True):
    """What a harness tells the proxy. Sending it twice does no harm, and an empty one is a heartbeat."""

    marks: list[Mark] = []
    since_turn: int | None = None
    """Asks for the attempts from this turn on."""
    reissue: int | None = None
    """The harness's next call repeats this turn."""
    stop: Stop | None = None
    """Books a deliberate stop: no more calls."""
    finale: bool = False
    """Opens the lease again, for the write-up alone."""
    notes: list[str] = []
    """Added to the record at once, so that a running or lost run has them too."""
    reported: Reported | None = None
    """The total under this lease so far. It replaces the last one."""
    work: Work | None = None
    heard: int | None = None
    """How many of the run's messages the harness has taken. It asks for those that follow."""


class LeaseStatus(Struct, kw_only=True):
    """The proxy's view of a run, as its harness reads it."""

    attempts: list[Booking] = []
    refusal: Stop | None = None
    """Why calls are being refused."""
    ended: Stop | None = None
    """Set when the run was ended from outside: revoked, or its parent is over."""
    expires_at: float | None = None
    """The lease's end by the proxy's clock. An extension moves it."""
    loop_ends_at: float | None = None
    calls: int = 0
    """How many calls were admitted, with those of the run's children."""
    refused_calls: int = 0
    """How many calls a cap has refused."""
    marks: list[Mark] = []
    """One for each extension and each request to stop."""
    stop_asked: StopMode | None = None
    """Set by ``tideover stop``."""
    notes: list[str] = []
    """The record's notes so far, with those that the proxy added."""
    messages: list[str] = []
    """What ``tideover tell`` has sent under all the run's leases, after the first ``Report.heard``."""
    turns_left: int | None = None
    cost_left: float | None = None
    """What the caps of the run and of those around it leave, before this lease's own ``Report.reported``."""
