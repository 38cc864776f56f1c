"""Tells whether the harness of a run is still alive. An owner is written as ``PID BIRTH MACHINE``."""

import os
import socket
from functools import cache
from pathlib import Path

import psutil

from tideover.budgets import PRESUMED_LOST, SAME_START

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_START_TICKS = 19  # the place of starttime in /proc/PID/stat, counted from the field after the command's name


def this_process() -> str:
    return f"{os.getpid()} {_birth(psutil.Process())} {_machine()}"


def is_gone(owner: str, seen_at: float, now: float) -> bool:
    """On its own machine the process is looked up. Elsewhere, only its heartbeat can be.

    In another container of this host it is gone for certain if it has not been heard since the host started.
    """
    if not is_here(owner):
        return now - seen_at > PRESUMED_LOST or (is_on_this_host(owner) and seen_at < psutil.boot_time())
    pid, birth, _ = owner.split(" ", 2)
    try:
        process = psutil.Process(int(pid))
        same = birth == _birth(process) if "@" in birth else abs(process.create_time() - float(birth)) < SAME_START
        return not same or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError, ValueError):
        return True


def is_here(owner: str) -> bool:
    return owner.split(" ", 2)[2:] == [_machine()]


def is_on_this_host(owner: str) -> bool:
    """True also in another PID namespace, as after a container's restart."""
    return owner.split(" ", 2)[-1].rpartition("/")[0] == socket.gethostname()


def same_machine(one: str, other: str) -> bool:
    return one.split(" ", 2)[2:] == other.split(" ", 2)[2:]


def _birth(process: psutil.Process) -> str:
    """What tells a process from a later one with the same id.

    On Linux, a start time in Unix time moves whenever the clock is set. So there it is the ticks since this boot.
    """
    if not _BOOT_ID.exists():
        return str(process.create_time())
    fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    return f"{int(fields[_START_TICKS])}@{_BOOT_ID.read_text().strip()}"


@cache
def _machine() -> str:
    """Containers can share a host name, but not a PID namespace."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else ''}"
