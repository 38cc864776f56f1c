"""Finds settings that an agent would lose in a new worktree.

A worktree lacks the uncommitted edits of tracked files, and the files above the repository.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tideover.agents.routing.router import Router
from tideover.errors import TideoverError


async def compare(router: Router, inner: list[Router], origin: Path, *, chosen: bool) -> list[str]:
    """A loss is an error for the command's own agent, and a warning for the ``inner`` ones that a script may start.

    With a ``chosen`` provider, the agent's own address does not matter.
    """
    if router.name and (problem := await _loss(router, origin, chosen=chosen)):
        raise TideoverError(problem)
    warnings: list[str] = []
    for each in inner:
        with suppress(TideoverError):  # its shim reports a file that cannot be read
            warnings += filter(None, [await _loss(each, origin, chosen=chosen)])
    return warnings


async def _loss(router: Router, origin: Path, *, chosen: bool) -> str:
    situation = replace(router.situation, may_ask=False)
    theirs, ours = (type(router)(replace(situation, directory=folder)) for folder in (origin, situation.directory))
    lost = [f"have the rule `{rule}`" for rule in sorted(theirs.limits() - ours.limits())]
    if not chosen:
        own, new = [(await each.destinations())[0].request for each in (theirs, ours)]
        host, new_host = (each.record(situation.config).host for each in (own, new))
        if host != new_host or len({own.base_url, new.base_url} - {None}) > 1:
            lost.insert(0, f"call {host or own.name}")
    if not lost:
        return ""
    return (
        f"{router.title} would not {lost[0]} in the worktree, as it does in {origin}. "
        "Commit that setting, move it to the agent's user settings, or leave out --worktree."
    )
