"""Finds pi, and installs it in the user's cache on first use, with a Node for it if the machine's is too old."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from tideover import config
from tideover.errors import TideoverError
from tideover.files import locked
from tideover.process.spawn import capture

PI_VERSION = "1.10.0"
NODE_NEEDED = (22, 19)
NODE_SERIES = "24"
_PI_PACKAGE = "@earendil-works/pi-coding-agent"
_DONE = ".installed"

Say = Callable[[str], None]


def chosen_pi() -> Path | None:
    """The executable that ``TIDEOVER_PI`` names."""
    name = os.environ.get("TIDEOVER_PI")
    if not name:
        return None
    if (found := shutil.which(config.absolute(name) if "/" in name else name)) is None:
        raise TideoverError(f"TIDEOVER_PI names {name}, which is not an executable; unset it to use the pinned pi")
    return Path(found).absolute()


def pi_folder() -> Path:
    return config.cache() / f"pi-{PI_VERSION}"


def is_installed(folder: Path) -> bool:
    return (folder / _DONE).exists()


async def find_node() -> Path | None:
    """A Node that is new enough and has its npm: ours if we have one, else the machine's."""
    if is_installed(node_folder()):
        return node_folder() / "bin/node"
    found = shutil.which("node")
    return Path(found) if found and shutil.which("npm") and await node_version(Path(found)) >= NODE_NEEDED else None


async def node_version(node: Path) -> tuple[int, ...]:
    try:
        said = (await capture([node, "--version"])).out
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"\d+", said)[:3]))


async def pi_command(say: Say) -> list[str]:
    """The command that starts pi. Our Node stays off ``PATH``, so that the agent's tools find the user's own."""
    chosen = chosen_pi()
    if chosen is not None and chosen.resolve().suffix != ".js":
        return [str(chosen)]
    node = await ensure_node(say)
    if chosen is not None:
        return [str(node), str(chosen.resolve())]
    await npm_install(node, pi_folder(), [f"{_PI_PACKAGE}@{PI_VERSION}", "--ignore-scripts"], f"pi {PI_VERSION}", say)
    return [str(node), str((pi_folder() / "node_modules/.bin/pi").resolve())]


async def ensure_node(say: Say) -> Path:
    if node := await find_node():
        return node
    await conda_install(node_folder(), f"nodejs {NODE_SERIES}.*", f"Node {NODE_SERIES}", say)
    return node_folder() / "bin/node"


async def conda_install(folder: Path, spec: str, what: str, say: Say) -> None:
    """In a process of its own, which spares this one the installer's threads and memory."""
    command = [sys.executable, "-P", "-m", "tideover.agents.pi.conda", spec, str(folder)]
    await _install(folder, command, dict(os.environ), what, say)


async def npm_install(node: Path, folder: Path, arguments: list[str], what: str, say: Say) -> None:
    env = {**os.environ, "PATH": os.pathsep.join([str(node.parent), os.environ.get("PATH", os.defpath)])}
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    npm = shutil.which("npm", path=env["PATH"]) or "npm"
    await _install(folder, [npm, "install", "--prefix", str(folder), *quiet, *arguments], env, what, say)


def node_folder() -> Path:
    return config.cache() / f"node-{NODE_SERIES}"


async def _install(folder: Path, command: list[str], env: dict[str, str], what: str, say: Say) -> None:
    if is_installed(folder):
        return
    say_once = functools.cache(lambda: say(f"Waiting for another tideover, which is installing {what}."))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        async with locked(Path(f"{folder}.lock"), say_once):
            if is_installed(folder):
                return
            say(f"Installing {what} in {folder}. This happens once.")
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted install left
            folder.mkdir()
            done = await capture(command, env=env, directory=folder, merge_stderr=True)
            if done.status:
                problem = "\n".join(done.out.decode(errors="replace").strip().splitlines()[-6:])
                raise TideoverError(
                    f"could not install {what}: {problem}\n"
                    "Check the network and try again, or name a pi of your own in TIDEOVER_PI."
                )
            (folder / _DONE).touch()
    except OSError as error:
        raise TideoverError(f"could not install {what} in {folder}: {error.strerror}") from None
