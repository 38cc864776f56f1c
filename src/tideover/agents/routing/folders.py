"""The folders in which agents look for a project's settings, and macOS's managed ones."""

import os
import plistlib
import pwd
from contextlib import suppress
from pathlib import Path
from xml.parsers.expat import ExpatError

from tideover.agents.routing import json_settings
from tideover.errors import TideoverError
from tideover.wires.payloads import Json, obj

MANAGED_PREFERENCES = Path("/Library/Managed Preferences")


def up_to_the_top(directory: Path) -> list[Path]:
    """The folder and those above it, up to the top of its repository. It is empty outside a repository."""
    upward = [directory, *directory.parents]
    return next((upward[: index + 1] for index, folder in enumerate(upward) if (folder / ".git").exists()), [])


def main_checkout(top: Path) -> Path:
    """For the top of a linked worktree, that of the checkout which it was made from. Any other stands for itself."""
    if (top / ".git").is_file():
        git_folder = top / json_settings.text_of(top / ".git").removeprefix("gitdir:").strip()
        if common := json_settings.text_of(git_folder / "commondir").strip():
            shared = (git_folder / common).resolve()
            return shared.parent if shared.name == ".git" else shared
    return top


def in_main_checkout(directory: Path) -> Path:
    """The folder that stands where ``directory`` does, in the checkout that its worktree was made from."""
    top = (up_to_the_top(directory) or [directory])[-1]
    return main_checkout(top) / directory.relative_to(top)


def managed_preferences(domain: str) -> Json:
    """What a configuration profile sets on macOS. The user's own profile beats the machine's."""
    if not MANAGED_PREFERENCES.exists():
        return {}
    found: Json = {}
    for folder in (MANAGED_PREFERENCES, MANAGED_PREFERENCES / pwd.getpwuid(os.getuid()).pw_name):
        file = folder / f"{domain}.plist"
        try:
            with suppress(FileNotFoundError):
                found |= obj(plistlib.loads(file.read_bytes()))
        except (OSError, ValueError, ExpatError):
            raise TideoverError(f"cannot read the managed settings in {file}; ask your administrator") from None
    return found
