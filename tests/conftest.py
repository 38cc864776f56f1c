import asyncio
import functools
import gc
import os
import re
import signal

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.support import services
from tests.support.clock import Clock
from tests.support.lab import KEY
from tests.support.machine import Machine
from tideover import config

_PROGRAMS = re.compile(r"^from tests\.support\b.*\b(services|clients|driven|setups|sessions)\b", re.MULTILINE)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """`nohup` and a script's `&` start us with signals ignored, which the programs under test would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that may need an agent, a server or a download."""
    for item in items:
        takes = {*item.fixturenames, *map(str, getattr(getattr(item, "callspec", None), "params", {}).values())}
        if takes & {"machine", "postgres", "postgresql"} or _imports_a_program(item.path):
            item.add_marker("programs")


@functools.cache
def _imports_a_program(file):
    return _PROGRAMS.search(file.read_text()) is not None


def pytest_collection_finish(session):
    """Install once, before any test's clock runs, and only if a chosen test needs it."""
    if any(item.get_closest_marker("programs") for item in session.items) and not session.config.option.collectonly:
        config.cache().mkdir(parents=True, exist_ok=True)
        with FileLock(config.cache() / "test-programs.lock"):
            asyncio.run(services.install_all())
    gc.freeze()  # so that no later collection walks through every module


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("TIDEOVER_", "OTEL_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TIDEOVER_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("LAB_KEY", KEY)


@pytest.fixture
async def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    await machine.close()


@pytest.fixture
def clock(machine):
    return Clock(machine)


@pytest.fixture(scope="session")
def postgres():
    with services.Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def either_ledger(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("TIDEOVER_DATABASE_URL", request.getfixturevalue("postgres").new_database())
    return request.param
