import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tideover.workspace.workspace import Place, Workspace


class Project:
    """A user's folder, and runs in it whose agent is the test."""

    def __init__(self, machine, folder=None):
        self.machine, self.folder = machine, folder or machine.work

    def sh(self, script, cwd=None):
        identity = {f"GIT_{role}_{part}": "test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        done = subprocess.run(
            ["sh", "-ec", script], cwd=cwd or self.folder, env=self.machine.env | identity, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return os.fsdecode(done.stdout).rstrip("\n")

    def commit(self, script=":"):
        """Make a repository with what the script writes."""
        self.sh("git init -q --template= -b main; mkdir .git/info")
        self.sh(f"{script}; git add -A; git commit -qm First --allow-empty")

    def workspace(self, run_id="a", *, worktree=False, **place):
        state = self.machine.root / "state"
        folder = state / "worktrees" / (run_id if worktree is True else worktree) if worktree else None
        place = {"origin": str(self.folder), "worktree": folder and str(folder)} | place
        return Workspace(Place(run_id=run_id, store=str(state / "runs" / run_id / "checkpoints"), **place))

    async def start(self, run_id="a", **place):
        await (workspace := self.workspace(run_id, **place)).prepare()
        return workspace

    async def run(self, script, run_id="a", *, completed=False, **place):
        workspace = await self.start(run_id, **place)
        self.sh(script, workspace.directory)
        return workspace, await self.save(workspace, completed)

    async def save(self, workspace, completed=False, within=300):
        return await workspace.save(completed=completed, task="Fix the tides", answer="Done.", within=within)

    async def changes(self, workspace):
        return {change.path: change.status for change in await workspace.changes()}

    def names_in(self, ref):
        return self.sh(f"git ls-tree -r -z --name-only {ref}").split("\0")[:-1]

    def files(self, folder=None):
        """Each file, link and folder but for ``.git``, with its permissions and content."""
        found = {}
        for parent, folders, files in os.walk(folder := folder or self.folder):
            folders[:] = [name for name in folders if name != ".git"]
            for path in (Path(parent, name) for name in (*folders, *files) if name != ".git"):
                mode = path.lstat().st_mode
                content = path.readlink() if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
                found[str(path.relative_to(folder))] = oct(mode), content
        return found

    def everything(self):
        script = "git symbolic-ref -q HEAD || :; git rev-parse HEAD; git ls-files -svz; git status -sz -uall"
        lines = self.sh(script).split("\0") if (self.folder / ".git").exists() else []
        return self.files() | {("git", line): None for line in lines}

    def wrap_git(self, script):
        """From now on, ``git`` is this script, in which ``$GIT`` is the real one."""
        (folder := self.machine.root / "bin").mkdir()
        (folder / "git").write_text(f"#!/bin/sh\nGIT={shutil.which('git')}\n{script}\n")
        (folder / "git").chmod(0o755)
        self.machine.env["PATH"] = f"{folder}:{self.machine.env['PATH']}"


@pytest.fixture
def project(machine, monkeypatch):
    monkeypatch.setattr("os.environ", machine.env)  # with no git identity
    return Project(machine)
