"""macOS's Seatbelt, through ``sandbox-exec``."""

import os
from collections.abc import Iterable
from pathlib import Path

from tideover.process.spawn import capture

_PROGRAM = "/usr/bin/sandbox-exec"


def prefix(allowed: Iterable[Path], denied: Iterable[Path]) -> list[str]:
    """The words to put before a command. Paths are parameters, so that no name can be read as part of the profile."""
    verbs = dict.fromkeys(denied, "deny") | dict.fromkeys(allowed, "allow")
    profile, parameters = "(version 1)(allow default)(deny file-write*)", []
    for number, path in enumerate(sorted(verbs)):  # the last rule that matches wins, so a folder precedes its contents
        profile += f'({verbs[path]} file-write* (subpath (param "P{number}")))'
        parameters += ["-D", f"P{number}={path}"]
    return [_PROGRAM, "-p", profile, *parameters, "--"]


async def works() -> bool:
    """Whether an allowed write succeeds and a denied one fails. Inside another sandbox, neither does."""
    null, zero = Path(os.devnull), Path("/dev/zero")
    script = f"echo > {null} && ! (echo > {zero})"
    try:
        return (await capture([*prefix([null.parent], [zero]), "/bin/sh", "-c", script])).status == 0
    except OSError:
        return False
