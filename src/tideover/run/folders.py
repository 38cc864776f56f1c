"""Where a run's own files are on this machine."""

from collections.abc import Iterator
from pathlib import Path

from tideover import config
from tideover.errors import TideoverError


def folder_of(run_id: str) -> Path:
    """The run's state, log, checkpoints and sessions."""
    return _home_of(run_id) / "runs" / run_id


def worktree_of(run_id: str) -> Path:
    earlier = _home_of(run_id) / "worktrees" / run_id
    return earlier if earlier.exists() or _home_of(run_id) != config.home() else config.worktrees() / run_id


def childrens_home(run_id: str) -> Path:
    """``TIDEOVER_HOME`` for the runs that start inside this one, since its write guard keeps them out of ours."""
    return _home_of(run_id) / "children" / run_id


def find(prefix: str) -> str:
    """The id of the run on this machine that begins so."""
    start = prefix.strip().lower()
    found = {run.name for home in _homes(config.home()) for run in home.glob("runs/*") if run.name.startswith(start)}
    if not start or not found:
        raise TideoverError(f"no files of a run {prefix!r} are kept in {config.home()}; `tideover runs` lists the runs")
    if len(found) > 1:
        raise TideoverError(f"several runs begin with {prefix!r}; give more of the id")
    return found.pop()


def _home_of(run_id: str) -> Path:
    return next((home for home in _homes(config.home()) if (home / "runs" / run_id).is_dir()), config.home())


def _homes(home: Path) -> Iterator[Path]:
    yield home
    for inner in home.glob("children/*"):
        yield from _homes(inner)
