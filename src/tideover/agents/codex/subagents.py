"""Codex says nothing of its sub-agents' work. Each has a session's file of its own, in the folder of its first day."""

import time
from collections.abc import Iterator
from pathlib import Path

from tideover.agents.lines import SessionFile
from tideover.wires.payloads import Json, obj


class Subagents:
    """Follows those that start from now on."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._seen = self._todays()
        self._files: dict[Path, SessionFile] = {}

    def new_records(self, session: str | None) -> Iterator[Json]:
        if session is None:
            return
        for path in self._todays() - self._seen:
            self._seen.add(path)
            self._files[path] = file = SessionFile(lambda _: None, None)
            file.path = path
        for path, file in [*self._files.items()]:
            for record in file.new_records():
                payload = obj(record.get("payload"))
                if record.get("type") == "session_meta" and path.stem.endswith(str(payload.get("id"))):
                    if payload.get("session_id") != session or payload.get("id") == session:
                        del self._files[path]
                        break
                elif path.stem.endswith(str(payload.get("thread_id", ""))):  # a fork repeats its parent's records
                    yield record

    def _todays(self) -> set[Path]:
        return set(self._home.glob(time.strftime("sessions/%Y/%m/%d/rollout-*.jsonl")))
