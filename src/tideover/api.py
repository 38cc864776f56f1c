"""The Python interface."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from types import TracebackType
from typing import TypedDict, Unpack

import uvloop

from tideover.budgets import LEDGER_WAIT
from tideover.config import Config, absolute, chosen_file, load
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest, Report
from tideover.records import Delivery, Ending, RunRecord, Stop
from tideover.run.agent_run import run_agent
from tideover.run.asking import deadline_of, make_request
from tideover.run.lifecycle import CANCELLED, Run, new_run
from tideover.run.listener import ProgressListener
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StoppedError, StopSignal
from tideover.run.store import Store
from tideover.verdicts import Cause, Outcome

_RAISED = Stop(Outcome.FAILED, Cause.AGENT_FAILED, "The caller's block raised an exception.")
_TEXT_OPTIONS = ("agent", "model", "thinking", "until", "on_end", "deadline", "setup", "base", "branch")


class LeaseOptions(TypedDict, total=False):
    """The command line's lease options. ``lease`` is a duration such as ``"45m"``, and ``max_cost`` is in dollars."""

    lease: str | timedelta | None
    max_turns: int | None
    max_cost: float | None
    delivery: Delivery | None
    fallbacks: Sequence[str]
    config: str | os.PathLike[str] | None
    proxy_url: str | None


class RunOptions(LeaseOptions, total=False):
    agent: str | None
    model: str | None
    directory: str | os.PathLike[str]
    thinking: str | None
    follow_ups: Sequence[str]
    until: str | None
    worktree: bool
    output: str | os.PathLike[str] | None
    on_end: str | None
    deadline: str | None
    fallback_agents: Sequence[str]
    extra_usage: bool
    allow_write: Sequence[str | os.PathLike[str]]
    may_change: Sequence[str]
    setup: str | None
    base: str | None
    branch: str | None


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where to point an SDK. ``url`` has no ``/v1``, and ``token`` is the API key."""

    id: str
    url: str
    token: str = field(repr=False)


def run(prompt: str, **options: Unpack[RunOptions]) -> RunRecord:
    """Run an agent on ``prompt`` under a lease, and return the record, whatever the outcome.

    Raises ``TideoverError`` for wrong usage or configuration, before anything is started.
    """
    return uvloop.run(arun(prompt, **options))


async def arun(prompt: str, **options: Unpack[RunOptions]) -> RunRecord:
    """``run`` for asyncio. If it is cancelled, it saves the work and ends its processes first."""
    config, request = _terms(options, RunOptions)
    output = options.get("output")
    ends_at = deadline_of(options.get("deadline"), options.get("lease"))
    spec = RunSpec(
        prompts=[prompt, *_several(options.get("follow_ups", ()))],
        agent=options.get("agent"),
        model=options.get("model"),
        directory=str(absolute(options.get("directory", "."))),
        thinking=options.get("thinking"),
        until=options.get("until"),
        worktree=bool(options.get("worktree")),
        output=None if output is None else str(absolute(output)),
        on_end=options.get("on_end"),
        proxy=options.get("proxy_url"),
        config=chosen_file(options.get("config")),
        fallback_agents=_several(options.get("fallback_agents", ())),
        extra_usage=bool(options.get("extra_usage")),
        allow_write=_several(options.get("allow_write", ())),
        may_change=_several(options.get("may_change", ())),
        setup=options.get("setup"),
        base=options.get("base"),
        branch=options.get("branch"),
    )
    stop_signal = StopSignal()
    task = asyncio.create_task(run_agent(Store.new(spec), request, config, stop_signal, _Warnings(), ends_at=ends_at))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        stop_signal.request(CANCELLED)
        with contextlib.suppress(StoppedError):
            await task
        raise


def proxy(provider: str | None = None, **options: Unpack[LeaseOptions]) -> "_Lease":
    """Serve a lease on loopback for the length of a block, and give its ``Endpoint``.

    Under ``async with``, the proxy runs on the caller's event loop. Under ``with``, it runs on a thread of its own.
    """
    return _Lease(lambda: _serve(provider, options))


@contextlib.asynccontextmanager
async def _serve(provider: str | None, options: LeaseOptions) -> AsyncIterator[Endpoint]:
    config, request = _terms(options, LeaseOptions)
    request.kind, request.provider, request.title = "exec", provider, "tideover.proxy"
    async with new_run(
        Store.new(RunSpec(directory=None, proxy=options.get("proxy_url"))), config, StopSignal(), ProgressListener()
    ) as run:
        await run.connect()
        await run.open(request)
        try:
            yield Endpoint(run.lease.grant.id, run.connection.url, run.lease.grant.token)
        except BaseException as error:
            run.ending = await _ending(run, error.args[0] if isinstance(error, _BlockRaisedError) else error)
            raise
        run.ending = await _ending(run, None)


async def _ending(run: Run, error: BaseException | None) -> Ending:
    """Judge a block as ``exec`` judges a command. ``error`` is what the block raised."""
    if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
        return Ending.of(CANCELLED)
    await run.lease.tell(Report(), LEDGER_WAIT)  # to learn of a call that was refused a moment ago
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        stop = run.stop_signal.reason or run.lease.cap_reached
        return Ending(outcome=Outcome.COMPLETED) if stop is None else Ending.of(stop)
    return Ending.of(run.stop_signal.reason or run.lease.status.refusal or _RAISED)


class _Lease(contextlib.AsyncContextDecorator):
    """An asynchronous context manager that ``with`` can enter too."""

    def __init__(self, make: Callable[[], contextlib.AbstractAsyncContextManager[Endpoint]]) -> None:
        self._make = make
        self._served = make()
        self._threaded = _on_a_thread(self._served)

    def _recreate_cm(self) -> "_Lease":
        """As a decorator, it opens a new lease for each call."""
        return _Lease(self._make)

    async def __aenter__(self) -> Endpoint:
        return await self._served.__aenter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._served.__aexit__(kind, error, traceback)

    def __enter__(self) -> Endpoint:
        return self._threaded.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._threaded.__exit__(kind, error, traceback)


@contextlib.contextmanager
def _on_a_thread(served: contextlib.AbstractAsyncContextManager[Endpoint]) -> Iterator[Endpoint]:
    opened = concurrent.futures.Future[Endpoint]()
    left = concurrent.futures.Future[None]()
    closed = concurrent.futures.Future[None]()

    async def serve() -> None:
        try:
            with contextlib.suppress(_BlockRaisedError):
                async with served as endpoint:
                    opened.set_result(endpoint)
                    await asyncio.wrap_future(left)
        except BaseException as error:
            (closed if opened.done() else opened).set_exception(error)
        else:
            closed.set_result(None)

    thread = threading.Thread(target=lambda: uvloop.run(serve()), name="tideover.proxy", daemon=True)
    thread.start()
    try:
        yield opened.result()
    except BaseException as error:
        left.set_exception(_BlockRaisedError(error))
        raise
    else:
        left.set_result(None)
    finally:
        thread.join()
    closed.result()


class _BlockRaisedError(Exception):
    """Tells the proxy's thread what the caller's block has raised. That exception is raised only in its own thread."""


class _Warnings(ProgressListener):
    """A program gets no progress, but its log gets the warnings."""

    def warn(self, text: str) -> None:
        logging.getLogger("tideover").warning("%s", text)


def _terms(options: LeaseOptions, known: type) -> tuple[Config, LeaseRequest]:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    for name, value in options.items():
        if name in _TEXT_OPTIONS and not isinstance(value, str | None):
            raise TideoverError(f"{name} must be a string, as on the command line, not a {type(value).__name__}")
    config, lease = load(options.get("config")), options.get("lease")
    return config, make_request(
        config,
        lease=f"{lease.total_seconds():f}s" if isinstance(lease, timedelta) else lease,
        max_turns=options.get("max_turns"),
        max_cost=options.get("max_cost"),
        delivery=options.get("delivery"),
        fallbacks=_several(options.get("fallbacks", ())),
    )


def _several(texts: Sequence[str | os.PathLike[str]] | None) -> list[str]:
    """A string is a sequence too, but nobody means its letters."""
    return [os.fspath(each) for each in ([texts] if isinstance(texts, str | os.PathLike) else texts or ())]
