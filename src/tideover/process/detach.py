"""Frees a run from its terminal."""

import contextlib
import errno
import io
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from tideover.process.reaper import shell_status

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_READ_SIZE = 65536
_STOPS = (signal.SIGINT, signal.SIGTERM)


def detach() -> Callable[[str], None]:
    """Go on in the background. This forks, so no thread or event loop may exist yet, and only the child returns.

    The parent shows the child's standard error until the child calls the returned function with the run's id. It then
    prints that id and exits with 0. If the child exits first, the parent exits with its status.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    inherited = [number for number in map(int, os.listdir("/dev/fd")) if number > _STDERR and _is_inherited(number)]  # noqa: PTH208
    (errors, errors_in), (answer, answer_in) = os.pipe(), os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until the parent can pass them on
    if child := os.fork():
        os.close(errors_in)
        os.close(answer_in)
        _wait_for(child, errors, answer)
    os.setsid()
    _to_null(_STDIN, _STDOUT)
    os.dup2(errors_in, _STDERR)
    for descriptor in (errors, errors_in, answer):
        os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    waiting = [answer_in]

    def started(run_id: str) -> None:
        if waiting:
            with contextlib.suppress(OSError):
                sys.stderr.flush()
            _to_null(_STDERR, *inherited)
            _write(answer_in, f"{run_id}\n".encode())
            os.close(waiting.pop())

    return started


def outlive_terminal() -> None:
    """Go on when the terminal closes, and drop what is written to it from then on."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # children would inherit SIG_IGN
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__") and stream.isatty():
            stream.flush()
            buffer = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))


class _Terminal(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)


def _wait_for(child: int, errors: int, answer: int) -> NoReturn:
    stopped = False

    def pass_on(number: int, _: object) -> None:
        nonlocal stopped
        stopped = True
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    # Standard error is read first, so that all of it is shown before the answer counts.
    while errors in select.select([errors, answer], [], [])[0] and (said := os.read(errors, _READ_SIZE)):
        _write(_STDERR, said)
    run_id = os.read(answer, _READ_SIZE)
    _write(_STDOUT, run_id)
    status = 0 if run_id and not stopped else shell_status(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(status)  # the callers' clean-up is the child's to do


def _write(descriptor: int, data: bytes) -> None:
    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # the one that listed them
        return False


def _to_null(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(null, descriptor)
    os.close(null)
