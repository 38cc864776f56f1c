"""What git ignores: which of it a tool makes again by itself, and what a run has destroyed of the rest."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from tideover.workspace import survey
from tideover.workspace.git import paced

_CACHES = {"__pycache__", "node_modules"}
_SIGNS_OF_A_CACHE = ("CACHEDIR.TAG", "pyvenv.cfg")
_GENERATED = """
    build dist out .cache .direnv .idea .vscode .DS_Store *.log *.pid tmp coverage *.lock
    .venv venv .tox .nox .*_cache .hypothesis .eggs .coverage* htmlcov
    node_modules .yarn .pnp.* .pnpm-store .next .nuxt .svelte-kit .turbo .nyc_output .eslintcache *.tsbuildinfo
    package-lock.json vendor target .gradle *.class .bundle *.o *.d *.a *.so *.dylib *.dSYM CMakeFiles CMakeCache.txt
"""
_MOST_WATCHED = 50_000


def is_cache(top: Path, path: str) -> bool:
    """Whether a tool surely makes this again by itself, such as a virtual environment."""
    return (
        not _CACHES.isdisjoint(path.split("/"))
        or path.endswith((".pyc", ".egg-info/"))
        or any(os.path.lexists(top / path / sign) for sign in _SIGNS_OF_A_CACHE)
    )


def is_generated(path: str) -> bool:
    """Whether it has the usual name of a dependency or a build product, which any checkout is expected to lack."""
    return any(map(_generated().match, path.split("/")))


async def stamps_in(top: Path, ignored: Iterable[str]) -> dict[str, str]:
    """The size and time of the user's own files in these folders. Each folder has an equal share of the limit."""
    folders = [path for path in ignored if path.endswith("/") and not (is_generated(path) or is_cache(top, path))]
    return {
        path: survey.stamp(status)
        for folder in folders
        async for path, status, _ in paced(islice(survey.walk(top, folder, ()), _MOST_WATCHED // len(folders)))
        if not (path.endswith(("/", ".pyc")) or is_generated(path))
    }


async def changed_since(top: Path, stamps: Mapping[str, str]) -> list[str]:
    """Those files that are gone, or were written to."""
    now = await survey.statuses(top, stamps)
    return [path for path, stamp in stamps.items() if path not in now or survey.stamp(now[path]) != stamp]


@functools.cache
def _generated() -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _GENERATED.split())))
