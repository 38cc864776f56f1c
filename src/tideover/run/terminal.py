"""Shares the terminal with a command under ``exec``."""

import asyncio
import contextlib
import os
import signal
import termios
from collections.abc import Iterator

from tideover.budgets import PROGRESS_REFRESH
from tideover.run.listener import ProgressListener
from tideover.run.stop_signal import StopSignal

_STDIN, _STDERR = 0, 2
_LOCAL_MODES = 3


@contextlib.contextmanager
def lent(stop_signal: StopSignal) -> Iterator[None]:
    """Leave Ctrl-C to the command, and undo its terminal modes, which it cannot do if it is killed."""
    if not _in_foreground():
        yield
        return
    stop_signal.ignored.add(signal.SIGINT)
    modes = termios.tcgetattr(_STDIN)
    try:
        yield
    finally:
        stop_signal.ignored.discard(signal.SIGINT)
        if _in_foreground():
            termios.tcsetattr(_STDIN, termios.TCSANOW, modes)


async def stay_off_the_screen(listener: ProgressListener) -> None:
    """Pause our lines whenever a program draws the screen, as an agent that a script starts may. Never returns."""
    if not os.isatty(_STDERR):
        await asyncio.Event().wait()
    while True:
        drawn = _is_drawn_on()
        with listener.paused() if drawn else contextlib.nullcontext():
            while _is_drawn_on() == drawn:
                await asyncio.sleep(PROGRESS_REFRESH)


def _is_drawn_on() -> bool:
    """A program that draws the screen takes the terminal out of line mode."""
    try:
        return not termios.tcgetattr(_STDERR)[_LOCAL_MODES] & termios.ICANON
    except termios.error:
        return False


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:
        return False
