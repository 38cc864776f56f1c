"""The files through which we give orders to an agent's hooks, and learn that they ran.

``hook.sh`` reads them for Claude Code, Codex and Gemini CLI, and ``hooks.mjs`` for OpenCode and pi. A notice is a
file, and whoever removes it owns it: a hook to deliver it, or we to withdraw it.
"""

import contextlib
import itertools
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from tideover.budgets import MAX_LEASE
from tideover.files import write_atomic
from tideover.wires.payloads import Json, dump

When = Literal["now", "after_tool"] | None
_SCRIPT = Path(__file__).with_name("hook.sh")
_CHILD_RUN = r"\btideover\s+(run|exec|resume|batch)\s"
"""A command that has a lease of its own, and must live to wind it down."""


class Hooks:
    """Starts with no orders, whatever an earlier lease left. A full disk loses an order, and does not end the run."""

    def __init__(self, folder: Path, on_delivered: Callable[[str], None]) -> None:
        self.folder = folder
        self.tools_are_off = False
        self._on_delivered = on_delivered
        self._waiting: dict[str, Path] = {}
        self._serial = itertools.count()
        shutil.rmtree(folder, ignore_errors=True)

    def command(self, event: str, *more: str) -> str:
        return shlex.join(["/bin/sh", str(_SCRIPT), str(self.folder), event, *more])

    def inline(self, event: str, *more: str) -> str:
        """The same for an agent that gives its hooks to sh, which then need not start another."""
        return f"{shlex.join(['set', '--', str(self.folder), event, *more])}; . {shlex.quote(str(_SCRIPT))}"

    def table(self, commands: dict[str, str]) -> Json:
        """The ``hooks`` of an agent's settings, with a command for each event."""
        return {event: [{"hooks": [{"type": "command", "command": command}]}] for event, command in commands.items()}

    def prepare(self, tool_timeout: float) -> None:
        """Before a launch. Raises ``OSError``."""
        self.folder.mkdir(parents=True, exist_ok=True)
        limits = {"toolTimeout": tool_timeout, "childRun": _CHILD_RUN, "childTimeout": MAX_LEASE}
        (self.folder / "limits.json").write_bytes(dump(limits))

    def brief(self, text: str) -> None:
        """Have ``text`` go to the model at each launch."""
        self._put("briefing", _escaped(text))

    def notify(self, key: str, text: str) -> None:
        self._withdraw(key)
        if self._put(name := f"notice-{next(self._serial):09}", _escaped(text)):
            self._waiting[key] = self.folder / name

    def report_deliveries(self) -> None:
        for key in [key for key, file in self._waiting.items() if not file.exists()]:
            self._withdraw(key)

    def withdraw(self) -> None:
        for key in [*self._waiting]:
            self._withdraw(key)

    def turn_tools_off(self, reason: str) -> None:
        self.tools_are_off = True
        self._put("tools-off", reason.encode())

    def hold(self, when: When) -> None:
        """The hook after a tool turns ``hold-next`` into ``hold``, so no lag of ours lets the next tool slip by."""
        with contextlib.suppress(OSError):
            if when != "now":
                for name in ("hold-next", "hold"):
                    (self.folder / name).unlink(missing_ok=True)
            if when is not None:
                (self.folder / ("hold" if when == "now" else "hold-next")).touch()

    def ran(self) -> bool:
        return (self.folder / "started").exists()

    def refuse_tools(self) -> bool:
        return self.ran() and (self.folder / "tools-off").exists()

    def _withdraw(self, key: str) -> None:
        if (file := self._waiting.pop(key, None)) is not None:
            with contextlib.suppress(OSError):
                try:
                    file.unlink()
                except FileNotFoundError:
                    self._on_delivered(key)

    def _put(self, name: str, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomic(self.folder / name, data)
            return True
        return False


def _escaped(text: str) -> bytes:
    """What goes between the quotes of a JSON string, so that a shell can join such texts."""
    return dump(text)[1:-1]
