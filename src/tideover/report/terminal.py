"""Standard output, for tables and lists."""

import errno
import os
import stat
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def console() -> "Console":
    """A console that never reads markup, since much of what it prints comes from outside."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def print_line(text: str, end: str = "\n") -> None:
    """Print at once. If the reader has gone, as ``head`` or a closed terminal has, drop this and all later output.

    Any other failure, such as a full disk, ends the command with one line.
    """
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        hung_up = error.errno == errno.EIO and stat.S_ISCHR(os.fstat(sys.stdout.fileno()).st_mode)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not (hung_up or isinstance(error, BrokenPipeError)):
            sys.exit(f"tideover: cannot write to standard output: {error.strerror}")
