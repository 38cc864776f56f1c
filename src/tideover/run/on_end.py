"""``--on-end``: the user's command, which hears of every ending."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tideover.budgets import SECOND, format_duration
from tideover.deadline import Deadline, race
from tideover.process.supervised import SupervisedProcess
from tideover.records import RunRecord
from tideover.run import output
from tideover.run.stop_signal import StopSignal

TIME_LIMIT = 30 * SECOND


async def notify(
    command: str, record: RunRecord, directory: Path, stop_signal: StopSignal, warn: Callable[[str], None]
) -> None:
    """The record goes to the command's standard input, and nothing of it into the command's text.

    What the command prints goes to standard error, since standard output is for the answer. A signal ends it.
    """
    shell = ["/bin/sh", "-c", 'exec /bin/sh -c "$0" >&2', command]
    folder = directory if directory.is_dir() else Path("/")
    try:
        with tempfile.TemporaryFile() as file:
            file.write(output.as_json(record))
            file.seek(0)
            process = await SupervisedProcess.start(
                shell, dict(os.environ), folder, time.time() + TIME_LIMIT, piped=False, stdin=file.fileno()
            )
    except OSError as error:
        warn(f"warning: the --on-end command could not be started: {error.strerror}")
        return
    limit = Deadline(TIME_LIMIT)
    try:
        status = await race(process.process.wait(), limit.wait(), stop_signal.next_signal())
    finally:
        await process.end()
    if status is None:
        why = "by a signal" if limit.left() > 0 else f"after {format_duration(TIME_LIMIT)}"
        warn(f"warning: the --on-end command was ended {why}")
    elif status:
        warn(f"warning: the --on-end command exited with status {status}")
