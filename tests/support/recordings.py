"""The recorded streams, read in place from beside the project."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "streams"
INDEX = json.loads((FOLDER / "index.json").read_text()) if FOLDER.is_dir() else []
_MISSING = pytest.param(None, marks=pytest.mark.skip(reason="../shared/streams, with the recordings, is missing"))

each_recording = pytest.mark.parametrize("entry", [pytest.param(e, id=e["file"]) for e in INDEX] or [_MISSING])


def bytes_of(entry):
    return (FOLDER / entry["file"]).read_bytes()


def is_cut(entry):
    return "huggingface-done-only" in entry["file"]
