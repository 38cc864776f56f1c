"""Endings that wait in files until a ledger takes them.

A harness leaves one when the ledger is out of reach as its run ends. So does the process that outlives a killed
harness. The file names its lease by the hash of the harness's key, so it holds no secret, and it cannot end a later
lease of the same run.
"""

import contextlib
import os
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tideover import config
from tideover.budgets import KIB, MAX_LEASE
from tideover.files import write_atomic
from tideover.ledger import secrets
from tideover.records import Ending, RunError, Work
from tideover.verdicts import Outcome

_RESERVED = 256 * KIB
_SHORT_TEXT = 16 * KIB  # characters, of which JSON makes at most six bytes each


class Deferred(msgspec.Struct, frozen=True):
    run_id: str
    key_hash: str
    ending: Ending
    ended_at: float


def reserve(harness_key: str) -> None:
    """Set disk space aside, so that ``defer`` works when the disk has filled. Raises ``OSError``."""
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    for left in _folder().glob("*.space"):  # by a power cut
        with contextlib.suppress(OSError):
            if left.stat().st_mtime < time.time() - MAX_LEASE:
                left.unlink()
    write_atomic(_file_of(secrets.digest(harness_key), ".space"), os.urandom(_RESERVED))  # zeros would be compressed


def release(harness_key: str) -> None:
    """Give back the reserved space, once the ending is booked."""
    with contextlib.suppress(OSError):
        _file_of(secrets.digest(harness_key), ".space").unlink()


def defer(run_id: str, harness_key: str, ending: Ending, keys: list[str] | None = None) -> None:
    """Leave an ending for the next command that opens the ledger. ``keys`` are blanked in it. Raises ``OSError``."""
    entry = Deferred(run_id, secrets.digest(harness_key), secrets.storable_struct(ending, keys or []), time.time())
    file = _file_of(entry.key_hash)
    if first := _read(file):
        entry = replace(first, ending=merged(first.ending, entry.ending))
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        write_atomic(file, msgspec.json.encode(entry))
    except OSError:
        if not file.with_suffix(".space").exists():
            raise
        _write_into_reserved(file, _fitted(entry))
    release(harness_key)


def merged(first: Ending, later: Ending) -> Ending:
    """The first outcome stands, so a run that was revoked stays so. The later ending adds what the first lacks.

    ``lost`` says only that no ending was known, so it gives way.
    """
    if first.outcome is Outcome.LOST and later.outcome is not Outcome.LOST:
        first, later = later, first
    return replace(
        first,
        answer=first.answer or later.answer,
        salvage=first.salvage or later.salvage,
        notes=list(dict.fromkeys(first.notes + later.notes)),
        unsent_follow_ups=first.unsent_follow_ups or later.unsent_follow_ups,
        check=first.check or later.check,
        denied_tools=list(dict.fromkeys(first.denied_tools + later.denied_tools)),
        reported=first.reported or later.reported,
        work=_updated(first.work, later.work),
        exit_status=later.exit_status if first.exit_status is None else first.exit_status,
    )


def waiting() -> list[Deferred]:
    return list(filter(None, map(_read, sorted(_folder().glob("*.json")))))


def forget(entry: Deferred) -> None:
    with contextlib.suppress(OSError):
        _file_of(entry.key_hash).unlink()


def _updated(first: Work | None, later: Work | None) -> Work | None:
    if first is None or later is None:
        return later or first
    given = {name: value for name, value in msgspec.structs.asdict(later).items() if value is not None}
    return replace(first if later.changes is None else replace(first, changes_known=None), **given)


def _read(file: Path) -> Deferred | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=Deferred)
    except (OSError, msgspec.DecodeError):  # another command may have just booked it
        return None


def _fitted(entry: Deferred) -> bytes:
    """As much of the entry as fits the reserved space."""
    whole = entry.ending
    least = Ending(
        outcome=whole.outcome,
        answer=whole.answer and whole.answer[:_SHORT_TEXT],
        error=whole.error and RunError(whole.error.cause, whole.error.message[:_SHORT_TEXT], whole.error.resets_at),
        salvage=whole.salvage,
        notes=["The disk was full when the run ended, so its record is not complete."],
        reported=whole.reported,
        exit_status=whole.exit_status,
        elapsed_seconds=whole.elapsed_seconds,
    )
    no_diff = replace(whole, work=whole.work and replace(whole.work, diff=None))
    encoded = (msgspec.json.encode(replace(entry, ending=each)) for each in (whole, no_diff, least))
    return next(data for data in encoded if len(data) <= _RESERVED)


def _write_into_reserved(file: Path, data: bytes) -> None:
    """Space that was freed first could be taken by whatever filled the disk, so that is only the second try."""
    space = file.with_suffix(".space")
    try:
        with space.open("r+b") as reserved:
            reserved.write(data)
            reserved.truncate()
            os.fsync(reserved.fileno())
        space.replace(file)
    except OSError:  # a copy-on-write file system needs new space even to overwrite
        space.unlink()
        write_atomic(file, data)


def _file_of(key_hash: str, suffix: str = ".json") -> Path:
    return _folder() / f"{key_hash}{suffix}"


def _folder() -> Path:
    return config.home() / "endings"
