"""The run's files as they were when it began, and as they are."""

import os
from dataclasses import dataclass
from pathlib import Path

from tideover.run.swap import File
from tideover.workspace.workspace import Workspace


@dataclass(frozen=True)
class Versions:
    """Paths are from ``top``."""

    workspace: Workspace
    top: Path
    here: str
    """The folder in which the check is run."""
    changed: set[str]
    added: set[str]

    @classmethod
    async def of(cls, workspace: Workspace, ignored: list[str]) -> "Versions":
        """``ignored`` are the agent's new files that git does not show."""
        top = workspace.top.resolve()
        status = dict.fromkeys(ignored, "added") | {change.path: change.status for change in await workspace.changes()}
        added = {path for path in status if status[path] == "added"}
        return cls(workspace, top, os.path.relpath(workspace.directory.resolve(), top), set(status), added)

    async def original(self, path: str) -> File | None:
        """For a path that has changed."""
        found = None if path in self.added else await self.workspace.original(path)
        return File(*found) if found else None

    async def before(self, path: str) -> bytes | None:
        if path not in self.changed:
            return self.now(path)
        return file.content if (file := await self.original(path)) else None

    def now(self, path: str) -> bytes | None:
        """``None`` unless it is a file of the workspace that can be read. Any word of a command may be tried."""
        try:
            return (self.top / path).read_bytes() if not path.startswith("..") and (self.top / path).is_file() else None
        except (OSError, ValueError):
            return None
