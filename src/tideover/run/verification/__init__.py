"""Verifies a pass: runs the check once more, with its own files as they were when the run began.

``table`` has the usual names. ``reach`` follows the command, ``own_files`` picks among the agent's changes, with
``manifests`` and ``makefiles`` for the files that count only in part, and ``run.swap`` exchanges them for one run.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tideover.run.check import CheckResult
from tideover.run.swap import swapped
from tideover.run.verification import table
from tideover.run.verification.own_files import stand_ins
from tideover.run.verification.versions import Versions
from tideover.workspace.ignored import is_generated
from tideover.workspace.workspace import Workspace


@dataclass(frozen=True)
class Verification:
    changed_files: list[str]
    """Those of the check's own files that the agent changed, added or removed."""
    needs_ignored: list[str]
    """After a failure in a worktree: the agent's ignored files that it may be due to, since a merge would lack them."""
    result: CheckResult | None
    """``None`` if there was no reason to run the check again."""
    notes: list[str] = field(default_factory=list)


async def verify(
    command: str,
    workspace: Workspace,
    *,
    may_change: Sequence[str],
    folder: Path,
    run: Callable[[], Awaitable[CheckResult]],
) -> Verification:
    """The agent's files are kept in ``folder`` while ``run`` runs. Raises ``OSError`` if they cannot be exchanged."""
    top = workspace.top.resolve()
    made = (path.rstrip("/") for path in await workspace.ignored_made_by_agent())
    ignored = [path for path in made if not is_generated(path)]
    files = await Versions.of(workspace, [path for path in ignored if not (top / path).is_dir()])
    own, in_the_way = await stand_ins(command, files, may_change)
    hidden = [path for path in ignored if path not in own and path not in in_the_way] if workspace.branch else []
    if not own and not hidden:
        return Verification([], [], None)
    with swapped(top, own | dict.fromkeys(in_the_way), hidden, folder) as notes:
        result = await run()
    only_tests = not hidden and all(map(table.is_test, own))
    if not result.passed and only_tests and table.FOUND_NO_TESTS.search(result.output):
        result = replace(result, passed=True, problem="")  # the command picks none of the old tests
    mentioned = [path for path in hidden if Path(path).name in result.output]
    return Verification(list(own), [] if result.passed else mentioned or hidden, result, notes)
