"""What the user asked for."""

import os
from pathlib import Path

import msgspec

from tideover.budgets import MIB
from tideover.errors import TideoverError
from tideover.records import DEFAULT_AGENT

MAX_PROMPT = 8 * MIB
PROMPT_TOO_LONG = f"the prompt is over {MAX_PROMPT // MIB} MiB; put the text in a file, and name that in the prompt"


class RunSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of one run. Those from ``prompts`` on are for an agent, so ``exec`` has none of them."""

    directory: str | None
    """The user's folder. ``tideover.proxy`` has none."""
    worktree: bool = False
    base: str | None = None
    branch: str | None = None
    output: str | None = None
    on_end: str | None = None
    proxy: str | None = None
    config: str | None = None
    """The config file, if one was chosen. A resumed run must not go to another provider of the same name."""

    prompts: list[str] = []
    """The task, then its follow-ups."""
    agent: str | None = None
    """``None`` is tideover's own pi, with no set-up of the user's."""
    model: str | None = None
    provider: str | None = None
    """Set when the run begins, so that a change in the config file cannot send a resumed run elsewhere."""
    thinking: str | None = None
    arguments: list[str] = []
    """The first agent's own arguments."""
    fallback_agents: list[str] = []
    extra_usage: bool = False
    allow_write: list[str] = []
    setup: str | None = None
    until: str | None = None
    may_change: list[str] = []

    @property
    def agents(self) -> list[str]:
        """The first agent, then those that may take over."""
        return list(dict.fromkeys([self.agent or DEFAULT_AGENT, *self.fallback_agents]))

    @property
    def in_worktree(self) -> bool:
        return self.worktree or any(option is not None for option in (self.setup, self.base, self.branch))

    def check(self) -> None:
        """Raises ``TideoverError`` for what cannot work."""
        for prompt in self.prompts:
            check_prompt(prompt)
        if self.until is not None and not self.until.strip():
            raise TideoverError('--until is empty; give a command that passes when the work is done, like "make test"')
        for name in ("setup", "base", "branch"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise TideoverError(f"--{name} is empty; give it a value, or leave it out")
        commands = (self.until, self.setup, self.on_end, self.base, self.branch, self.model, *self.arguments)
        if any("\0" in text for text in commands if text):
            raise TideoverError("an option holds a NUL character, which no command can take; remove it")
        if self.may_change and self.until is None:
            raise TideoverError("--may-change names files of a check; give the check with --until")
        if self.directory is not None and not Path(self.directory).is_dir():
            raise TideoverError(f"there is no folder {self.directory}; create it, or give another with -C")
        if self.prompts:
            try:
                msgspec.json.encode(self)
            except UnicodeError:
                raise TideoverError("an argument or a path is not valid UTF-8; convert it and try again") from None


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise TideoverError(
            "the prompt is empty; give it as an argument or, if it reads as an option, on standard input"
        )
    try:
        size = len(prompt.encode())
    except UnicodeError:
        raise TideoverError("the prompt is not valid UTF-8; convert it and try again") from None
    if size > MAX_PROMPT:
        raise TideoverError(PROMPT_TOO_LONG)


def make_folder(folder: Path, fix: str, mode: int = 0o777) -> None:
    """Make a folder now, so that nothing fails for want of it when the work is done."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise TideoverError(f"cannot make the folder {folder}: {error.strerror}; {fix}") from None
    if not os.access(folder, os.W_OK):
        raise TideoverError(f"cannot write to {folder}; {fix}")
