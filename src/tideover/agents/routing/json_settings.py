"""Reads an agent's own settings files, and lays our settings over them."""

import json
import re
from collections.abc import Collection, Iterable
from functools import reduce
from pathlib import Path

from tideover.errors import TideoverError
from tideover.files import write_atomic
from tideover.wires.payloads import Json, obj

_ASSIGNMENT = re.compile(r"""^[ \t]*(?:export\s+)?(\w+)(?:[ \t]*=|: )[ \t]*(?:(["'`])((?s:.*?))\2|([^#\n]*))""", re.M)


def parse(text: str, source: str) -> Json:
    """Comments and trailing commas are allowed. An error never quotes the text, which may hold a key."""
    try:
        settings = json.loads(text) if text.strip() else {}
    except (ValueError, RecursionError):
        import json5  # slow to import and to run

        try:
            settings = json5.loads(text)
        except (ValueError, RecursionError) as error:
            if "\0" in text:
                raise TideoverError(f"{source} is not UTF-8 text; save it as UTF-8") from None
            line = re.match(r"<string>:(\d+)", str(error))
            raise TideoverError(f"{source} is not valid JSON{f' at line {line[1]}' if line else ''}; fix it") from None
    if not isinstance(settings, dict):
        raise TideoverError(f"{source} must hold a JSON object")
    return settings


def read_if_there(path: Path) -> Json:
    return parse(text_of(path), str(path))


def text_of(path: Path, *, required: bool = False) -> str:
    """A file that is missing reads as empty, unless it is ``required``."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        if not required and isinstance(error, FileNotFoundError | NotADirectoryError):
            return ""
        raise TideoverError(f"cannot read {path}: {error.strerror}") from None


def read_toml(path: Path) -> Json:
    return parse_toml(text_of(path), str(path))


def parse_toml(text: str, source: str) -> Json:
    import tomli  # Codex takes TOML 1.1, which tomllib does not

    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise TideoverError(f"{source} is not valid TOML: {error}") from None


def read_dotenv(path: Path) -> dict[str, str]:
    """A folder of that name, such as a Python virtual environment, sets nothing."""
    text = "" if path.is_dir() else text_of(path)
    return {name: quoted or bare.strip() for name, _, quoted, bare in _ASSIGNMENT.findall(text)}


def write(path: Path, settings: Json) -> None:
    write_atomic(path, json.dumps(settings, indent=2).encode())


def merged(theirs: Json, ours: Json) -> Json:
    """Objects are merged, and any other value of ours replaces theirs."""
    return theirs | {
        key: merged(obj(theirs.get(key)), value) if isinstance(value, dict) else value for key, value in ours.items()
    }


def layered(layers: Iterable[Json]) -> Json:
    """Later layers win."""
    return reduce(merged, layers, {})


def joined(theirs: Json, ours: Json) -> Json:
    """Like ``merged``, but a list of ours follows theirs, so that their hooks and permissions stay."""
    result = dict(theirs)
    for key, value in ours.items():
        if isinstance(value, dict):
            result[key] = joined(obj(theirs.get(key)), value)
        elif isinstance(value, list) and isinstance(theirs.get(key), list):
            result[key] = [*theirs[key], *value]
        else:
            result[key] = value
    return result


def at(settings: object, *keys: str) -> object:
    """The value under a path of keys, or ``None``."""
    for key in keys:
        settings = obj(settings).get(key)
    return settings


def text_at(settings: object, *keys: str) -> str:
    value = at(settings, *keys)
    return value.strip() if isinstance(value, str) else ""


def texts_at(settings: object, *keys: str) -> list[str]:
    """The texts in a list, or the one text that stands in its place."""
    value = at(settings, *keys)
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]


def leaves(settings: object, path: str = "") -> set[str]:
    """Each plain value at any depth, written after the keys that lead to it."""
    if isinstance(settings, dict):
        return {leaf for key, value in settings.items() for leaf in leaves(value, f"{path} {key}")}
    if isinstance(settings, list):
        return {leaf for value in settings for leaf in leaves(value, path)}
    return set() if settings is None else {f"{path} {settings}".strip()}


def mirror(real: Path, private: Path, *, but: Collection[str]) -> None:
    """Fill a private folder with links to an agent's own, so that only the files in ``but`` can differ."""
    private.mkdir(parents=True, exist_ok=True)
    for entry in real.iterdir():
        if entry.name not in but and not (private / entry.name).is_symlink() and not (private / entry.name).exists():
            (private / entry.name).symlink_to(entry)
