"""Decides which of the agent's changes are to the check's own files, and what stands in for each."""

import ast
import os
import posixpath
import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from tideover.run import swap
from tideover.run.swap import File
from tideover.run.verification import makefiles, manifests, table
from tideover.run.verification.reach import Reach
from tideover.run.verification.versions import Versions
from tideover.workspace.ignored import is_cache, is_generated


async def stand_ins(
    command: str, files: Versions, may_change: Sequence[str]
) -> tuple[dict[str, File | None], list[str]]:
    """By path, what stands in for each own file that changed, where ``None`` removes it.

    With them come the other new files that must go meanwhile: make's stamps, a link where a folder was, or the new
    snapshots of a test that is taken back, which `jest --ci` would fail as obsolete.
    """
    reach = Reach(files)
    await reach.follow(command, files.here)
    guards_tests = bool(reach.test_commands) and not await _only_new_tests_run(reach, files)
    rows = [
        row for row in table.TABLE.values() if (reach.words & set(row.tools.split()) if row.tools else guards_tests)
    ]
    own: dict[str, File | None] = {}
    for path in sorted(files.changed):
        if not any(_allows(pattern, path, files.here) for pattern in may_change):
            own |= await _stand_in(path, rows, reach, files)

    restored = {path for path, file in own.items() if file}
    unwanted = {str(parent) for path in restored for parent in Path(path).parents}
    others = {path for path in files.added if path in unwanted or not restored.isdisjoint(map(str, Path(path).parents))}
    snapshots = (Path(path).parent / "__snapshots__" / Path(path).stem for path in own)
    prefixes = tuple(f"{name}{mark}" for name in snapshots for mark in "./")
    others |= {path for path in files.added if path.startswith(prefixes)}
    for path in reach.products if own else ():
        if files.now(path) is not None and await files.workspace.original(path) is None:
            others.add(path)
    return own, sorted(others - own.keys())


async def _stand_in(path: str, rows: list[table.Row], reach: Reach, files: Versions) -> dict[str, File | None]:
    """Empty if the agent's file stays."""
    setting = any(table.matches(path, row.settings) for row in rows)
    test = any(table.matches(path, row.tests) for row in rows)
    if path in files.added and (setting or path in reach.shadows or (test and table.is_code(path))):
        return {} if path not in reach.shadows and _is_asked_for(path, reach, files) else {path: None}
    if path not in files.added and (setting or test or path in reach.scripts):
        old, new = await files.original(path), swap.read(files.top / path)
        stays = (
            old
            and new
            and (_picks_new_tests(reach.named.get(path, set()), old.content) or _same_python(path, old, new))
        )
        return {} if stays else {path: old}

    keys = [
        key.split(".")
        for row in rows
        for name in row.keys
        if table.matches(path, name)
        for key in row.keys[name].split()
    ]
    if table.matches(path, "package.json"):
        keys += [["scripts", name] for name in reach.package_scripts[path] | reach.package_scripts["*"]]
    blocks = "|".join(row.blocks[name] for row in rows for name in row.blocks if table.matches(path, name))
    if not (keys or blocks or path in reach.makefiles) or (path in files.added and table.matches(path, table.PACKAGES)):
        return {}
    old, new = await files.original(path), swap.read(files.top / path)
    before, now = old.content if old else b"", new.content if new else b""
    if path in reach.makefiles:
        mixed = makefiles.with_rules(before, now, reach.makefiles[path])
    else:
        mixed = manifests.with_keys(path, before, now, keys) if keys else manifests.with_blocks(before, now, blocks)
    return {} if mixed == now else {path: new._replace(content=mixed) if new else old}


async def _only_new_tests_run(reach: Reach, files: Versions) -> bool:
    """A project's first tests, and new ones that the command names, may come with their own helpers and settings."""
    if any(map(_holds_tests, files.added)) and not _had_tests(files, ""):
        return True
    for paths in reach.test_commands:
        if not (tests := [path for path in paths if table.is_test(path) or table.is_test(f"{path}/x")]):
            return False
        for path in tests:
            old = await files.before(path)
            if old is None and (
                _had_tests(files, _folder_of(path)) or not any(_covers(path, new) for new in files.added)
            ):
                return False
            if old is not None and not _picks_new_tests(reach.named[path], old):
                return False
    return True


def _is_asked_for(path: str, reach: Reach, files: Versions) -> bool:
    """Whether the command names this new file, or a folder of tests that had none."""
    folders = (name for name in reach.named if table.is_test(f"{name}/x") and _covers(name, path))
    return bool(reach.named.get(path)) or any(not _had_tests(files, _folder_of(name)) for name in folders)


def _covers(name: str, path: str) -> bool:
    return path == name or path.startswith(f"{name}/") or fnmatchcase(path, name)


def _folder_of(name: str) -> str:
    """For a glob, the folder in which it looks."""
    return re.sub(r"/?[^/]*\*.*", "", name)


def _picks_new_tests(picked: set[str], old: bytes) -> bool:
    names = [test.partition("[")[0].rpartition("::")[2] for test in picked]
    return bool(names) and all(name and name.encode() not in re.findall(rb"\w+", old) for name in names)


def _same_python(path: str, old: File, new: File) -> bool:
    """A check that also runs a formatter would fail on the old layout."""
    if not path.endswith(".py"):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.dump(ast.parse(old.content)) == ast.dump(ast.parse(new.content))
    except (SyntaxError, ValueError, RecursionError):
        return False


def _holds_tests(path: str) -> bool:
    return table.is_test(path) and not table.matches(path, "__init__.py conftest.py .* *.md") and not is_generated(path)


def _had_tests(files: Versions, within: str) -> bool:
    if any(_holds_tests(path) and (not within or _covers(within, path)) for path in files.changed - files.added):
        return True
    for folder, subfolders, names in os.walk(files.top / within):
        subfolders[:] = [n for n in subfolders if not (n[0] == "." or is_generated(n) or is_cache(Path(folder), n))]
        paths = (os.path.relpath(Path(folder, name), files.top) for name in names)
        if any(path not in files.added and _holds_tests(path) for path in paths):
            return True
    return False


def _allows(pattern: str, path: str, here: str) -> bool:
    """A pattern of ``--may-change`` is a path from the run's folder or the top, a folder, or a file's bare name."""
    forms = [posixpath.normpath(posixpath.join(base, pattern)) for base in (here, "")]
    forms += [f"*/{pattern.rstrip('/')}"] if "/" not in pattern.rstrip("/") else []
    forms += [form.replace("**/", "") for form in forms]
    return any(form == "." or _covers(form, path) or fnmatchcase(path, f"{form}/*") for form in forms)
