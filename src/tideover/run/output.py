"""``--output DIR``: what is kept of a run when its machine is gone. It is enough for ``resume --from``."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tideover.agents import travel
from tideover.files import write_atomic
from tideover.providers.redaction import without
from tideover.records import Ending, RunRecord
from tideover.run.dialogue import Entry
from tideover.run.spec import RunSpec
from tideover.run.state import RunState
from tideover.run.store import OUTPUT_FILES, Store, dump
from tideover.workspace.workspace import GitError, Workspace

RECORD, ANSWER, PATCH, TRANSCRIPT, RESUME = OUTPUT_FILES
STATE = "state.json"
_READABLE = 0o644
_SURELY_SECRET = 16
"""A shorter key may be a local server's placeholder, and an ordinary word in the code."""

log = logging.getLogger("tideover")


class Luggage(msgspec.Struct, kw_only=True):
    """What ``resume --from`` reads, besides the patch and the agent's session."""

    spec: RunSpec
    state: RunState
    log: list[Entry]
    base_commit: str | None
    lease_seconds: float
    turns_left: int | None = None
    cost_left: float | None = None


async def gather(
    store: Store | None, workspace: Workspace | None, ending: Ending, secrets: Sequence[str], seconds: float
) -> bytes | None:
    """Pack the agent's session, and return the patch, or ``None`` if there was no time for it."""
    if store is None or workspace is None or store.spec.output is None:
        return b""
    state, patch, into = store.state, None, Path(store.spec.output, RESUME)
    try:
        async with asyncio.timeout(seconds):
            patch = await workspace.patch(within=seconds / 2) if workspace.checkpoints else b""
            ending.notes += workspace.patch_notes
            if state.session is not None and not into.is_symlink():
                (into / f"{state.agent}.jsonl").unlink(missing_ok=True)  # a hand-off is better than an old session
                folder, directory = store.agents_folder(state.agent), workspace.directory
                await travel.pack(
                    state.agent, state.session, folder=folder, directory=directory, into=into, secrets=secrets
                )
    except TimeoutError:
        pass
    except (GitError, OSError) as error:
        ending.notes.append(f"{PATCH} could not be brought up to date: {error}.")
    return patch


def write(
    store: Store, workspace: Workspace | None, record: RunRecord, patch: bytes | None, secrets: Sequence[str]
) -> None:
    if store.spec.output is None:
        return
    folder, keys = Path(store.spec.output), [secret.encode(errors="replace") for secret in secrets]
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the agent may have cleaned it away
        if patch is not None:
            write_atomic(folder / PATCH, _added_without(keys, patch), _READABLE)
        if workspace and store.spec.prompts and not (folder / RESUME).is_symlink():
            (folder / RESUME).mkdir(exist_ok=True)
            write_atomic(folder / RESUME / STATE, without(keys, dump(_luggage(store, workspace, record))), _READABLE)
        _catch_up(store.transcript, folder / TRANSCRIPT)
        write_atomic(folder / ANSWER, f"{record.answer}\n".encode() if record.answer else b"", _READABLE)
        write_atomic(folder / RECORD, as_json(record), _READABLE)
    except OSError as error:
        problem = error.strerror
        log.error("Could not write to %s: %s. `tideover show %s --json` has the record.", folder, problem, record.id)


def clear(folder: Path) -> None:
    """Remove what another run left, so that none of it is taken for this one's."""
    stale = [] if (folder / RESUME).is_symlink() else folder.glob(f"{RESUME}/*.json*")
    for file in (*stale, *(folder / name for name in OUTPUT_FILES)):
        with contextlib.suppress(OSError):
            file.unlink()


def as_json(record: RunRecord) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def _luggage(store: Store, workspace: Workspace, record: RunRecord) -> Luggage:
    return Luggage(
        spec=msgspec.structs.replace(store.spec, on_end=None, proxy=None),  # either may hold a secret
        state=store.state,
        log=store.dialogue.entries(),
        base_commit=workspace.base_commit,
        lease_seconds=record.lease_seconds,
        turns_left=record.max_turns and record.max_turns - record.turns,
        cost_left=record.max_cost and record.max_cost - (record.total_cost_usd or 0),
    )


def _added_without(keys: list[bytes], patch: bytes) -> bytes:
    """Only added lines are blanked, so the patch still applies."""
    found = [key for key in keys if len(key) >= _SURELY_SECRET]
    if without(found, patch) == patch:
        return patch
    return b"\n".join(without(found, line) if line.startswith(b"+") else line for line in patch.split(b"\n"))


def _catch_up(source: Path, copy: Path) -> None:
    """The source only grows, so only its new end is written."""
    descriptor = os.open(copy, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, _READABLE)
    with os.fdopen(descriptor, "ab") as target, contextlib.suppress(FileNotFoundError), source.open("rb") as file:
        file.seek(target.tell())
        target.writelines(file)
