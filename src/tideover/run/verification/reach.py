"""Follows a check's command through scripts, Makefiles and ``package.json``, as they were when the run began."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from tideover.run.shell import SimpleCommand, simple_commands
from tideover.run.verification import makefiles, manifests, table
from tideover.run.verification.versions import Versions

_RUNS_ITS_ARGUMENT = re.compile(
    r"(ba|da|z)?sh|\.|source|python[\d.]*|node|tsx|ruby|perl|env|timeout|npx|uv|poetry|bundle|run|exec|-.*|\d+[smh]?"
    r"|\w+=.*"
)
_SHELL_SCRIPT = re.compile(rb"#!.*\b(ba|da|z)?sh\b")
_PACKAGE_MANAGERS = {"npm", "pnpm", "yarn", "bun", "npm-run-all", "run-s", "run-p"}


class Reach:
    """What the command was found to use. Paths are from the workspace's top."""

    def __init__(self, versions: Versions) -> None:
        self.words: set[str] = set()
        self.test_commands: list[set[str]] = []
        """For each command that may run tests, the paths that its words would be."""
        self.scripts: set[str] = set()
        """Check scripts and expected output."""
        self.named: dict[str, set[str]] = defaultdict(set)
        """Each word that may be a path, with the tests in it that are picked as in ``file::test``, or ``""``."""
        self.shadows: set[str] = set()
        """Where a new file would be taken for a Makefile, a goal that is up to date, or the runner."""
        self.makefiles: dict[str, makefiles.Used] = {}
        self.products: set[str] = set()
        """Targets of make that the check's own rules make."""
        self.package_scripts: dict[str, set[str]] = defaultdict(set)
        self._versions = versions
        self._goals: dict[str, list[str]] = defaultdict(list)
        self._followed: set[tuple[str, str]] = set()

    async def follow(self, text: str, folder: str, script: str | None = None) -> None:
        """``text`` is run in ``folder``, and is the content of ``script`` if there is one."""
        if (text, folder) in self._followed or folder.startswith(".."):
            return
        self._followed.add((text, folder))
        for command in simple_commands(text):
            words = command.words
            self.words.update(map(posixpath.basename, words))
            program = next((word for word in words if not _RUNS_ITS_ARGUMENT.fullmatch(word)), words[0])
            arguments = words[words.index(program) + 1 :]
            if program == "cd" and arguments and "$" not in arguments[-1]:
                folder = self._path(folder, arguments[-1])
            elif posixpath.basename(program) in ("make", "gmake"):
                await self._make(arguments, folder)
            elif words[0].endswith("sh") and re.fullmatch(r"-\w*c", words[words.index(program) - 1]):
                await self.follow(program, folder, script)
            elif not (program in _PACKAGE_MANAGERS and await self._package(arguments, folder)):
                await self._other(command, program, folder, script)

    async def _other(self, command: SimpleCommand, program: str, folder: str, script: str | None) -> None:
        paths: set[str] = set()
        if not table.RUNS_NO_TESTS.match(" ".join(command.words)):
            self.test_commands.append(paths)
        if "-m" in command.words[: command.words.index(program)]:
            self.shadows.update(self._path(folder, program + end) for end in (".py", "/__main__.py", "/__init__.py"))
        for word in command.words:
            name, _, test = word.rpartition("=")[2].partition("::") if word[:1] == "-" else word.partition("::")
            name = re.sub(r".*\$[^/]*/", "", name)  # as in "$ROOT/check.sh"
            for path in {self._path(base, name) for base in (folder, posixpath.dirname(script or folder + "/"))}:
                paths.add(path)
                self.named[path].add(test)
                if word != program and not table.EXPECTATION_NAME.search(path):
                    continue
                content = await self._versions.before(path)
                if content is None:
                    continue
                in_shell = path.endswith((".sh", ".bash")) or _SHELL_SCRIPT.match(content)
                # A script whose output is examined, or that another script calls, may be the program under test.
                judges = in_shell and script is None and not command.examined
                if word != program or judges or table.CHECK_NAME.search(path):
                    self.scripts.add(path)
                    if in_shell:
                        await self.follow(content.decode(errors="replace"), folder, path)
                    elif word == program:  # what a script in another language runs cannot be told
                        self.words.update(re.findall(r"[\w-]+", content.decode(errors="replace")))

    async def _make(self, arguments: Sequence[str], folder: str) -> None:
        goals, names = [], list(makefiles.NAMES)
        words = (part for word in arguments for part in re.split(r"^(-[Cf]|--directory|--file)=?", word) if part)
        for word in words:
            if word in ("-C", "--directory"):
                folder = self._path(folder, next(words, ""))
            elif word in ("-f", "--file"):
                names = [next(words, "")]
            elif not re.fullmatch(r"-.*|.*=.*|\d*|\$.*", word):
                goals.append(word)
        paths = [self._path(folder, name) for name in names]
        present = [path for path in paths if await self._versions.before(path) is not None]
        files, old = present[:1], []
        for path in files:
            old += (statements := makefiles.parse(await self._versions.before(path)))
            files += {self._path(folder, name) for name in makefiles.included(statements)} - set(files)
        current = files or [path for path in paths if self._versions.now(path) is not None][:1]
        new = [each for path in current for each in makefiles.parse(self._versions.now(path))]
        goals = goals or [makefiles.default_goal(old or new)]
        self._goals[folder] += goals
        used = makefiles.used_by(self._goals[folder], old)
        self.makefiles |= dict.fromkeys(files, used)
        self.products.update(self._path(folder, target) for target in used.targets)
        if used.targets:
            self.shadows.update(set(paths) - set(present))
            unmade = (goal for goal in goals if not any(re.search(r"\$@|-o |touch", line) for line in used.commands))
            self.shadows.update(self._path(folder, goal) for goal in unmade)
        for line in (
            used.commands + makefiles.used_by([goal for goal in goals if goal not in used.targets], new).commands
        ):
            await self.follow(line, folder)

    async def _package(self, arguments: Sequence[str], folder: str) -> bool:
        """Whether the arguments name a script."""
        for option, value in itertools.pairwise(arguments):
            if option in ("--prefix", "--cwd", "--dir", "-C", "-w", "--workspace"):
                folder = self._path(folder, value)
        path = self._path(folder, "package.json")
        old, new = (
            manifests.scripts_of(await self._versions.before(path)),
            manifests.scripts_of(self._versions.now(path)),
        )
        names = [name for word in arguments if (name := "test" if word == "t" else word) in old | new]
        for name in names:
            steps = [f"pre{name}", name, f"post{name}"]
            if name in old and not re.search(r"build|compile|generate|bundle", name):
                self.package_scripts[path].update(steps)
            for step in steps:
                await self.follow((old if name in old else new).get(step, ""), folder)
        if {"--workspaces", "-ws", "-r", "--recursive"} & set(arguments):
            self.package_scripts["*"].add("test")
            self.test_commands.append(set())
        return bool(names)

    def _path(self, folder: str, name: str) -> str:
        return posixpath.relpath(posixpath.join(self._versions.top, folder, name), self._versions.top)
