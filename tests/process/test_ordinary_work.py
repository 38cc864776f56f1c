"""Ordinary work does not notice the guard. Each tool is real, has a new home, and needs no network."""

import json
import os
import shlex
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.support import clients

pytestmark = pytest.mark.usefixtures("quiet")
slow = pytest.mark.agents
GIT = "git -c user.name=Test -c user.email=test@example.com"


@pytest.fixture
def quiet(site):
    site.env |= {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "npm_config_offline": "true", "CARGO_NET_OFFLINE": "true"}
    site.env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "npm_config_update_notifier": "false"}


@pytest.fixture
def wheel(site):
    with zipfile.ZipFile(file := site.root / "neap-1-py3-none-any.whl", "w") as archive:
        archive.writestr("neap.py", "print('neap tide')")
        archive.writestr("neap-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: neap\nVersion: 1\n")
        archive.writestr("neap-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("neap-1.dist-info/RECORD", "")
    return file


async def test_git_commits_with_hooks_in_a_worktree(site):
    checkout = site.root / "checkout"
    set_up = f"""
        git init -q {checkout}; cd {checkout}; {GIT} commit -q --allow-empty -m First; git worktree add -q {site.work}
        printf '#!/bin/sh\\nmktemp > /dev/null && touch hooked' > .git/hooks/pre-commit
        chmod +x .git/hooks/pre-commit
    """
    assert (await site.run(set_up, None))[0] == 0
    guard = await site.plan(checkout / ".git", protected=[checkout])

    work = f"echo > a; git add a; {GIT} commit -qm Second; git gc -q; git clone -q --local . copy; git log --format=%s"
    assert await site.does(work, guard) == "Second\nFirst\n"
    assert (site.work / "hooked").exists()


@pytest.mark.skipif(not shutil.which("gpg-agent"), reason="needs gpg")
async def test_git_signs_a_commit_with_an_unlocked_key_that_cannot_be_removed(site):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path has about 100 bytes at most
        site.env |= {"HOME": short, "TMPDIR": short}
        gpg = "gpg -q --batch --pinentry-mode loopback --passphrase made-up"
        unlock = f"""
            mkdir -m 700 ~/.gnupg; echo s2k-count 65536 > ~/.gnupg/gpg-agent.conf
            {gpg} --quick-gen-key "Test <test@example.com>" ed25519; echo | {gpg} -bs > /dev/null; echo; read done
        """
        session = await site.start(unlock)
        try:
            assert await session.process.stdout.readline() == b"\n"
            guard = await site.plan()
            await site.does(f"git init -q; {GIT} commit -qS --allow-empty -m Signed", guard)
            assert await site.permitted(guard, "rm $GNUPGHOME/private-keys-v1.d/*", "rm -r ~/.gnupg") == []
        finally:
            await session.end()

    assert "BEGIN PGP SIGNATURE" in (await site.run("git cat-file -p HEAD", None))[1]


async def test_a_terminal_shared_memory_and_a_server_on_a_socket(site):
    (site.work / "work.py").write_text("""
import multiprocessing, os, socket, sqlite3, subprocess, tempfile
from multiprocessing import shared_memory

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
shared_memory.SharedMemory(create=True, size=9).unlink()

ours, theirs = os.openpty()
subprocess.run(["sh", "-c", f"echo typed > {os.ttyname(theirs)}"], check=True)
assert os.read(ours, 5) == b"typed"

os.chdir(tempfile.mkdtemp())
with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
    server.bind("socket")
    server.listen()
    client.connect("socket")
sqlite3.connect("db").executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (a); VACUUM")
""")
    await site.does('"$PYTHON" work.py; bash -c "cat <(echo a) <<< b > /dev/null"')


async def test_uv_installs_into_the_active_environment_and_no_other(site, wheel):
    site.env["VIRTUAL_ENV"] = str(site.home / "envs/active")
    assert (await site.run('for each in active other; do uv venv -qp "$PYTHON" ~/envs/$each; done', None))[0] == 0

    said = await site.does(f"uv pip install {wheel}; $VIRTUAL_ENV/bin/python -m neap")

    assert said.endswith("neap tide\n") and "warning" not in said
    assert list((site.home / ".cache/uv").iterdir())
    assert await site.permitted(await site.plan(), f"uv pip install -p ~/envs/other {wheel}") == []


@slow
async def test_pip_makes_an_environment_and_has_its_cache(site, wheel):
    said = await site.does(f'"$PYTHON" -m venv env; env/bin/pip install -q {wheel}; env/bin/python -m neap')
    assert said == "neap tide\n"
    await site.does("mkdir -p $(env/bin/pip cache dir); touch $(env/bin/pip cache dir)/x")
    assert list(site.home.glob("**/pip/x"))


@slow
async def test_npm_installs_and_npx_starts_a_server_on_standard_input(site):
    site.env["PATH"] = clients.path()
    (package := site.work / "server").mkdir()
    scripts = {"postinstall": "touch built"}
    manifest = {"name": "tide-server", "version": "1.0.0", "bin": "main.js", "scripts": scripts}
    (package / "package.json").write_text(json.dumps(manifest))
    (package / "main.js").write_text("#!/usr/bin/env node\nprocess.stdin.pipe(process.stdout)")
    request = '{"jsonrpc": "2.0", "method": "initialize"}'

    await site.does("npm pack ./server; mkdir app; cd app; npm init -y; npm install ../*.tgz; npm ci")
    said = await site.does(f"echo {shlex.quote(request)} | npx -y --package ./*.tgz tide-server 2>/dev/null")

    assert said == f"{request}\n"
    assert (site.work / "app/node_modules/tide-server/main.js").exists()
    assert (site.home / ".npm/_npx").exists()


@slow
@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
async def test_cargo_fetches_and_builds(site):
    toolchain = Path(os.popen("rustc --print sysroot").read().strip())
    site.env["PATH"] = f"{toolchain / 'bin'}{os.pathsep}{site.env['PATH']}"
    site.env["CARGO_NET_OFFLINE"] = "false"  # its one dependency is a repository beside it
    script = f"""
        cargo new -q --lib neap; (cd neap; git add .; {GIT} commit -qm First)
        cargo new -q app; cd app; echo 'neap = {{ git = "file://{site.work}/neap" }}' >> Cargo.toml; cargo run -q
    """
    assert await site.does(script) == "Hello, world!\n"
    assert (site.home / ".cargo/git").exists()
