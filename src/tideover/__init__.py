"""Runs your coding agent unattended: by morning the work is done or explained, and nothing is lost."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tideover.api import Endpoint, arun, proxy, run
    from tideover.errors import TideoverError
    from tideover.records import Attempt, Check, Route, RunError, RunRecord, Usage
    from tideover.verdicts import Cause, Outcome

__all__ = [
    "Attempt",
    "Cause",
    "Check",
    "Endpoint",
    "Outcome",
    "Route",
    "RunError",
    "RunRecord",
    "TideoverError",
    "Usage",
    "arun",
    "proxy",
    "run",
]

# ``run`` is both a public function and a folder. Python binds a folder's name only when it first loads it, so we load
# it now and take the name back. The folder's modules are imported as ``from tideover.run import ...``.
import_module("tideover.run")
del globals()["run"]


def __getattr__(name: str) -> object:
    """Import on first use, so that the command line starts without the HTTP and database libraries."""
    if name in __all__:
        for module in ("errors", "verdicts", "records", "api"):
            if hasattr(found := import_module(f"tideover.{module}"), name):
                return getattr(found, name)
    raise AttributeError(f"module 'tideover' has no attribute {name!r}")
