"""``--output DIR``: what a CI job keeps when its machine is gone."""

import logging
from pathlib import Path

import msgspec

from tideover.records import RunRecord

FILES = ("run.json", "answer.md", "changes.patch", "transcript.jsonl")

log = logging.getLogger("tideover")


def write(folder: Path, record: RunRecord, session: Path, patch: bytes) -> None:
    contents = [
        msgspec.json.format(msgspec.json.encode(record)) + b"\n",
        f"{record.answer}\n".encode() if record.answer else b"",
        patch,
        session.read_bytes() if session.exists() else b"",
    ]
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the agent may have cleaned it away
        for name, content in zip(FILES, contents, strict=True):
            (folder / name).write_bytes(content)
    except OSError as error:
        log.error(
            "Could not write to %s: %s. `tideover show %s --json` has the record.", folder, error.strerror, record.id
        )
