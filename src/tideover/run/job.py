"""What a run was asked to do. An agent's job is kept beside its session, for ``resume``."""

import os
from pathlib import Path

import msgspec

from tideover import config
from tideover.errors import TideoverError

_FILE = "job.json"


class Job(msgspec.Struct, kw_only=True):
    """Where a run works, and what happens when it ends."""

    directory: str | None
    """The user's folder. ``tideover.proxy`` has none."""
    worktree: bool = False
    output: str | None = None
    on_end: str | None = None
    proxy: str | None = None
    config: str | None = None
    """The config file, if one was chosen. A resumed run must not go to another provider of the same name."""
    base: str | None = None
    """The commit that the run began on."""

    def without_agent(self) -> "Job":
        return Job(**{name: getattr(self, name) for name in Job.__struct_fields__})

    def check(self) -> None:
        if self.directory is not None and not Path(self.directory).is_dir():
            raise TideoverError(f"there is no folder {self.directory}; create it, or give another with -C")


class AgentJob(Job, kw_only=True):
    prompts: list[str]
    """The task, then its follow-ups."""
    agent: str | None = None
    """``None`` is the default agent, with no set-up of the user's."""
    model: str | None = None
    provider: str | None = None
    """Set when the run begins, so that a change in the config file cannot send a resumed run elsewhere."""
    thinking: str | None = None
    arguments: list[str] = msgspec.field(default_factory=list, name="pi_arguments")
    """The agent's own arguments. The stored name is that of the first release."""
    until: str | None = None
    check_rounds: int = 0
    """How often the command of ``--until`` has run, under all the leases so far."""

    def check(self) -> None:
        for prompt in self.prompts:
            check_prompt(prompt)
        if self.until is not None and not self.until.strip():
            raise TideoverError('--until is empty; give a command that passes when the work is done, like "make test"')
        try:
            msgspec.json.encode(self)
        except UnicodeError:
            raise TideoverError("an argument or a path is not valid UTF-8; convert it and try again") from None
        super().check()

    def save(self, run_id: str) -> None:
        file = folder_of(run_id) / _FILE
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(file)


def check_prompt(prompt: str) -> None:
    if not prompt.strip():
        raise TideoverError(
            "the prompt is empty; give it as an argument or, if it reads as an option, on standard input"
        )
    try:
        prompt.encode()
    except UnicodeError:
        raise TideoverError("the prompt is not valid UTF-8; convert it and try again") from None


def folder_of(run_id: str) -> Path:
    return config.home() / "runs" / run_id


def load(prefix: str) -> tuple[str, AgentJob]:
    """The id and job of the run on this machine whose id begins so."""
    files = [file for file in folder_of("").glob(f"*/{_FILE}") if file.parent.name.startswith(prefix.strip().lower())]
    if len(files) > 1:
        raise TideoverError(f"several runs begin with {prefix!r}; give more of the id")
    if not files:
        raise TideoverError(
            f"no session of a run {prefix!r} is kept in {config.home()}; "
            "only a `tideover run` can be resumed, on the machine where it ran"
        )
    try:
        return files[0].parent.name, msgspec.json.decode(files[0].read_bytes(), type=AgentJob)
    except (OSError, msgspec.DecodeError) as error:
        raise TideoverError(f"cannot read {files[0]}: {error}") from None


def writable(folder: Path, fix: str) -> None:
    """Make a folder now, so that nothing fails for want of it when the work is done."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TideoverError(f"cannot make the folder {folder}: {error.strerror}; {fix}") from None
    if not os.access(folder, os.W_OK):
        raise TideoverError(f"cannot write to {folder}; {fix}")
