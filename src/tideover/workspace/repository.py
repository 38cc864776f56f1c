"""The user's repository: where it is, its branches and index, and a copy from which a deleted ``.git`` comes back."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tideover.budgets import MIB
from tideover.workspace.git import Git, GitError, paced

TO_BE_ADDED = "Nn"
"""Our tags for an entry of ``git add --intent-to-add``. As in ``git ls-files -v``, lower case is assume-unchanged."""

_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
_COPIED = ("HEAD", "config", "packed-refs", "shallow", "refs", "reftable", "info", "hooks", "logs/refs/stash")
_MOST_COPIED = 256 * MIB


class Head(Struct, frozen=True):
    branch: str | None
    """Its whole ref, or ``None`` if HEAD is detached."""
    commit: str | None


class Repository(Struct, frozen=True):
    top: str
    git_dir: str
    common_dir: str
    """Differs from ``git_dir`` in a linked worktree."""
    object_format: str

    @classmethod
    async def around(cls, directory: Path) -> "Repository":
        """Raises ``GitError`` if there is none."""
        asked = ("--show-toplevel", "--absolute-git-dir", "--git-common-dir", "--show-object-format")
        answers = (await Git(directory).text("rev-parse", *asked)).split("\n")
        if len(answers) != len(asked):
            raise GitError("its path has a line break")
        top, git_dir, common_dir, object_format = answers
        return cls(top, git_dir, str((directory / common_dir).resolve()), object_format)

    @property
    def git(self) -> Git:
        """It names its folders, or git would find an outer repository once the agent has deleted ``.git``."""
        return Git(Path(self.top)).using(GIT_DIR=self.git_dir, GIT_WORK_TREE=self.top, GIT_INDEX_FILE=self.index)

    @property
    def index(self) -> Path:
        return Path(self.git_dir, "index")

    @property
    def objects(self) -> Path:
        return Path(self.common_dir, "objects")

    def exists(self) -> bool:
        return Path(self.git_dir, "HEAD").exists() and self.objects.is_dir()

    def oid_of_empty(self, kind: str) -> str:
        return hashlib.new(self.object_format, f"{kind} 0\0".encode()).hexdigest()

    def operation(self) -> str | None:
        """The git command that has stopped half way, if any."""
        return next((name for file, name in _OPERATIONS.items() if Path(self.git_dir, file).exists()), None)

    async def refs(self) -> tuple[Head, dict[str, str]]:
        """HEAD, and the commits of the branches and the stash."""
        git, refs, head = self.git, {}, None
        listing = await git.text("for-each-ref", "--format=%(HEAD)%(objectname) %(refname)", "refs/heads", "refs/stash")
        for line in filter(None, listing.split("\n")):
            commit, ref = line[1:].split(" ")
            refs[ref] = commit
            if line[0] == "*":
                head = Head(ref, commit)
        return head or Head(await git.answer("symbolic-ref", "--quiet", "HEAD"), await git.commit_of("HEAD")), refs

    async def mark_intents(self, lines: list[str]) -> list[str]:
        """Tag the lines of ``git ls-files -s -v`` that only stand for a file to be added."""
        empty = self.oid_of_empty("blob")
        if not any(empty in line for line in lines):
            return lines
        asked = ("--cached", "--ita-invisible-in-index", "--name-only", "--ignore-submodules=none", "-z")
        added = set(await self.git.fields("diff-index", *asked, self.oid_of_empty("tree")))
        return [
            TO_BE_ADDED[line[0].islower()] + line[1:] if empty in line and path_in(line) not in added else line
            for line in lines
        ]

    def copy_to(self, copy: Path) -> None:
        """Keep what makes ``.git`` a repository, but for its objects and index."""
        shutil.rmtree(copy, ignore_errors=True)
        (copy / "logs/refs").mkdir(parents=True)
        for name in _COPIED:
            with contextlib.suppress(OSError):  # each is optional, and the user's git may be changing it
                if (source := Path(self.common_dir, name)).is_dir():
                    shutil.copytree(source, copy / name, symlinks=True, ignore=shutil.ignore_patterns("*.sample"))
                else:
                    shutil.copy2(source, copy / name)

    async def rebuild(self, copy: Path, objects: Path) -> None:
        """Put back what ``.git`` lacks, and replace nothing. HEAD comes last, as it makes that a repository."""
        await link_objects(objects, self.objects, at_any_size=True)
        for source in sorted(copy.rglob("*"), key=lambda source: (source.name == "HEAD", source)):
            if not os.path.lexists(target := Path(self.common_dir, source.relative_to(copy))):
                if source.is_dir() and not source.is_symlink():
                    target.mkdir()
                else:
                    shutil.copy2(source, target, follow_symlinks=False)


def path_in(line: str) -> str:
    """Of a line of ``git ls-files -s``."""
    return line.partition("\t")[2]


async def link_objects(source: Path, target: Path, *, at_any_size: bool = False) -> bool:
    """Give ``target`` the objects of ``source``, by hard links or else copies. False if they are too many to copy."""
    target.mkdir(parents=True, exist_ok=True)
    to_copy: list[tuple[str, str, int]] = []
    for folder in _object_folders(source):
        (destination := target / folder.name).mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # here and below, the user's `git gc` may be at work
            # A pack goes before its index, by which git finds it.
            async for file in paced(sorted(os.scandir(folder), key=lambda file: file.name.endswith(".idx"))):
                if file.name.startswith(("tmp", ".", "multi-pack-index")):
                    continue
                try:
                    os.link(file.path, new := f"{destination}/{file.name}")
                except (FileExistsError, FileNotFoundError):
                    pass
                except OSError:
                    if not os.path.lexists(new):
                        to_copy.append((file.path, new, file.stat().st_size))
    if not at_any_size and sum(size for *_, size in to_copy) > _MOST_COPIED:
        return False
    async for old, new, _ in paced(to_copy):
        with contextlib.suppress(FileNotFoundError):
            Path(shutil.copy2(old, target / f"tmp_tideover_{os.getpid()}")).replace(new)
    return True


def _object_folders(objects: Path) -> Iterator[Path]:
    yield from objects.glob("[0-9a-f][0-9a-f]")
    yield from objects.glob("pack")
    with contextlib.suppress(FileNotFoundError):
        for line in os.fsdecode((objects / "info/alternates").read_bytes()).splitlines():
            if line and not line.startswith("#"):
                yield from _object_folders(objects / line)
