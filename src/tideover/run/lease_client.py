"""A run's side of its lease: marks and decisions go to the ledger, and verdicts, extensions and stops come back."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable

from msgspec.structs import asdict

from tideover.budgets import CONTROL_WAIT, LEDGER_RETRY, STOP_BOOKING, SYNC, VERDICT_POLL, VERDICT_WAIT
from tideover.deadline import Deadline
from tideover.errors import TideoverError, UnavailableError
from tideover.lease_messages import Grant, LeaseStatus, Report
from tideover.leases.service import Control
from tideover.ledger.leases import STOP_ASKED
from tideover.records import Booking, Ending, Mark, MarkKind, Reported, RunRecord, Stop, Work
from tideover.run.diagnosis import proxy_goes_on
from tideover.run.listener import ProgressListener
from tideover.run.stop_signal import StopSignal
from tideover.run.timeline import Timeline
from tideover.verdicts import Cause, Outcome

log = logging.getLogger("tideover")

_LEAST_GAP = SYNC / 2
"""Between two exchanges with the ledger. Each costs as much CPU as a quarter of a tool call."""
_TURNS_FOLLOWED = 100
"""At most, so that one hung call among many does not make each read of the ledger longer than the last."""


class LeaseClient:
    """Owns the deadline. A run goes on when the ledger is away, so only ``finish`` raises.

    ``took`` is the seconds from asking for the grant to getting it.
    """

    def __init__(
        self, control: Control, grant: Grant, stop_signal: StopSignal, listener: ProgressListener, took: float = 0
    ) -> None:
        self.grant = grant
        self.seconds = grant.lease_seconds
        """The length of the lease, with its extensions."""
        self.deadline = Deadline(grant.lease_seconds)
        self.loop_end = Deadline(grant.lease_seconds - grant.write_up)
        """When the work must stop, so that there is time for the write-up."""
        self.on_extended: list[Callable[[], object]] = []
        self.writes_up = bool(grant.write_up)
        """If not, every stop is at once."""
        self.write_up_asked = asyncio.Event()
        """Set by ``tideover stop`` without ``--now``."""
        self.status = LeaseStatus()
        """The latest that the ledger has said. It has the attempts of the latest turns only."""
        self.answered = False
        """Whether any attempt has been whole."""
        self.own_usage: Callable[[], Reported | None] = lambda: None
        """What the agent says that it has used, where the proxy does not see its calls."""
        self.heard: int | None = None
        """How many of the user's messages have been taken, if they are wanted."""
        self.on_status: Callable[[LeaseStatus], None] = lambda status: None
        self.timeline = Timeline(skew=clock_skew(grant.expires_at - grant.lease_seconds, took))
        self._control = control
        self._stop_signal = stop_signal
        self._listener = listener
        self._began = asyncio.get_running_loop().time()
        self.timeline.add("lease", "", grant.lease_seconds)
        self._notes: list[str] = []
        self._work: dict[str, object] = {}
        self._work_sent: dict[str, object] = {}
        self._usage_sent: Reported | None = None
        self._since_turn = 0
        self._attempts_shown: set[str] = set()
        self._marks_shown: set[str] = set()
        self._syncing = asyncio.Lock()
        self._finishing = False

    @contextlib.asynccontextmanager
    async def following(self) -> AsyncIterator["LeaseClient"]:
        """Exchange news with the ledger about once a second, for the length of the block."""
        task = asyncio.create_task(self._follow())
        try:
            yield self
        finally:
            task.cancel()
            await asyncio.wait([task])

    @property
    def cap_reached(self) -> Stop | None:
        refusal = self.status.refusal
        return refusal if refusal is not None and refusal.outcome is Outcome.LIMIT_REACHED else None

    def elapsed(self) -> float:
        return round(asyncio.get_running_loop().time() - self._began, 3)

    def report(self, work: Work) -> None:
        """Have the record show this soon. Only what is new is sent."""
        self._work |= {name: value for name, value in asdict(work).items() if value is not None}

    def note(self, text: str, kind: MarkKind = "note") -> None:
        """Show it now, and keep it in the record. A note is a sentence, and anything else gets its time."""
        self._notes.append(text if kind == "note" else f"At {time.strftime('%H:%M')}, {text}.")
        self.timeline.add(kind, text)

    async def until_loop_end(self) -> None:
        """Return when the loop end has come. The ledger is read once more then, in case of a late extension."""
        while True:
            await self.loop_end.wait()
            await self.tell(Report(), STOP_BOOKING)
            if self.loop_end.left() <= 0:
                return

    async def tell(self, report: Report, within: float = CONTROL_WAIT) -> None:
        """Get a decision to the proxy, if it can be reached in time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(within):
                while not await self._sync(report):
                    await asyncio.sleep(LEDGER_RETRY)

    async def book(self, stop: Stop) -> None:
        await self.tell(Report(stop=stop), STOP_BOOKING)

    async def status_when(self, ready: Callable[[LeaseStatus], bool]) -> LeaseStatus:
        """Read the ledger until its answer is ``ready``, but only for a moment."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(VERDICT_WAIT):
                while not (await self._sync(Report()) and ready(self.status)):
                    await asyncio.sleep(VERDICT_POLL)
        return self.status

    async def finish(self, ending: Ending, to_show: float) -> RunRecord:
        """Book the ending. This keeps trying while the ledger is away, so the caller must bound it.

        The attempts that were booked last are then shown, if that can be done in ``to_show`` seconds.
        """
        self._finishing, self.heard, ending.elapsed_seconds = True, None, self.elapsed()
        while True:
            with contextlib.suppress(UnavailableError):
                await self._sync(Report())
                record = await self._control.finish(self.grant.harness_key, ending)
                await self.tell(Report(), to_show)
                return record
            await asyncio.sleep(LEDGER_RETRY)

    async def _follow(self) -> None:
        try:
            while True:
                self.timeline.added.clear()
                await self._sync(Report())
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SYNC):
                        await asyncio.sleep(_LEAST_GAP)
                        await self.timeline.added.wait()
                        await asyncio.sleep(VERDICT_POLL)  # marks often come several at once
        except Exception as error:
            # Without this task the run could be neither stopped nor revoked.
            log.exception("This is a fault in tideover.")
            self._stop_signal.request(unexpected(error))

    async def _sync(self, report: Report) -> bool:
        """Return whether the ledger answered."""
        async with self._syncing:
            marks, self.timeline.unsent = self.timeline.unsent, {}
            usage = self.own_usage()
            report.marks, report.notes, report.since_turn = list(marks.values()), list(self._notes), self._since_turn
            report.reported = None if usage == self._usage_sent else usage
            work = {name: value for name, value in self._work.items() if value != self._work_sent.get(name)}
            report.work, report.heard = Work(**work) if work else None, self.heard  # type: ignore[arg-type]
            try:
                self._take(await self._control.report(self.grant.harness_key, report))
                marks, self._usage_sent = {}, usage
                self._work_sent |= work
                del self._notes[: len(report.notes)]
            except UnavailableError:
                return False
            except TideoverError as error:
                self._stop_signal.request(Stop(Outcome.STOPPED, Cause.STOPPED, f"Stopped: {error}."))
            finally:
                self.timeline.unsent = marks | self.timeline.unsent
                self._show()
            return True

    def _take(self, status: LeaseStatus) -> None:
        self.status = status
        if status.ended is not None:
            self._stop_signal.request(status.ended)
        elif status.stop_asked == "write_up" and self.writes_up:
            self.write_up_asked.set()
        elif status.stop_asked is not None:
            self._stop_signal.request(STOP_ASKED)
        if status.expires_at is not None:
            self._extend_to(self.grant.lease_seconds + round(status.expires_at - self.grant.expires_at, 3))
        self._listener.deadline_moved(self.deadline.left())
        if self.heard is not None:
            self.heard += len(status.messages)
        self.on_status(status)

    def _extend_to(self, seconds: float) -> None:
        if seconds > self.seconds:
            for deadline in (self.deadline, self.loop_end):
                deadline.move(seconds - self.seconds)
            self.seconds = seconds
            for callback in self.on_extended:
                callback()

    def _show(self) -> None:
        attempts = self.status.attempts
        closed = [attempt for attempt in attempts if not attempt.open and attempt.id not in self._attempts_shown]
        turn_is_in = bool(closed) and closed[-1] is attempts[-1] and closed[-1].cause is None
        theirs = [mark for mark in self.status.marks if mark.id not in self._marks_shown]
        latest = math.inf if turn_is_in or self._finishing else max((each.started_at for each in closed), default=0)
        news: list[Booking | Mark] = [*closed, *theirs, *self.timeline.take_unshown(hold_tools_after=latest)]
        self._attempts_shown = {attempt.id for attempt in attempts if not attempt.open}
        self._marks_shown |= {mark.id for mark in theirs}
        self.answered |= any(attempt.cause is None for attempt in closed)
        for item in sorted(news, key=lambda item: item.started_at):
            self._listener.mark(item) if isinstance(item, Mark) else self._listener.attempt(item)
        self._since_turn = _first_turn_to_follow(attempts, closed) or self._since_turn


def clock_skew(granted_at: float, took: float) -> float:
    """How far the proxy's clock is ahead of ours. If the two agree, it granted the lease while we were waiting."""
    ahead = granted_at - time.time()
    return ahead if ahead > 0 else min(ahead + took, 0)


def unexpected(error: BaseException) -> Stop:
    return Stop(Outcome.FAILED, Cause.AGENT_FAILED, f"tideover itself failed: {type(error).__name__}: {error}")


def _first_turn_to_follow(attempts: list[Booking], just_closed: list[Booking]) -> int | None:
    """Calls can overlap, so an earlier turn may have news to come, or may not be in the ledger yet."""
    if not attempts:
        return None
    latest = {attempt.turn: attempt for attempt in attempts}
    unfinished = [turn for turn, attempt in latest.items() if proxy_goes_on(attempt)]
    tagged = [attempt.turn for attempt in attempts if attempt.call]
    first = min([max(tagged or latest), *unfinished, *(attempt.turn for attempt in just_closed)])
    return max(first, max(latest) - _TURNS_FOLLOWED)
