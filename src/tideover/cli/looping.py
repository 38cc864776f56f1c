"""Runs a command's async work."""

import gc
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from tideover.cli.options import print_json
from tideover.report import stderr

if TYPE_CHECKING:
    from tideover.ledger.database import Database
    from tideover.records import RunRecord
    from tideover.report.progress import Progress
    from tideover.run.stop_signal import StopSignal

T = TypeVar("T")


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    import uvloop

    gc.freeze()
    gc.enable()
    return uvloop.run(work)


def with_ledger(work: Callable[["Database"], Awaitable[T]]) -> T:
    from tideover.ledger.database import open_ledger

    async def opened() -> T:
        async with open_ledger() as database:
            return await work(database)

    return run_loop(opened())


def with_signals(work: Callable[["StopSignal"], Awaitable[T]]) -> T:
    """Do the work on an event loop, where a signal asks it to stop."""
    from tideover.run.stop_signal import StoppedError, StopSignal
    from tideover.verdicts import Outcome, exit_status

    stop_signal = StopSignal()

    async def main() -> T:
        with stop_signal.on_signals():
            return await work(stop_signal)

    try:
        return run_loop(main())
    except StoppedError:
        raise typer.Exit(exit_status(Outcome.STOPPED, stop_signal.signal)) from None


def attend(work: Callable[["StopSignal", "Progress"], Awaitable["RunRecord"]], *, as_json: bool, detach: bool) -> None:
    """See a run to its end, whatever becomes of the terminal. Print its answer, and exit with its status."""
    from tideover.records import status_of

    with unattended_progress(detach) as progress:
        record = with_signals(lambda stop_signal: work(stop_signal, progress))
        print_json(record) if as_json else progress.answer(record)
    raise typer.Exit(status_of(record))


def unattended_progress(detach: bool) -> "Progress":
    """With ``detach``, only a process in the background returns from this."""
    from tideover.process import detach as detaching
    from tideover.report.progress import Progress

    class Detached(Progress):
        def started(self, run_id: str) -> None:
            if waiting:
                self.flush()
                waiting.pop()(run_id)

    detaching.outlive_terminal()
    if not detach:
        return Progress()
    stderr.writer().drain()
    waiting = [detaching.detach()]
    stderr.install_anew()
    return Detached()
