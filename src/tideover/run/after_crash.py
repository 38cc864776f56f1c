"""Finishes a run whose tideover was killed, or had no time to save all. ``process.crash_cleanup`` starts this."""

import asyncio
import contextlib
import os
import sys

from filelock import unlock_descriptor

from tideover import config
from tideover.budgets import LEDGER_RETRY
from tideover.deadline import Deadline
from tideover.errors import TideoverError, UnavailableError
from tideover.records import LOST, Ending, RunRecord
from tideover.run.connection import control_only
from tideover.run.finish import MAX_SAVE, Closing, Finisher, discard, finish
from tideover.run.listener import ProgressListener
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store, parse


async def clean_up(closing: Closing) -> None:
    try:
        store = Store.load(closing.run_id)
    except TideoverError:
        store = None  # the ending can still be booked
    if (grant := closing.grant) is None:
        if store is not None:
            await discard(store, is_new=closing.is_new)
        return

    for child in closing.children:  # its own clean-up holds it
        with contextlib.suppress(TideoverError, OSError):
            os.close(await Store.load(child).lock(lambda _: None))

    async def book(ending: Ending) -> RunRecord:
        while True:
            try:
                # Booking needs nothing of the config file, which may be gone.
                async with control_only(config.parse({}), closing.proxy) as control:
                    return await control.finish(grant.harness_key, ending)
            except UnavailableError:
                await asyncio.sleep(LEDGER_RETRY)

    async def let_go(_: bool) -> None:
        if closing.lock is not None:
            unlock_descriptor(closing.lock)  # --on-end may resume the run

    finisher = Finisher(
        deadline=Deadline(2 * MAX_SAVE),
        stop_signal=StopSignal(),
        listener=ProgressListener(),
        end_processes=lambda _: asyncio.sleep(0),  # the reapers have ended them
        book=book,
        let_go=let_go,
    )
    await finish(closing, store, (store and store.state.ending) or closing.ending or Ending.of(LOST), finisher)


if __name__ == "__main__":
    details = parse(sys.stdin.buffer.read(), Closing)
    if details.lock is not None:
        os.set_inheritable(details.lock, False)
    asyncio.run(clean_up(details))
