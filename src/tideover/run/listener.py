"""How a run reports its progress."""

import contextlib

from tideover.records import Booking, Grant, Mark, RunRecord


class ProgressListener:
    """Receives progress callbacks. The defaults do nothing. They are called on the event loop, so none may block."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def began(self, grant: Grant, about: str = "") -> None:
        """``about`` says what the agent may do."""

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

    def ended(self, record: RunRecord) -> None: ...
