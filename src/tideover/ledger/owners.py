"""Tells whether the harness of a run is still alive."""

import socket
from functools import cache
from pathlib import Path

import psutil

from tideover.budgets import PRESUMED_LOST, SAME_START


def this_process() -> str:
    process = psutil.Process()
    return f"{process.pid} {process.create_time()} {_machine()}"


def is_gone(owner: str, seen_at: float, now: float) -> bool:
    """On its own machine the process is looked up. Elsewhere, only its heartbeat can be."""
    match owner.split(" ", 2):
        case [pid, started, machine] if machine == _machine():
            try:
                process = psutil.Process(int(pid))
                same = abs(process.create_time() - float(started)) < SAME_START
                return not same or process.status() == psutil.STATUS_ZOMBIE
            except (psutil.Error, ValueError):
                return True
        case _:
            return now - seen_at > PRESUMED_LOST


@cache
def _machine() -> str:
    """Containers can share a host name, but not this."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else ''}"
