"""The budgets, and the durations and limits that modules share. Durations are in seconds, sizes in bytes."""

import math
import re
import time

import msgspec

from tideover.errors import TideoverError

MILLISECOND = 0.001
SECOND = 1.0
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
KIB = 1024
MIB = 1024 * KIB


class Budgets(msgspec.Struct, frozen=True, kw_only=True):
    """The ``[budgets]`` table of the config file."""

    lease: float = 45 * MINUTE
    keepalive: float = 15 * SECOND
    upstream_idle: float = 5 * MINUTE
    progress_idle: float = 15 * MINUTE
    hedge_after: float = MINUTE
    ladder: tuple[float, ...] = (0.5, 2, 5, 15, 30)
    max_discards: int = 20
    first_contact: float = MINUTE
    write_up: float = 3 * MINUTE
    tool_timeout: float = 10 * MINUTE
    checkpoint_every: float = 5 * MINUTE
    child_floor: float = MINUTE
    drain: float = 25 * SECOND
    max_held_mib: int = 512

    def rung(self, failures: int, jitter: float) -> float:
        """The wait after a turn's nth failure. ``jitter`` runs from 0 to 1; the last rung repeats."""
        return self.ladder[min(failures, len(self.ladder)) - 1] * (1 + JITTER * jitter)

    def write_up_for(self, lease: float) -> float:
        return min(self.write_up, lease / 4)


def warning_for(loop: float) -> float:
    """How long before the loop end the agent is warned."""
    return min(3 * MINUTE, loop / 4)


# Limits.
MAX_LEASE = 7 * DAY
MAX_REQUEST = 64 * MIB
MAX_EVENT = 16 * MIB
MAX_HELD = 64 * MIB
MAX_ERROR_BODY = MIB
BACKLOG = 4096  # connections that wait to be accepted
FINALE_TURNS = 3
JITTER = 0.2

# The proxy.
CONNECT = 10 * SECOND
LINGER = 500 * MILLISECOND  # for bytes that follow a stream's ending
LIVE_GATHER = 33 * MILLISECOND  # at most, between reads of a live stream: one frame of a screen
HOLD_GATHER = SECOND  # at most, between reads of a held turn whose bytes keep coming
HOLD_TICK = 21 * MILLISECOND  # a held turn is read within two of these after its bytes have stopped
SECOND_LOOK = 100 * MILLISECOND  # for bytes that arrived while the proxy was suspended
RECOVERY_POLL = 20 * MILLISECOND  # at least, between a queued caller's asks for a place
RECOVERY_QUIET = 5 * SECOND  # with nobody queued, after which a recovery is over
PROBE_GAP = SECOND  # between probes of a provider that is down
PROBE_YIELD = 100 * MILLISECOND  # in which a caller that has not failed can take the probe
ERROR_BODY_WAIT = 5 * SECOND
PROBE_PATIENCE = 10 * SECOND  # before a silent probe is joined by another
LEASE_CHECK = 500 * MILLISECOND  # for revocations, while calls are in flight
CAP_CHECK = 250 * MILLISECOND  # for room under a cost cap
REPLY_MEMORY = MINUTE  # for which an agent's own retry gets our last answer again
IDLE_CONNECTION = HOUR  # longer than any balancer keeps one, so that it closes first
CLOSE_GRACE = 500 * MILLISECOND
TTFT_BUCKETS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900)
ASK_AGAIN = SECOND  # our own Retry-After

# The ledger.
LEDGER_WAIT = 5 * SECOND
LEDGER_RETRY = 250 * MILLISECOND
BOOKING_DELAY = 500 * MILLISECOND  # in which whole attempts gather into one write
LAST_BOOKING = SECOND  # for the write at shutdown
HEARTBEAT = 10 * SECOND
PRESUMED_LOST = MINUTE
SAME_START = 2 * SECOND  # by which two readings of a process's start time may differ

# The run. What follows a deadline or a signal must add up to less than 5 s.
SYNC = SECOND
VERDICT_WAIT = 2 * SECOND
VERDICT_POLL = 50 * MILLISECOND
CONTROL_WAIT = 15 * SECOND  # for a ledger or shared proxy that is away
STOP_BOOKING = 400 * MILLISECOND
ABORT = 600 * MILLISECOND
TERM_GRACE = 1.5 * SECOND  # between SIGTERM and SIGKILL
KEEPER_LAG = 2 * SECOND  # after the deadline, at which a reaper that has heard nothing acts by itself
KILL_WAIT = 500 * MILLISECOND
LOCK_POLL = 50 * MILLISECOND
REAP_POLL = 20 * MILLISECOND
SAVE_FIRST_BY = 1.8 * SECOND  # these three count from the deadline or the signal
SAVE_BY = 3.5 * SECOND
FINISH_BY = 4 * SECOND
PROGRESS_REFRESH = 250 * MILLISECOND
TIMELINE_STEPS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, HOUR, 3 * HOUR, 6 * HOUR, DAY)
DOCTOR_WAIT = 10 * SECOND

# The scripted provider and the demo.
FAULT_PAUSE = 50 * MILLISECOND  # lets bytes land before a reset
FAULT_PING = 250 * MILLISECOND
FAULT_SILENCE = 29 * SECOND
FAULT_OUTAGE = 90 * SECOND
DEMO_HOP_IDLE = 1.5 * SECOND
DEMO_SILENCE = 2.5 * SECOND
DEMO_PI_BACKOFF = 200 * MILLISECOND
DEMO = Budgets(lease=2 * MINUTE, keepalive=0.5, upstream_idle=3.5, ladder=(0.2, 0.4, 0.6, 0.8))

_UNITS = {"ms": MILLISECOND, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY}
_LAST_INSTANT = 2.5e11  # the year 9892; a provider can state a wait of any length
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(ms|s|m|h|d)\s*"


def parse_duration(written: object, name: str, *, longest: float = MAX_LEASE) -> float:
    """Read ``250ms``, ``90s``, ``1.5h`` or ``1h 30m``. ``name`` says where it stood, for the error."""
    text = str(written).strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        # A duration with no limit is an age. Pasting "30s" for 30 days would prune every run.
        example = f'"{text}d"' if math.isinf(longest) else f'"{text}s" or "{text}m"'
        raise TideoverError(f"{name}: {text} needs a unit, as in {example}")
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise TideoverError(f'{name}: {written!r} is not a duration; write one like "90s", "45m" or "1h30m"')
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if not 0 < seconds <= longest or math.isinf(seconds):
        at_most = "" if math.isinf(longest) else f" and at most {longest / DAY:g} days"
        raise TideoverError(f"{name}: {text} is out of range; give more than zero{at_most}")
    return seconds


def format_duration(seconds: float) -> str:
    """Write a duration for people: ``250ms``, ``2.5s``, ``44m10s``, ``1h30m``."""
    if 0 < round(seconds, 3) < SECOND:
        return f"{milliseconds(round(seconds, 3))}ms"
    if round(seconds, 1) < MINUTE:
        return f"{max(round(seconds, 1), 0):g}s"
    minutes, rest = divmod(round(seconds), round(MINUTE))
    hours, minutes = divmod(minutes, round(HOUR / MINUTE))
    parts = [(hours, "h"), (minutes, "m"), (0 if hours else rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def format_instant(at: float) -> str:
    """Write a Unix time for people, in this machine's zone: ``2026-12-26 17:00:05 CET``."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(min(at, _LAST_INSTANT)))


def milliseconds(seconds: float) -> int:
    """For an agent's settings: never 0, which agents read as "off" or "fail at once"."""
    return max(1, math.ceil(round(seconds / MILLISECOND, 3)))
