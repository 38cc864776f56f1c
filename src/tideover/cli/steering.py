"""The commands for a run that is going on in another terminal, or on another machine."""

import signal
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from tideover.budgets import MILLISECOND, SECOND, format_duration, parse_duration
from tideover.cli import options
from tideover.cli.looping import run_loop
from tideover.cli.options import AsJson, ProxyUrl
from tideover.errors import TideoverError, UnavailableError

if TYPE_CHECKING:
    from tideover.leases.steering import Steering
    from tideover.records import RunSummary

T = TypeVar("T")
RunId = Annotated[str, Argument(metavar="RUN", help="The run's id, or its first characters.")]

_ENDS_WITHIN = 10 * SECOND
_POLL = 100 * MILLISECOND
_WRITE_UP = ("run", "batch")


def watch(
    run_id: Annotated[
        str | None, Argument(metavar="[RUN]", help="An id or its start. By default, the latest that is running.")
    ] = None,
    as_json: AsJson = False,
    proxy: ProxyUrl = None,
) -> None:
    """Show a run's progress from its start until it ends, and exit with its status.

    Ctrl-C ends the watch and leaves the run alone.

    \b
    Example:
      tideover watch 3fa9
    """
    from tideover.report import following
    from tideover.report.progress import Progress
    from tideover.verdicts import exit_status

    with Progress() as progress:
        try:
            record = with_runs(proxy, lambda runs: following.follow(runs, run_id, progress))
        except KeyboardInterrupt:
            print("Stopped watching. The run is left alone.", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT) from None
        progress.ended(record)
        options.print_json(record) if as_json else progress.answer(record)
    raise typer.Exit(exit_status(record.outcome, None) if record.exit_status is None else record.exit_status)


def extend(
    run_id: RunId,
    duration: Annotated[str, Argument(metavar="DURATION", help="The time to add, such as 30m or 1h.")],
    proxy: ProxyUrl = None,
) -> None:
    """Give a running run more time.

    \b
    Example:
      tideover extend 3fa9 1h
    """
    from tideover.leases.steering import Extension
    from tideover.report.words import clock_time

    seconds = parse_duration(duration, "DURATION")
    run = with_runs(proxy, lambda runs: runs.order(run_id, Extension(seconds)))
    left = format_duration(round(run.lease_seconds - run.elapsed_seconds))
    print(f"Run {run.id} now has {left} left, until {clock_time(run.started_at + run.lease_seconds)}.")


def tell(
    run_id: RunId,
    text: Annotated[str, Argument(metavar="TEXT", help="What to say, in 8 KiB at most. - reads standard input.")],
    proxy: ProxyUrl = None,
) -> None:
    """Say something to the agent of a running run. The deadline stays.

    The model gets it with its next tool result, or else as its next prompt.

    \b
    Example:
      tideover tell 3fa9 "Leave the old API in place."
    """
    from tideover.leases.steering import MAX_MESSAGE, Message, check_message
    from tideover.ledger.secrets import storable

    if text == "-":
        text = _read_input(2 * MAX_MESSAGE)  # there may be a BOM and a CR to each line, which do not count
    check_message(text)
    run = with_runs(proxy, lambda runs: runs.order(run_id, Message(storable(text, []))))
    print(f"Run {run.id} will pass it on, with the next tool result or as the next prompt.")


def stop(
    run_id: RunId,
    now: Annotated[bool, Option("--now", help="Do not ask the agent for a write-up.")] = False,
    proxy: ProxyUrl = None,
) -> None:
    """Stop a running run. Its work is kept, and the agent writes up what it has done.

    \b
    Example:
      tideover stop 3fa9
    """
    import asyncio
    import contextlib

    from tideover.leases.steering import StopRequest

    async def ask(runs: "Steering") -> "RunSummary":
        run = await runs.order(run_id, StopRequest(now))
        # With no write-up the end is seconds away. Waiting for it lets a script resume the run straight after.
        with contextlib.suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_ENDS_WITHIN):
                while run.outcome == "running" and (now or run.kind not in _WRITE_UP):
                    await asyncio.sleep(_POLL)
                    run = (await runs.details(run.id, run.started_at + run.elapsed_seconds)).run
        return run

    run = with_runs(proxy, ask)
    if run.outcome == "running":
        when = "" if now or run.kind not in _WRITE_UP else " after a write-up"
        command = f"tideover watch {run.id}" + (f" --proxy {proxy}" if proxy else "")
        print(f"Run {run.id} is asked to stop{when}. `{command}` waits for its end.")
    else:
        print(f"Run {run.id} has ended ({run.outcome}).")


def _read_input(most: int) -> str:
    """Standard input. If that has more than ``most`` bytes, then about as many, however it goes on."""
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type the message, and end it with Ctrl-D.", file=sys.stderr)
    data = sys.stdin.buffer.read(most + 1)
    if len(data) > most:
        return data.decode(errors="replace")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        raise TideoverError("the message on standard input is not UTF-8 text; save it as UTF-8") from None


def with_runs(proxy: str | None, work: Callable[["Steering"], Awaitable[T]]) -> T:
    from tideover.leases import steering

    async def connected() -> T:
        async with steering.connect(proxy) as runs:
            return await work(runs)

    return run_loop(connected())
