"""The folder that a run works in, with its checkpoints."""

import asyncio
import contextlib
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from tideover.budgets import DAY, MINUTE, SECOND
from tideover.errors import TideoverError
from tideover.records import Change, Checkpoint, shortened
from tideover.workspace import diffs, ignored, left_out, opening, saving, seeding, worktree
from tideover.workspace.export import Export, first_filters
from tideover.workspace.git import Entry, GitError, is_among
from tideover.workspace.history import History, to_put_back
from tideover.workspace.repository import link_objects
from tideover.workspace.saving import Saved
from tideover.workspace.scan import Scanner, TooLargeError, our_paths
from tideover.workspace.store import By, Place, Snapshot, Store, Stored
from tideover.workspace.undo import Undo, put_back, undo

__all__ = ["GitError", "Place", "Saved", "Workspace"]

_FIRST_CHECKPOINT = MINUTE
_TO_FINISH = 1.5 * SECOND
"""For the tree and the commit, once the last file is in."""
_LONGEST = DAY
"""Stands for no limit, since a timer cannot be set for ever."""
_TASK_LENGTH = 1000


class Workspace:
    """Each method can be cancelled at any moment, and waits for any other, in this process or another.

    Unless it says otherwise, a method raises ``GitError`` or ``OSError``: also where there are no checkpoints.
    """

    def __init__(self, place: Place) -> None:
        self.place = place
        self.notes: list[str] = []
        """For the user, from ``prepare``."""
        self.missing: list[str] = []
        """The ignored folders of the user's checkout that the worktree lacks."""
        self.is_new_checkout = False
        """Whether ``prepare`` has checked a worktree out, so that no set-up has run there."""
        self.patch_notes: list[str] = []
        """What the latest patch lacks."""
        self._store = Store(Path(place.store))
        self._scanner = Scanner(self._store)
        self._last_history: tuple[list[Stored], History] | None = None
        self._owes_agent = False
        """A checkpoint of the agent's work was cut short. The next must not take that work for the check's."""

    @classmethod
    def load(cls, store: Path) -> "Workspace":
        found = Store(store)
        if not found.exists or not found.state.checkpoints:
            raise TideoverError("this run has no checkpoints; an earlier tideover ran it, or git was not installed")
        return cls(replace(found.state.place, store=str(store)))

    @property
    def directory(self) -> Path:
        return Path(self._store.state.directory if self._store.exists else self.place.worktree or self.place.origin)

    @property
    def top(self) -> Path:
        """What the paths of changes are relative to."""
        return self._store.top if self._store.exists else self.directory

    @property
    def branch(self) -> str | None:
        return opening.branch_of(self.place) if self.place.worktree else None

    @property
    def base_commit(self) -> str | None:
        return self._store.state.base_commit if self._store.exists else None

    @property
    def writable(self) -> list[Path]:
        """The folder, and the git folders that a commit there writes to."""
        repository = self._store.state.repository if self._store.exists else None
        folders = {Path(repository.common_dir), Path(repository.git_dir)} if repository else set()
        return [self.top, *sorted(folder for folder in folders if not folder.is_relative_to(self.top))]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        stored = self._store.state.checkpoints if self._store.exists else []
        return [Checkpoint(number, each.at, each.reason) for number, each in enumerate(stored)]

    async def prepare(self) -> None:
        """Make or reopen the worktree and the store, and take a checkpoint. Raises ``TideoverError``."""
        if not self.place.worktree and not shutil.which("git"):
            self.notes.append("Git is not installed, so there are no checkpoints, and the run cannot be undone.")
            return
        try:
            async with self._store.locked():
                if self.checkpoints and self._store.state.is_new:
                    self._store.write(replace(self._store.state, is_new=False))
                await self._open()
                await self._begin_lease()
        except (TimeoutError, TooLargeError) as error:
            why = str(error) or f"saving it takes over {_FIRST_CHECKPOINT:g} s"
            fix = "work in a project's own folder (-C), or list what needs no saving in a .gitignore"
            raise TideoverError(f"{self.top} is too large for a checkpoint: {why}; {fix}") from None
        except (GitError, OSError) as error:
            raise TideoverError(f"cannot take a checkpoint of {self.top} in {self.place.store}: {error}") from None

    async def checkpoint(
        self, reason: str, *, by: Literal["agent", "user", "check", "setup"] = "agent", within: float | None = None
    ) -> str:
        """Return the fingerprint. ``by`` made the changes since the last. Files not in ``within`` that time wait."""
        self._owes_agent |= by == "agent"
        until = _after(within)
        async with self._locked():
            return (await self._checkpoint(reason, "agent" if self._owes_agent else by, until)).fingerprint()

    async def fingerprint(self) -> str:
        """It changes with any file that is not ignored."""
        async with self._locked():
            return (await self._scanner.scan("agent", keep=False)).fingerprint()

    async def changes(self) -> list[Change]:
        async with self._history() as history:
            return await diffs.changes(self._store, history)

    async def diff(self, most: int) -> str:
        """The start of the changes, for a page. A file with a git filter is not shown, since that may encrypt it."""
        async with self._history() as history:
            work = await diffs.work_alone(self._store, history)
            secret = await first_filters(self._store, history, work) if work and self._store.state.filters else {}
            text = (await diffs.show(self._store, work, "--patch", without=secret))[:most].decode(errors="replace")
            return text.encode()[:most].decode(errors="ignore")

    async def patch(self, *, within: float | None = None, most: int | None = None) -> bytes:
        """What may leave the machine. Whole files are left out to keep it in time and under ``most`` bytes."""
        until = _after(within)
        async with self._history() as history:
            export = Export(self._store, history, until)
            patch = await export.patch(most)
            self.patch_notes = left_out.notes(export.left_out, "the patch")
            return patch

    async def show(self, *options: str, at: int | None = None) -> bytes:
        """What ``git diff`` prints with these options, up to a checkpoint or to the present of an unfinished run."""
        async with self._locked():
            snapshots, at_work = self._store.snapshots(), self._store.state.at_work
            if at is not None:
                snapshots = snapshots[: self._known(at) + 1]
            elif at_work and opening.is_ours(self._store):
                snapshots.append(await self._scanner.scan(at_work))
            work = await diffs.work_alone(self._store, await History.of(self._store, snapshots))
            return await diffs.show(self._store, work, "--find-renames", *options)

    async def undo(self, to: int = 0, *, dry_run: bool = False) -> Undo:
        async with self._locked():
            if not self.place.worktree and not dry_run:
                self.top.mkdir(parents=True, exist_ok=True)
            if not opening.is_ours(self._store):
                raise GitError("its folder is gone, or another run has it now")
            return await undo(self._store, self._known(to), dry_run=dry_run)

    async def original(self, path: str) -> tuple[bytes, int] | None:
        """A file's content and git mode before the run, or as the user last left it."""
        async with self._history() as history:
            git, (earlier, _) = self._store.git(), to_put_back(history.files, 0)
            path = next((each for each in earlier if left_out.readable(each) == path), path)
            entry = earlier.get(path, history.latest.extras.entry(path))
            if path not in earlier and not (entry and entry.mode):
                line = await git.text("--literal-pathspecs", "ls-tree", "-z", history.latest.tree, "--", path)
                entry = Entry(*line.split()[0:3:2]) if line.split()[1:2] == ["blob"] else None
            return (await diffs.content(self._store, entry), int(entry.mode, 8)) if entry and entry.mode else None

    async def ignored_made_by_agent(self) -> list[str]:
        """Files, and folders with a slash. Caches and installed packages do not count."""
        async with self._history() as history:
            made = (path for path, (old, new) in history.ignored_changes().items() if new and not old)
            return [path for path in made if not ignored.is_cache(self.top, path)]

    async def apply(self, patch: bytes) -> None:
        """Apply another machine's patch as the agent's work. Raises ``TideoverError``."""
        if not patch.strip():
            return
        try:
            async with self._locked():
                repository = self._store.state.repository
                git = (repository.git if repository else self._store.git()).using("apply.ignoreWhitespace=no")
                # Git refuses to write outside the folder or into .git, but would copy a file from there.
                if re.search(rb"(?m)^(copy|rename) (from|old) ", patch):
                    raise GitError("it copies or renames a file, which no patch of tideover's does")
                for line in await git.fields("apply", "--numstat", "-z", stdin=patch):
                    if is_among(path := line.split("\t", 2)[2], our_paths(self._store)):
                        raise GitError(f"it writes to {path}, which is tideover's own")
                    if worktree.is_agents_setting(path):
                        raise GitError(
                            f"it changes {path}, where an agent's settings can name an address or a command. "
                            "Read that part, make the change yourself if you want it, and take it out of the patch"
                        )
                await git.run("apply", "--whitespace=nowarn", stdin=patch)
                await self._scanner.record(await self._scanner.scan("agent"), "work from another machine")
        except (GitError, OSError) as error:
            raise TideoverError(f"cannot apply the patch in {self.top}: {error}") from None

    async def save(self, *, completed: bool, task: str, answer: str | None, within: float) -> Saved:
        """Take the last checkpoint, and put the work on the run's ref or branch. Safe to repeat. Never raises."""
        saved, until = Saved(), _after(max(within - _TO_FINISH, within / 2))
        if not Path(self.place.store, "state.json").exists():
            return saved
        try:
            async with asyncio.timeout(min(within, _LONGEST)), self._store.locked():
                if self._store.state.checkpoints:
                    await self._save(saved, completed, task, answer, until)
        except TimeoutError:
            saved.is_whole = False
        except (GitError, OSError, TideoverError) as error:
            what = "The work is not on its branch" if self.place.worktree else "The last changes may not be saved"
            saved.problem = left_out.readable(f"{what}: {str(error).rstrip('.')}. The files are in {self.top}.")
        return saved

    async def discard(self) -> None:
        """Take back ``prepare``, for a lease that never began. It removes nothing that an agent has worked on."""
        with contextlib.suppress(GitError, OSError):
            if not Path(self.place.store).is_dir():
                return
            async with self._store.locked():
                if self.checkpoints and self.top.is_dir():
                    last, now = self._store.snapshot(-1), await self._scanner.scan("agent", keep=False)
                    if (last.tree, last.git) != (now.tree, now.git):
                        return  # an earlier lease's work, if a power cut ended that
                    self._store.write(replace(self._store.state, at_work=None))
                await opening.discard(self._store)

    async def _open(self) -> None:
        if not self.place.worktree:
            await opening.in_place(self._store, self.place)
            return
        try:
            furnished, self.is_new_checkout = await opening.in_worktree(self._store, self.place)
        except (GitError, OSError) as error:
            if self.checkpoints:
                raise TideoverError(f"cannot go on in the worktree of run {self.place.run_id}: {error}") from None
            if self._store.exists:
                await opening.discard(self._store)
            raise TideoverError(f"cannot make a worktree from {self.place.origin}: {error}") from None
        self.notes += furnished.notes
        self.missing = [left_out.readable(path) for path in furnished.missing]

    async def _begin_lease(self) -> None:
        store, state = self._store, self._store.state
        state.place = self.place
        if state.checkpoints:
            if state.repository and state.repository.exists():
                await link_objects(state.repository.objects, store.objects)
            if state.at_work and self.is_new_checkout:  # the branch lacks what was done since it was last saved
                work = (await History.of(store, store.snapshots())).work
                await put_back(store, {path: new for path, (_, new) in work.items() if not new or new.mode}, {})
            elif state.at_work:
                await self._checkpoint("found on resuming", state.at_work, thorough=True)
            state.at_work = "agent"
            first = await self._checkpoint("resumed", "user", thorough=True)
        else:
            async with asyncio.timeout(_FIRST_CHECKPOINT):
                await seeding.seed(store)
                first = await self._scanner.scan("user", thorough=True)
            state.at_work = "agent"
            if state.base_commit is None:
                state.base_commit = first.git.head.commit if first.git else None
                await self._scanner.record(first, "start")
            else:
                await seeding.take_over(store, self._scanner, first)
        self.notes += left_out.notes(_not_saved(first), "the checkpoints")
        if (stamps := await ignored.stamps_in(store.top, first.extras.ignored_paths())) != store.watched():
            store.write(replace(store.state, watched=store.put(stamps)))

    async def _checkpoint(self, reason: str, by: By, until: float | None = None, *, thorough: bool = False) -> Snapshot:
        snapshot = await self._scanner.scan(by, until=until, thorough=thorough)
        self._store.state.is_new &= by != "agent"
        await self._scanner.record(snapshot, reason)
        self._owes_agent = by == "agent" and left_out.NO_TIME in _not_saved(snapshot).values()
        return snapshot

    async def _save(self, saved: Saved, completed: bool, task: str, answer: str | None, until: float | None) -> None:
        store, state = self._store, self._store.state
        if store.top.is_dir() and not opening.is_ours(store):
            saved.ref = None if completed else f"refs/heads/{self.branch}"
            return
        last = await self._checkpoint("end", "agent", until, thorough=True)
        state.at_work = None
        store.write()
        history = await History.of(store, store.snapshots())
        saved.notes += saving.remarks(store, history, await ignored.changed_since(store.top, store.watched()))
        if state.repository and last.git and self.branch:
            # The branch takes the place of refs/tideover/ID, which git would choose first for the name tideover/ID.
            ref, export = f"refs/heads/{self.branch}", Export(store, history, until)
            parts = (
                answer or "",
                f"Task: {shortened(task.strip(), _TASK_LENGTH)}",
                f"Work of tideover run {state.place.run_id}.",
            )
            body = "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"
            await saving.commit(store, state.repository, history, export, ref, body, saved)
            saved.ref = None if completed else ref
            store.record(replace(last, git=await self._scanner.git_state()), "end", amend=True)
        elif self.branch:
            raise GitError("its repository is gone or damaged")
        elif state.repository and last.git and not completed:
            await saving.keep(store, state.repository, Export(store, history, until), last.git.head, saved)
        else:
            lacking = {path: why for path, why in _not_saved(last).items() if path in history.touched}
            saved.lacks(lacking, "the checkpoints")
        if not self.branch:
            saved.notes += await saving.swept_in(store, history)

    def _known(self, number: int) -> int:
        if not 0 <= number < len(self.checkpoints):
            raise TideoverError(
                f"run {self.place.run_id} has the checkpoints 0 to {len(self.checkpoints) - 1}, not {number}"
            )
        return number

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        async with self._store.locked():
            if not self.checkpoints:
                raise GitError("there are no checkpoints")
            yield

    @contextlib.asynccontextmanager
    async def _history(self) -> AsyncIterator[History]:
        async with self._locked():
            checkpoints = list(self._store.state.checkpoints)
            if self._last_history is None or self._last_history[0] != checkpoints:
                self._last_history = checkpoints, await History.of(self._store, self._store.snapshots())
            yield self._last_history[1]


def _not_saved(snapshot: Snapshot) -> dict[str, str]:
    return {path: why.reason for path, why in snapshot.extras.unsaved.items() if why.reason != left_out.IGNORED}


def _after(seconds: float | None) -> float | None:
    return None if seconds is None else asyncio.get_running_loop().time() + min(seconds, _LONGEST)
