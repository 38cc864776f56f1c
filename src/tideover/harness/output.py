"""``--output DIR``: what a CI job keeps when its machine is gone."""

import logging
from pathlib import Path

import msgspec

from tideover.records import RunRecord

log = logging.getLogger("tideover")


def write(folder: Path, record: RunRecord, session: Path, patch: bytes) -> None:
    files = {
        "run.json": msgspec.json.format(msgspec.json.encode(record)) + b"\n",
        "answer.md": f"{record.answer}\n".encode() if record.answer else b"",
        "changes.patch": patch,
        "transcript.jsonl": session.read_bytes() if session.exists() else b"",
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the agent may have cleaned it away
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        log.error(
            "Could not write to %s: %s. `tideover show %s --json` has the record.", folder, error.strerror, record.id
        )
