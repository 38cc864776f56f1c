"""Why a file is not in a checkpoint, a commit or a patch, and how to tell the user."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from tideover.budgets import MIB

LARGE = 10 * MIB
LARGE_IN_ALL = 512 * MIB

IGNORED = "ignored"
WAS_IGNORED = "ignored by git, or your own settings, when the run began"
OVER_BUDGET = f"one checkpoint takes {LARGE_IN_ALL // MIB} MiB of large files"
TOO_LARGE = f"untracked and over {LARGE // MIB} MiB"
UNREADABLE = "could not be read"
NO_TIME = "there was no time"
NO_ROOM = "too large"
SLOW_FILTER = "a git filter was too slow"
LOST_FILTER = "its git filter, which may encrypt it, was removed"
SUBMODULE = "changes inside a submodule"
OTHER_REPOSITORY = "a clone or worktree of its own"
HISTORY = "the history of a repository in a subfolder, whose files are saved"
LINK_HOME = "a link to what your own checkout has"

_NAMES_SHOWN = 20


def notes(left_out: Mapping[str, str], of: str) -> list[str]:
    """``left_out`` has the reason for each path."""
    by_reason = defaultdict(list)
    for path, reason in left_out.items():
        by_reason[reason].append(path)
    return [f"Left out of {of} ({reason}): {listed(paths)}." for reason, paths in by_reason.items()]


def listed(paths: Iterable[str]) -> str:
    """Each path by name. A long list is told by its top folders."""
    names = sorted(paths)
    if len(names) > _NAMES_SHOWN:
        tops = Counter("".join(path.partition("/")[:2]) for path in names)
        single = {"".join(path.partition("/")[:2]): path for path in names}
        names = [single[top] if count == 1 else f"{count:,} files in {top}" for top, count in tops.items()]
    if len(names) > (most := 5 * _NAMES_SHOWN):
        names = [*names[:most], f"and {len(names) - most:,} more"]
    return readable(", ".join(names))


def readable(text: str) -> str:
    """A file's name need not be UTF-8, but a record must be."""
    return os.fsencode(text).decode(errors="backslashreplace")
