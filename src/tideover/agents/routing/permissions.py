"""What an agent may do under ``run``. Each agent's own ``permissions`` module decides it, by the same rules.

Nobody is there to approve a tool, so an agent that would ask by default is allowed to edit and to run commands.
A limit that the user has set is kept, and what the user wants to be asked about is refused.
"""

from dataclasses import dataclass, field

from tideover.errors import TideoverError
from tideover.wires.payloads import Json

MAY_WORK = "may read, edit and run commands"


@dataclass(frozen=True, slots=True, kw_only=True)
class Permissions:
    arguments: list[str] = field(default_factory=list)
    """For each ordinary launch."""
    settings: Json = field(default_factory=dict)
    """For each ordinary launch too, in the agent's own format."""
    summary: str
    """A phrase that follows the agent's name, such as "may read, edit and run commands"."""
    own_sandbox: bool = False
    """The agent's own sandbox is on. It cannot start inside the write guard."""
    notes: list[str] = field(default_factory=list)


def of_flags(flags: list[str]) -> str:
    """The summary for an agent whose own arguments take the place of our permissions."""
    return f"has the permissions of your {' and '.join(flags)}"


def summary(*, edits: bool, runs: bool) -> str:
    """For an agent that may do at least one of the two."""
    if edits and runs:
        return MAY_WORK
    allowed, limited = ("edit", "commands") if edits else ("run commands", "edits")
    return f"may read and {allowed}, and your settings limit its {limited}"


def powerless(title: str, cause: str, fix: str) -> TideoverError:
    return TideoverError(f"{title} could neither edit files nor run commands, since {cause}. {fix}")
