"""``--output DIR``: what a CI job keeps when its machine is gone."""

import logging
from pathlib import Path

import msgspec

from tideover.records import RunRecord

FILES = ("run.json", "answer.md", "changes.patch", "transcript.jsonl")

log = logging.getLogger("tideover")


def write(folder: Path, record: RunRecord, transcript: Path | None, patch: bytes) -> None:
    try:
        contents = [
            as_json(record),
            f"{record.answer}\n".encode() if record.answer else b"",
            patch,
            transcript.read_bytes() if transcript is not None and transcript.exists() else b"",
        ]
        folder.mkdir(parents=True, exist_ok=True)  # the agent may have cleaned it away
        for name, content in zip(FILES, contents, strict=True):
            (folder / name).write_bytes(content)
    except OSError as error:
        log.error(
            "Could not write to %s: %s. `tideover show %s --json` has the record.", folder, error.strerror, record.id
        )


def as_json(record: RunRecord) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"
