"""Makes a manifest that is the agent's, but for the parts that run the tests, which are as they were at the start."""

import configparser
import copy
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

import json5
import tomli

Tree = dict[str, Any]


def with_keys(path: str, before: bytes, now: bytes, keys: Sequence[Sequence[str]]) -> bytes:
    """``now`` itself if no such key differs. A key is a list of patterns, one for each level."""
    load, dump = _FORMATS[PurePosixPath(path).suffix]
    try:
        old = load(before.decode("utf-8-sig")) if before else {}
    except (ValueError, configparser.Error):
        return now  # mending it was part of the work
    try:
        new = load(now.decode("utf-8-sig")) if now else {}
    except (ValueError, configparser.Error):
        return before or now
    mixed = copy.deepcopy(new)
    for key in keys:
        for place, _ in list(_find(mixed, key)):
            del _table_at(mixed, place[:-1])[place[-1]]
        for place, value in _find(old, key):
            _table_at(mixed, place[:-1])[place[-1]] = value
    return now if mixed == new else dump(mixed).encode()


def with_blocks(before: bytes, now: bytes, pattern: str) -> bytes:
    """A passage that the agent removed has no place to go back to, so then all of ``before`` is used."""
    blocks = re.compile(pattern.encode(), re.MULTILINE | re.DOTALL)
    old = [found[0] for found in blocks.finditer(before)]
    if len(old) > len(blocks.findall(now)):
        return before
    originals = iter(old)
    return blocks.sub(lambda _: next(originals, b""), now)


def scripts_of(package: bytes | None) -> dict[str, str]:
    """The scripts of a ``package.json``, without the placeholder that ``npm init`` writes."""
    try:
        found = _find(json.loads(package or b"{}"), ["scripts", "*"])
    except ValueError:
        return {}
    return {name: str(text) for (_, name), text in found if "no test specified" not in str(text)}


def _find(tree: object, key: Sequence[str], place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    if not key:
        yield place, tree
    elif isinstance(tree, dict):
        for name, value in tree.items():
            if fnmatchcase(name, key[0]):
                yield from _find(value, key[1:], (*place, name))


def _table_at(tree: Tree, place: Sequence[str]) -> Tree:
    for name in place:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    return tree


def _load_json(text: str) -> Tree:
    if not isinstance(tree := json5.loads(text), dict):  # tsconfig.json has comments
        raise ValueError("not an object")
    return tree


def _load_ini(text: str) -> Tree:
    parser = configparser.RawConfigParser()
    parser.read_string(text)
    return {name: dict(parser[name]) for name in parser.sections()}


def _dump_ini(tree: Tree) -> str:
    parser, text = configparser.RawConfigParser(), io.StringIO()
    parser.read_dict(tree)
    parser.write(text)
    return text.getvalue()


def _dump_toml(tree: Tree, between: str = "\n") -> str:
    return between.join(f"{_toml_value(name)} = {_toml_value(value)}" for name, value in tree.items())


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{_dump_toml(value, ', ')}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


_FORMATS: dict[str, tuple[Callable[[str], Tree], Callable[[Tree], str]]] = {
    ".json": (_load_json, lambda tree: json.dumps(tree, indent=2) + "\n"),
    ".toml": (tomli.loads, _dump_toml),
    ".cfg": (_load_ini, _dump_ini),
    ".ini": (_load_ini, _dump_ini),
}
