"""Reads an agent's own JSON settings, and lays ours over them."""

import json
from pathlib import Path

from tideover.errors import TideoverError
from tideover.wires.payloads import Json, obj


def parse(text: str, source: str) -> Json:
    try:
        settings = json.loads(text)
    except ValueError as error:
        raise TideoverError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise TideoverError(f"{source} must hold a JSON object")
    return settings


def read(path: Path) -> Json:
    try:
        return parse(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))
    except OSError as error:
        raise TideoverError(f"cannot read {path}: {error.strerror}") from None


def write(path: Path, settings: Json) -> None:
    path.touch(mode=0o600)
    path.write_text(json.dumps(settings, indent=2))


def merged(theirs: Json, ours: Json) -> Json:
    return theirs | {
        key: merged(obj(theirs.get(key)), value) if isinstance(value, dict) else value for key, value in ours.items()
    }
