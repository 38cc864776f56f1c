"""A project with a check, whose agent is a shell script."""

from tideover.process.spawn import capture
from tideover.run.check import CheckResult
from tideover.run.verification import verify
from tideover.workspace.workspace import Place, Workspace


class Project:
    def __init__(self, machine):
        self.machine, self.folder, self.runs = machine, machine.root / "aside", 0
        self.env = machine.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "npm_config_update_notifier": "false"}

    async def begin(self, files, *, worktree=False, within="."):
        for name, text in files.items():
            (self.machine.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.machine.work / name).write_text(text)
        self.machine.git("init")
        self.machine.git("add", ".")
        self.machine.git("commit", "-m", "First")
        root, origin = self.machine.root, str(self.machine.work / within)
        folder = str(root / "worktrees/run") if worktree else None
        self.workspace = Workspace(Place(run_id="run", origin=origin, store=str(root / "store"), worktree=folder))
        await self.workspace.prepare()
        self.work = self.workspace.directory

    async def shell(self, command):
        done = await capture(["sh", "-c", command], env=self.env, directory=self.work, merge_stderr=True)
        return CheckResult(done.status == 0, "", done.out.decode())

    async def agent_does(self, work):
        assert (await self.shell(work)).passed
        await self.workspace.checkpoint("answer")

    async def verify(self, command, may_change=(), run=None):
        async def counted():
            self.runs += 1
            return await (run() if run else self.shell(command))

        return await verify(command, self.workspace, may_change=may_change, folder=self.folder, run=counted)

    async def passes_and_is_verified(self, command, work):
        await self.agent_does(work)
        first = await self.shell(command)
        assert first.passed, first.output
        before = self.files()
        verification = await self.verify(command)
        assert (self.files(), verification.notes, self.runs) == (before, [], int(verification.result is not None))
        return verification

    def files(self):
        made = {".git", "__pycache__", ".pytest_cache", "span", "target"}
        paths = (path for path in self.work.rglob("*") if made.isdisjoint(path.relative_to(self.work).parts))
        return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}
