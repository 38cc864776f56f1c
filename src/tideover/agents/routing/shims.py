"""Shims are small scripts with the names of the known agents. They lead ``PATH`` under ``exec``.

When a script or Makefile starts one, ``shim.py`` routes the real agent under the same lease.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

_FOLDER = "tideover-shims"


def write(scratch: Path, agents: Iterable[str]) -> Path:
    folder = scratch / _FOLDER
    folder.mkdir(exist_ok=True)
    # The script may have set PYTHONPATH for programs of its own, so Python is told to ignore it and use our path.
    path = list(filter(None, sys.path))
    code = f"import sys; sys.path[:] = {path!a}; from tideover.agents.shim import main; main()"
    for name in agents:
        script = folder / name
        script.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-c", code, name])} "$@"\n')
        script.chmod(0o700)
    return folder


def without_shims(path: str | None) -> str:
    return os.pathsep.join(entry for entry in (path or os.defpath).split(os.pathsep) if Path(entry).name != _FOLDER)


def real_program(name: str, path: str | None) -> str | None:
    return shutil.which(name, path=without_shims(path))
