"""What a pi run was asked to do. It is kept beside the session, for ``resume``."""

import os
from pathlib import Path

import msgspec

from tideover import config
from tideover.agents.pi.settings import THINKING_LEVELS
from tideover.errors import TideoverError

_FILE = "job.json"
_OURS = ("--mode", "-p", "--print", "--provider", "--model", "--api-key", "--agent-dir", "--no-session", "--session")


class Job(msgspec.Struct, kw_only=True):
    prompts: list[str]
    """The task, then its follow-ups."""
    directory: str
    thinking: str | None = None
    pi_arguments: list[str] = []
    output: str | None = None
    proxy: str | None = None
    config: str | None = None
    """The config file, if one was chosen. A resumed run must not go to another provider of the same name."""
    base: str | None = None
    """The commit that the run began on."""

    def check(self) -> None:
        if not all(prompt.strip() for prompt in self.prompts):
            raise TideoverError(
                "the prompt is empty; give it as an argument or, if it reads as an option, on standard input"
            )
        try:
            msgspec.json.encode(self)
        except UnicodeError:
            raise TideoverError("the prompt or a path is not valid UTF-8; convert it and try again") from None
        if not Path(self.directory).is_dir():
            raise TideoverError(f"there is no folder {self.directory}; create it, or give another with -C")
        if self.thinking is not None and self.thinking not in THINKING_LEVELS:
            level = self.thinking
            raise TideoverError(f"--thinking: unknown level {level!r}{config.suggest(level, THINKING_LEVELS)}")
        for argument in self.pi_arguments:
            if argument.partition("=")[0] in _OURS:
                raise TideoverError(f"tideover sets pi's {argument} itself; leave it out")

    def save(self, run_id: str) -> None:
        file = folder_of(run_id) / _FILE
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(msgspec.json.encode(self))


def folder_of(run_id: str) -> Path:
    return config.home() / "runs" / run_id


def load(prefix: str) -> tuple[str, Job]:
    """The id and job of the run on this machine whose id begins so."""
    files = [file for file in folder_of("").glob(f"*/{_FILE}") if file.parent.name.startswith(prefix.strip().lower())]
    if len(files) > 1:
        raise TideoverError(f"several runs begin with {prefix!r}; give more of the id")
    if not files:
        raise TideoverError(
            f"no pi session for a run {prefix!r} is kept in {config.home()}; "
            "only a `tideover run` can be resumed, on the machine where it ran"
        )
    try:
        return files[0].parent.name, msgspec.json.decode(files[0].read_bytes(), type=Job)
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
