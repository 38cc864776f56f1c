"""The files of one run: where it works, and how its work is saved when it ends."""

import asyncio
from pathlib import Path

from tideover.budgets import MINUTE, SECOND
from tideover.config import home
from tideover.deadline import Deadline
from tideover.records import Ending
from tideover.run import output
from tideover.run.job import Job
from tideover.verdicts import Outcome
from tideover.workspace import worktree
from tideover.workspace.snapshot import GitError, Workspace

MAX_SAVE = MINUTE
_TO_FINISH = 1.5 * SECOND
"""For writing the tree, the commits and the patch, once the last file is in. If they are late, all is lost."""


class RunFiles:
    def __init__(self, job: Job, run_id: str, tree: worktree.Worktree | None) -> None:
        assert job.directory is not None
        self.worktree = tree
        self.directory = Path(job.directory) if tree is None else tree.directory
        ours = [home(), *(Path(job.output, name) for name in output.FILES if job.output)]
        self.workspace = Workspace(self.directory, ours)
        self.patch = b""
        """The changes since the run began, if ``--output`` asks for them."""
        self._job = job
        self._run_id = run_id

    @classmethod
    async def create(cls, job: Job, run_id: str) -> "RunFiles":
        assert job.directory is not None
        files = cls(job, run_id, await worktree.create(Path(job.directory), run_id) if job.worktree else None)
        if job.output:
            job.base = await files.workspace.head()
        return files

    @classmethod
    async def reopen(cls, job: Job, run_id: str) -> "RunFiles":
        assert job.directory is not None
        return cls(job, run_id, await worktree.reopen(Path(job.directory), run_id) if job.worktree else None)

    async def save(self, ending: Ending, title: str, seconds: float) -> list[str]:
        """Save what can be saved in ``seconds``, and return notes on what could not."""
        if ending.outcome is Outcome.COMPLETED and self._job.output is None and self.worktree is None:
            return []
        seconds = min(seconds, MAX_SAVE)
        try:
            async with asyncio.timeout(seconds):
                await self._save(ending, title, Deadline(max(seconds - _TO_FINISH, seconds / 2)))
        except (GitError, OSError) as error:
            problem = str(error) or "git was too slow"
            if ending.salvage is None:
                return [f"No snapshot was taken: {problem}. The files are as the agent left them."]
            return [f"The last changes may be missing from the snapshot, the branch or the patch: {problem}."]
        return self.workspace.notes

    async def _save(self, ending: Ending, title: str, last_file: Deadline) -> None:
        tree = await self.workspace.snapshot(within=last_file.left())
        unfinished = ending.outcome is not Outcome.COMPLETED
        if self.worktree is not None:
            # The branch is the snapshot. Given the name tideover/ID, git would choose a refs/tideover/ID before it.
            await self.worktree.commit(self.workspace, tree, title)
            ending.salvage = f"refs/heads/{self.worktree.branch}" if unfinished else None
        elif unfinished:
            ending.salvage = await self.workspace.keep(tree, self._run_id)
        if self._job.output is not None:
            self.patch = await self.workspace.patch(self._job.base, tree, within=last_file.left())
