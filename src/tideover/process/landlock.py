"""Linux's Landlock, for the rights that write.

The kernel is called through ctypes. The libraries for it build a ruleset and apply it in one step, so the reaper would
have to import them at each launch. Here tideover builds the ruleset, and the reaper only gets its descriptor.
"""

import contextlib
import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tideover.process.reaper import restrict, syscall

WITH_RENAMES, WITH_TRUNCATION = 2, 3
"""Versions of Landlock, from Linux 5.19 and 6.2. The first version refuses every move from one folder to another."""

_CREATE_RULESET, _ADD_RULE = 444, 445
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def version() -> int:
    return syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)


def works() -> bool:
    """Whether a write is really refused. A ruleset binds only the thread that takes it, so a spare thread tries."""

    def refused() -> bool:
        with ruleset([]) as nothing:
            restrict(nothing)
        return not _can_open_null()

    with contextlib.suppress(OSError), ThreadPoolExecutor(1) as spare:
        return version() >= WITH_RENAMES and spare.submit(refused).result()
    return False


@contextlib.contextmanager
def ruleset(paths: Iterable[Path]) -> Iterator[int]:
    """The descriptor of a ruleset that allows writes to these files, and below these folders, and nowhere else."""
    if sys.platform != "linux":
        raise NotImplementedError
    for_files = _WRITE_FILE | (_TRUNCATE if version() >= WITH_TRUNCATION else 0)
    for_folders = for_files | _REMOVE_AND_MAKE | _REFER
    handled = ctypes.c_uint64(for_folders)
    made = syscall(_CREATE_RULESET, ctypes.addressof(handled), ctypes.sizeof(handled), 0)
    try:
        for path in paths:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # it may be gone by now
                opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                stack.callback(os.close, opened)
                rights = for_folders if stat.S_ISDIR(os.fstat(opened).st_mode) else for_files
                rule = ctypes.create_string_buffer(struct.pack("=Qi", rights, opened))
                syscall(_ADD_RULE, made, _PATH_BENEATH, ctypes.addressof(rule), 0)
        yield made
    finally:
        os.close(made)


def _can_open_null() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_WRONLY))
    except PermissionError:
        return False
    return True
