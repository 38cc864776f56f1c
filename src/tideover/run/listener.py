"""How a run reports its progress."""

import contextlib
from collections.abc import Sequence

from tideover.lease_messages import Grant
from tideover.records import Booking, Mark, RunRecord, RunSummary


class ProgressListener:
    """Receives progress callbacks. The defaults do nothing. They are called on the event loop, so none may block."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def began(self, grant: Grant, about: str = "") -> None:
        """``about`` says who works, until when, and what it may do."""

    def started(self, run_id: str) -> None:
        """The agent is at work, or the run is waiting for it. It may be called again."""

    def deadline_moved(self, seconds_left: float) -> None: ...

    def attempt(self, booking: Booking) -> None:
        """Called once for each attempt, when it is over."""

    def mark(self, mark: Mark) -> None:
        """Called when a mark begins. The same object later gets its real ``ended_at``."""

    def flush(self) -> None:
        """Write out what was said so far, so that it comes before a command's own output."""

    def paused(self) -> contextlib.AbstractContextManager[object]:
        """Print nothing inside this block, because a command is drawing the screen."""
        return contextlib.nullcontext()

    def note_children(self, children: Sequence[RunSummary]) -> None:
        """The runs of a batch's tasks, for its ending."""

    def ended(self, record: RunRecord) -> None: ...
