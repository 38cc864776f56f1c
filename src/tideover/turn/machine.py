"""The state machine of one turn. The package's header has its theory and its diagram.

The methods stand in the order of a call's life: wait, start an attempt, read it, watch its silence, end it.
"""

import math
import random
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto

import msgspec

from tideover.budgets import CAP_CHECK, LIVE_GATHER, SECOND_LOOK
from tideover.providers.prices import Bill
from tideover.records import SPENT, Booking, Stop, Usage
from tideover.turn import commands, events, ladder
from tideover.turn.attempt import OpenAttempt, tokens_in
from tideover.turn.client import Client
from tideover.turn.commands import Command
from tideover.turn.events import Event
from tideover.turn.hedging import Hedging
from tideover.turn.memory import Memory
from tideover.turn.outages import Caller
from tideover.turn.terms import Terms
from tideover.verdicts import PERMANENT, Cause, Sign, Verdict

_CLIENT_GONE = Verdict(Cause.CLIENT_GONE, "the client left")
_LEASE_ENDED = Verdict(Cause.LEASE_SPENT, "the lease ended")
_SUPERSEDED = Verdict(Cause.SUPERSEDED, "the other attempt of this turn went on")


class Phase(Enum):
    WAITING = auto()
    HOLDING = auto()
    COMMITTED = auto()
    DONE = auto()


def may_replay(client: Client, attempt: OpenAttempt) -> bool:
    """Whether another attempt may take this one's place. If not, the point of no return is passed."""
    return not client.has_provider_bytes and attempt.effect is None


class Turn:
    """Call ``handle`` with each event, and with ``TimerFired`` at ``wake_at``. Times are on one monotonic clock."""

    def __init__(
        self,
        terms: Terms,
        memory: Memory,
        *,
        now: float,
        ends_at: float,
        history: Sequence[Booking] = (),
        jitter: Callable[[], float] = random.random,
    ) -> None:
        """``now`` is when the request had arrived. ``history`` has earlier attempts, if the turn is issued again."""
        self._terms = terms
        self._lease = memory.of_lease(terms.run_id)
        self._callers = {n: Caller(memory.outages, target.key, terms.run_id) for n, target in terms.targets.items()}
        self._hedging = Hedging(terms, self._lease)
        self._jitter = jitter
        self._commands: list[Command] = []
        self._client = Client(terms, memory, self._commands.append, now)
        self._now, self._ends_at = now, ends_at
        self._failed = [booking for booking in history if booking.cause is not Cause.SUPERSEDED]
        self._started = len(history)
        self._open: dict[int, OpenAttempt] = {}
        self._follows_cut = self._lease.cut_live
        self._live = terms.live and not self._follows_cut
        self._target = 0
        self._start_at = math.inf
        """When to try to start the next attempt or hedge, at the earliest."""
        self._reserving = False
        self._second_look_at: float | None = None
        self._is_routine = False
        """The event in hand only carried more of an answer, so no clock of an attempt is due any sooner."""
        self.wake_at = math.inf
        """When ``TimerFired`` is due. It may be early, which does no harm."""

    @property
    def phase(self) -> Phase:
        if self._client.finished:
            return Phase.DONE
        if not self._open:
            return Phase.WAITING
        return Phase.HOLDING if all(may_replay(self._client, each) for each in self._open.values()) else Phase.COMMITTED

    @property
    def held(self) -> int:
        """The bytes of responses that this turn keeps in memory."""
        held = self._client.backlog
        for attempt in self._open.values():
            held += attempt.size
        return held

    @property
    def wants_data(self) -> bool:
        """False while the client is behind. The driver then stops reading the provider."""
        return not self._client.is_behind

    def handle(self, event: Event, now: float) -> list[Command]:
        self._now, self._is_routine = now, False
        match event:
            case events.DataReceived() | events.HeadersReceived() | events.ResponseEnded():
                if attempt := self._open.get(event.attempt):
                    self._read(attempt, event)
            case events.DataSent():
                self._client_took(event.size)
            case events.TimerFired():
                self._check_clocks()
            case events.RequestReceived():
                self._begin()
            case events.CostReserved():
                self._reserved(event.result)
            case events.Interrupted():
                self._interrupt(event.why)
            case events.ClientLeft():
                self._client.finished = True
                self._interrupt(_CLIENT_GONE)
            case events.LeaseExtended():
                self._ends_at = event.ends_at
            case events.HeartbeatDue():
                self._commands += [commands.RefreshAttempt(a.booking(now), a.bill()) for a in self._open.values()]
        if self._client.finished:
            for caller in self._callers.values():
                caller.leave()
            self.wake_at = self._client.due_at
        elif self._is_routine:
            self.wake_at = min(self.wake_at, self._client.due_at)
        else:
            provider_at = (self._second_look_at or self._silence_due_at()) if self._open else self._start_at
            self.wake_at = min(provider_at, self._client.due_at, self._ends_at)
        issued = self._commands.copy()
        self._commands.clear()
        return issued

    # Waiting for an attempt.

    def _begin(self) -> None:
        if self._client.repeat_failure(self._now):
            self._commands.append(commands.RefundTurn())
            return
        # If the turn was issued again, its harness has done the waiting.
        step = self._decide() if self._failed else None
        target = step.target if isinstance(step, ladder.Retry) else 0
        stated = max(self._lease.not_before.get(self._terms.targets[target].key, 0) - self._now, 0)
        self._wait(ladder.Retry(stated, target, stated))

    def _wait(self, step: ladder.Retry) -> None:
        if self._callers[step.target].is_down:
            tried = {booking.target for booking in self._failed}
            spares = (number for number, caller in self._callers.items() if number not in tried and not caller.is_down)
            if (spare := next(spares, None)) is not None:
                step = ladder.Retry(0, spare)
        self._queue(step)
        self._try_to_start()

    def _queue(self, step: ladder.Retry) -> None:
        if step.target != self._target:
            self._callers[self._target].leave()
        self._target, self._start_at = step.target, self._now + step.wait
        self._callers[step.target].queue(self._start_at, self._now + step.floor)

    def _try_to_start(self) -> None:
        if (later := self._callers[self._target].ask(self._now, self._ends_at, self._jitter())) is not None:
            self._start_at = later
            return
        terms, target = self._terms, self._terms.targets[self._target]
        booking = Booking(
            id=uuid.uuid4().hex,
            run_id=terms.run_id,
            turn=terms.turn,
            number=self._started + 1,
            call=terms.tag,
            target=self._target,
            provider=target.destination.name,
            model=target.model,
            wire=terms.wire.name,
            started_at=terms.unix_time(self._now),
        )
        if terms.cost_capped:
            self._reserving, self._start_at = True, math.inf
            bill = Bill(target.destination, (), Usage(tokens_in(len(terms.body)), 0))
            self._commands.append(commands.ReserveCost(booking, bill, optional=bool(self._open)))
        else:
            self._start(booking)

    def _reserved(self, result: Booking | Stop | None) -> None:
        self._reserving = False
        if isinstance(result, Booking):
            self._start(msgspec.structs.replace(result, started_at=self._terms.unix_time(self._now)))
            return
        self._callers[self._target].did_not_send()
        if self._open:
            self._start_at = self._now + self._hedging.threshold(self._terms.targets[self._target])
        elif result is None:
            self._start_at = self._now + CAP_CHECK
        else:
            self._client.refuse(result, self._now)

    def _cancel_reservation(self) -> None:
        if self._reserving:
            self._reserving, self._start_at = False, self._now
            self._callers[self._target].did_not_send()
            self._commands.append(commands.CancelReservation())

    def _start(self, booking: Booking) -> None:
        terms, target = self._terms, self._terms.targets[booking.target]
        path, body = terms.path, terms.body
        if booking.target:
            path, body = terms.wire.with_model(path, body, target.model)
        idle = ladder.idle_bound(self._failed, target.upstream_idle(terms.budgets), target.progress_idle(terms.budgets))
        if self._open:
            self._live = False  # nobody knows yet whose bytes the client will get
        self._started, self._start_at = booking.number, self._now
        self._open[booking.number] = OpenAttempt(booking, target, terms, idle, self._now)
        self._commands.append(commands.StartAttempt(booking, target.destination, path, body))

    # Reading an attempt.

    def _read(self, attempt: OpenAttempt, event: events.AttemptEvent) -> None:
        now, progress_at, had_output = self._now, attempt.progress_at, attempt.output_at is not None
        real_events = attempt.meter.real_events
        was_alone = len(self._open) == 1 and not self._reserving
        match event:
            case events.DataReceived():
                attempt.take_data(event.chunk, now)
            case events.HeadersReceived():
                attempt.take_headers(event.status, event.headers, event.secrets, now)
                if not attempt.refused and not attempt.ended:
                    self._callers[attempt.target_number].accepted(now)
            case events.ResponseEnded():
                attempt.take_end(event.broken, now)
        if attempt.output_at is not None and not had_output:
            self._callers[attempt.target_number].answered(now)

        spoke = attempt.progress_at != progress_at and attempt.meter.failure is None
        if spoke and not was_alone and (self._reserving or attempt.number < max(self._open)):
            self._hedging.first_spoke(attempt)
            self._keep_only(attempt)
        elif attempt.whole or attempt.effect is not None:
            self._keep_only(attempt)
        if attempt.streamed and (attempt.whole or self._may_stream(attempt)):
            self._client.stream(attempt, now)

        if attempt.ended:
            self._end(attempt)
        elif had_output and attempt.awaits_model:
            self._is_routine = was_alone
            if now - progress_at < LIVE_GATHER or attempt.meter.real_events > real_events + 1:  # events come fast
                self._commands.append(commands.GatherEvents(attempt.number, self._live))

    def _may_stream(self, attempt: OpenAttempt) -> bool:
        """Whether events go out before the turn is whole. A refusal or an odd ending waits for its verdict."""
        failure = attempt.meter.failure
        undecided = failure is not None and (failure.cause in PERMANENT or failure.sign is Sign.ODD_USABLE)
        return self._live and attempt.output_at is not None and not undecided

    def _client_took(self, size: int) -> None:
        self._is_routine = not self._client.is_behind
        if self._client.is_behind:
            for attempt in self._open.values():
                attempt.restart_clocks(self._now)
        self._client.took(size, self._now)

    # Silence: keepalives, hedges and stalls.

    def _check_clocks(self) -> None:
        now, client = self._now, self._client
        if now >= self._ends_at and not client.finished:
            self._interrupt(SPENT)
        elif self._open:
            self._check_silence()
        elif now >= self._start_at and not client.finished:
            self._try_to_start()
        if now >= client.due_at:
            client.time_out(next((each.headers for each in self._open.values() if each.streamed), {}), now)
            if client.finished:
                self._interrupt(_CLIENT_GONE)

    def _silence_due_at(self) -> float:
        if self._client.is_behind:
            return math.inf  # the provider is not being read, so its silence means nothing
        return min(self._hedge_at(), *[attempt.due_at for attempt in self._open.values()])

    def _check_silence(self) -> None:
        """A silence is judged at a second look, since after this process was suspended its bytes may be waiting."""
        now = self._now
        if now < self._silence_due_at():
            self._second_look_at = None
        elif self._second_look_at is None:
            self._second_look_at = now + SECOND_LOOK
        elif now >= self._second_look_at:
            self._second_look_at = None
            if overdue := next((each for each in self._open.values() if now >= each.due_at), None):
                overdue.time_out(now)
                self._end(overdue)
            else:
                self._try_to_start()

    def _hedge_at(self) -> float:
        first, *others = self._open.values()
        if others or not may_replay(self._client, first):
            return math.inf
        return max(self._hedging.due_at(first), self._start_at)

    def _keep_only(self, attempt: OpenAttempt) -> None:
        self._cancel_reservation()
        if len(self._open) > 1:
            [other] = (each for each in self._open.values() if each is not attempt)
            other.leave(_SUPERSEDED, self._now)
            self._book(other)

    # The end of an attempt.

    def _end(self, attempt: OpenAttempt) -> None:
        self._cancel_reservation()
        verdict = attempt.verdict = self._final_verdict(attempt)
        if verdict is None or verdict.cause in PERMANENT:
            self._callers[attempt.target_number].answered(self._now)
        elif attempt.output_at is None:
            self._callers[attempt.target_number].failed(verdict, self._now)

        if verdict is None:
            self._keep_only(attempt)
            self._book(attempt)
            self._client.deliver(attempt, self._now)
        else:
            self._go_on_after(attempt, verdict)

    def _final_verdict(self, attempt: OpenAttempt) -> Verdict | None:
        """The attempt's own verdict, seen beside the attempts and turns before it."""
        verdict, target = attempt.verdict, attempt.target
        if verdict is None or ladder.passes_as_whole(self._failed, verdict, is_last=attempt.effect is not None):
            return None
        if attempt.effect is not None:
            return replace(verdict, sign=Sign.NO_REMEDY)
        has_answered, can_renew = (
            target.key in self._lease.answered,
            target.destination.relayed and attempt.status == 401,
        )
        doubtful = ladder.may_heal(verdict, has_answered=has_answered, can_renew=can_renew)
        return replace(verdict, sign=Sign.DOUBTFUL) if doubtful and may_replay(self._client, attempt) else verdict

    def _go_on_after(self, attempt: OpenAttempt, verdict: Verdict) -> None:
        client, now = self._client, self._now
        self._failed.append(attempt.booking(now))
        step = self._decide() if attempt.effect is None else ladder.after_effect(attempt.effect, verdict)
        if len(self._open) > 1:  # the other attempt goes on, and the ladder only plans the next hedge
            self._book(attempt)
            self._queue(ladder.Retry(math.inf, self._target) if isinstance(step, Stop) else step)
        elif isinstance(step, Stop):
            self._book(attempt, gave_up=step)
            is_refusal = verdict.cause in PERMANENT and verdict.error is not None
            if is_refusal and step.cause is verdict.cause and attempt.effect is None:
                client.pass_on_refusal(attempt, verdict, now)
            else:
                client.give_up(step, now)
        elif may_replay(client, attempt):
            self._book(attempt, wait=round(step.wait, 3))
            self._wait(step)
        else:
            self._book(attempt)
            self._lease.cut_live = True
            self._lease.not_before[attempt.target.key] = now + step.floor
            client.ask_to_retry(verdict, now)

    def _interrupt(self, why: Verdict | Stop) -> None:
        """End the turn from our side. An answer that is already whole is still delivered."""
        client, now = self._client, self._now
        self._cancel_reservation()
        for attempt in list(self._open.values()):
            attempt.leave(_LEASE_ENDED if isinstance(why, Stop) else why, now)
            if attempt.verdict is not None and attempt.effect is not None and isinstance(why, Verdict):
                attempt.verdict = replace(attempt.verdict, sign=Sign.NO_REMEDY)
                stop = ladder.after_effect(attempt.effect, attempt.verdict)
                self._book(attempt, gave_up=stop)
                client.give_up(stop, now)
                continue
            self._book(attempt)
            if attempt.verdict is None and not client.finished:
                client.deliver(attempt, now)
            self._lease.cut_live |= client.has_provider_bytes and not client.finished
        if isinstance(why, Stop):
            client.refuse(why, now)
        else:
            client.ask_to_retry(why, now)

    def _decide(self) -> ladder.Retry | Stop:
        return ladder.decide(
            self._failed,
            list(self._terms.targets),
            left=self._ends_at - self._now,
            budgets=self._terms.budgets,
            reached=self._lease.reached,
            jitter=self._jitter(),
        )

    def _book(self, attempt: OpenAttempt, *, wait: float | None = None, gave_up: Stop | None = None) -> None:
        """Every attempt ends here, once."""
        del self._open[attempt.number]
        self._lease.learn_from(attempt, follows_cut=self._follows_cut)
        booking = msgspec.structs.replace(
            attempt.booking(self._now), keepalives=self._client.keepalives, wait_seconds=wait, gave_up=gave_up
        )
        self._client.keepalives, self._second_look_at = 0, None
        self._commands.append(commands.EndAttempt(booking, attempt.bill()))
