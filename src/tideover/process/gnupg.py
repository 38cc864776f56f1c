"""Lets a guarded agent sign its commits, while the user's keys stay out of its reach.

gpg fails unless it can make lock files in its home. So it gets another, of links to the real one's files and to the
sockets of the user's gpg-agent, which knows their passphrase.
"""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tideover.process.spawn import capture


async def home_of_links(home: Path, temporary: Path, env: Mapping[str, str]) -> Path | None:
    """``None`` if the user has no key, or no gpg."""

    async def sockets_of(folder: Path, **variables: str) -> Path:
        asked = await capture(["gpgconf", "--list-dirs", "socketdir"], env={**env, **variables})
        return Path(os.fsdecode(asked.out.strip())) if asked.status == 0 else folder

    with contextlib.suppress(OSError):
        if any(home.glob("private-keys-v1.d/*")):
            theirs = await sockets_of(home)
            links = Path(tempfile.mkdtemp(prefix="gnupg-", dir=temporary))
            ours = await sockets_of(links, GNUPGHOME=str(links))
            for folder, entries in ((links, home.iterdir()), (ours, theirs.glob("S.*"))):
                for entry in entries:
                    if entry.suffix != ".lock":
                        with contextlib.suppress(FileExistsError):
                            (folder / entry.name).symlink_to(entry)
            return links
    return None
