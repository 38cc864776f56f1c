"""The files that start ``tideover resume --lost`` after a restart."""

import configparser
import plistlib
import shlex
import shutil
from pathlib import Path

import pytest

from tideover.process.spawn import capture

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT, PLIST = DEPLOY / "tideover-resume.service", DEPLOY / "tideover.resume.plist"


@pytest.fixture
def session(site):
    """What a service manager sets, for a user whose agent is on the ``PATH`` of their profile only."""
    programs = {".local/bin/tideover": 'echo "$@"; agent; exit 3', "agents/agent": "echo found"}
    for name, script in programs.items():
        (file := site.home / name).parent.mkdir(parents=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)
    (site.home / ".profile").write_text('PATH="$HOME/agents:/usr/bin:/bin"\n')
    (site.home / "Library/Logs").mkdir(parents=True)
    return {"HOME": str(site.home), "SHELL": "/bin/sh", "PATH": "/usr/bin:/bin"}


async def test_the_systemd_unit_resumes_with_the_users_path(session):
    (unit := configparser.ConfigParser(interpolation=None)).read(UNIT)
    line = unit["Service"]["ExecStart"].replace("${SHELL}", session["SHELL"]).replace("$$", "$")

    done = await capture(shlex.split(line), env=session)

    assert (done.status, done.out.splitlines()[-2:]) == (3, [b"resume --lost", b"found"])
    assert not {"environment", "restart"} & set(unit["Service"])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
async def test_systemd_accepts_the_unit(site):
    env = site.env | {"XDG_RUNTIME_DIR": str(site.work)}
    done = await capture(["systemd-analyze", "--user", "--man=no", "verify", UNIT], env=env, merge_stderr=True)

    assert (done.status, UNIT.name.encode() in done.out) == (0, False), done.out


async def test_the_launchd_file_resumes_with_the_users_path(site, session):
    job = plistlib.loads(PLIST.read_bytes())

    done = await capture(job["ProgramArguments"], env=session)

    assert (done.status, job["Label"], job["RunAtLoad"]) == (3, PLIST.stem, True)
    assert (site.home / "Library/Logs/tideover-resume.log").read_text().endswith("resume --lost\nfound\n")
    assert not {"EnvironmentVariables", "KeepAlive"} & set(job)
