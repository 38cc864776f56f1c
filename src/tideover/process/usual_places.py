"""Where ordinary work writes outside its project: temporary folders, devices, caches and the active environment."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

_TEMPORARY = ("/tmp", "/var/tmp")
_LINUX = ("/dev", "/proc")  # a process names its threads, and a browser sets up its own sandbox, through /proc
_MACOS = ("/dev", "/var/folders", "~/Library/Caches", "~/Library/pnpm", "~/Library/Keychains")  # logins are kept there

# Variables that name a folder to write to, where the default is the cache folder, the project, or nothing.
_VARIABLES = """
    VIRTUAL_ENV CONDA_PREFIX UV_PROJECT_ENVIRONMENT XDG_RUNTIME_DIR PYTHONPYCACHEPREFIX PIP_CACHE_DIR UV_CACHE_DIR
    UV_PYTHON_INSTALL_DIR POETRY_CACHE_DIR PRE_COMMIT_HOME HF_HOME NPM_CONFIG_CACHE YARN_CACHE_FOLDER COREPACK_HOME
    DENO_DIR PLAYWRIGHT_BROWSERS_PATH CARGO_TARGET_DIR CCACHE_DIR SCCACHE_DIR GOCACHE GOMODCACHE GOTMPDIR
"""

# A program, the variable that moves its folder, and that folder.
_TOOLS = (
    ("npm", "npm_config_cache", "~/.npm"),
    ("pnpm", "PNPM_HOME", "{data}/pnpm"),
    ("yarn", "YARN_GLOBAL_FOLDER", "~/.yarn/berry"),
    ("bun", "BUN_INSTALL_CACHE_DIR", "~/.bun/install/cache"),
    ("uv", "", "{data}/uv"),
    ("pipenv", "WORKON_HOME", "{data}/virtualenvs"),
    ("hatch", "HATCH_DATA_DIR", "{data}/hatch"),
    ("conda", "", "~/.conda"),
    ("cargo", "CARGO_HOME", "~/.cargo"),
    ("rustup", "RUSTUP_HOME", "~/.rustup"),
    ("go", "", "{go}/pkg"),
    ("java", "GRADLE_USER_HOME", "~/.gradle"),
    ("java", "", "~/.m2"),
    ("sbt", "", "~/.sbt"),
    ("sbt", "", "~/.ivy2"),
    ("dotnet", "NUGET_PACKAGES", "~/.nuget"),
    ("dotnet", "", "~/.dotnet"),
    ("dotnet", "", "{data}/NuGet"),
    ("gem", "GEM_HOME", "~/.gem"),
    ("bundle", "BUNDLE_USER_HOME", "~/.bundle"),
    ("dart", "PUB_CACHE", "~/.pub-cache"),
    ("mix", "HEX_HOME", "~/.hex"),
    ("stack", "STACK_ROOT", "~/.stack"),
)

IN_THE_CACHE = ("pip", "uv", "pypoetry", "pre-commit", "huggingface", "ms-playwright", "puppeteer", "prisma")
"""Folders of the cache that the user will want where they always are, or whose tool ignores ``XDG_CACHE_HOME``."""


class UsualPlaces:
    """The places of one environment. Every path is free of links, and may not exist."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self.home = Path(os.path.realpath(env.get("HOME") or Path.home()))
        self.tmpdir = self._named("TMPDIR") or self._real("/tmp")
        self.temporary = {self.tmpdir, *map(self._real, _TEMPORARY)}
        self.cache = self._named("XDG_CACHE_HOME") or self._real("~/.cache")
        self.gnupg = self._named("GNUPGHOME") or self._real("~/.gnupg")
        self.system = [self._real(each) for each in (_MACOS if sys.platform == "darwin" else _LINUX)]

    def of_tools(self) -> Iterator[tuple[Path, bool]]:
        """Each folder, and whether it is in use: a variable names it, or its program is installed."""
        yield from ((folder, True) for name in _VARIABLES.split() if (folder := self._named(name)))
        data = self._named("XDG_DATA_HOME") or "~/.local/share"
        go = self._env.get("GOPATH", "").partition(os.pathsep)[0] or "~/go"
        for program, variable, default in _TOOLS:
            installed = shutil.which(program, path=self._env.get("PATH")) is not None
            yield self._named(variable) or self._real(default.format(data=data, go=go)), installed
        yield self._real("~/.cache"), False  # for tools that ignore XDG_CACHE_HOME

    def _named(self, variable: str) -> Path | None:
        """A relative value means a folder of the project, or is a word such as ``off``."""
        value = self._env.get(variable, "")
        return self._real(value) if value.startswith(("/", "~/")) else None

    def _real(self, path: str) -> Path:
        return Path(os.path.realpath(self.home / path.removeprefix("~/")))
