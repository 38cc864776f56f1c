"""What a guarded command may write, with the real kernel."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tideover.process import guard as guards
from tideover.process import landlock, seatbelt
from tideover.process.guard import plan_guard
from tideover.process.usual_places import UsualPlaces

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="about Landlock")


def python(code):
    return f'"$PYTHON" -Sc {shlex.quote(code)}'


async def test_nothing_outside_can_be_changed_in_any_way(site):
    files = [site.home / "thesis/draft", site.state / "ledger.db", site.config, site.cache / "pi"]
    ways = [
        "echo x >> {}",
        ": > {}",
        "rm {}",
        "mv {} taken",
        "echo x > mine; mv mine {}",
        "ln {} hard && echo x >> hard",
        "ln -sf {} soft && echo x >> soft",
        "mkdir {}.new",
        "echo x > {}.new",
    ]
    commands = [way.format(file) for file in files for way in ways] + ["rm -r ~/thesis", "echo x >> ~/.bashrc"]

    assert await site.permitted(await site.plan(), *commands) == []
    assert [file.read_text() for file in files] == ["kept"] * 4


async def test_truncation_is_refused_or_said_to_be_possible(site):
    guard = await site.plan()
    await site.run(python(f"import os; os.truncate({str(site.config)!r}, 0)"), guard)

    assert (site.config.read_text() == "kept") != any("truncate" in note for note in guard.notes)


async def test_files_are_made_moved_and_linked_across_allowed_folders(site):
    guard = await site.plan(site.home / "data")
    moves = """
import os
tmp, data = os.environ["TMPDIR"], os.path.expanduser("~/data")
open(f"{tmp}/a", "w").write("moved")
os.rename(f"{tmp}/a", "a")
os.link("a", f"{data}/b")
os.makedirs("deep/er")
os.rename("deep", f"{data}/deep")
os.mkfifo("fifo")
os.truncate("a", 4)
"""
    await site.does(f"{python(moves)}; echo > /dev/null", guard)

    assert (site.home / "data/b").read_text() == "move"
    assert guard.writable == (site.work, site.home / "data")


async def test_a_writable_path_inside_a_protected_one_is_writable_and_its_neighbours_are_not(site):
    checkout = site.root / "checkout"
    for folder in (checkout / ".git", checkout / ".venv", site.state / "worktrees/other"):
        folder.mkdir(parents=True)
    site.env["VIRTUAL_ENV"] = str(checkout / ".venv")
    guard = await site.plan(checkout / ".git", work=site.state / "worktrees/ours", protected=[checkout])
    inside = [f"touch $ROOT/{each}/x" for each in ("state/worktrees/ours", "checkout/.git", "checkout/.venv")]
    beside = [f"touch $ROOT/{each}/x" for each in ("state/worktrees/other", "state", "checkout")]

    assert await site.permitted(guard, *inside, *beside) == inside


async def test_tmp_itself_is_writable_when_nothing_protected_is_in_it(site):
    await site.plan()
    env = {"HOME": "/dev/null/home", "PATH": os.defpath}
    guard = await plan_guard(writable=[site.work], protected=[Path("/dev/null/state")], env=env)

    with tempfile.TemporaryDirectory(dir="/tmp") as taken:
        await site.does(f"echo x > {taken}.new; rm {taken}.new", guard)
    assert guard.allows_tmp and "TMPDIR" not in guard.variables


@on_linux
@pytest.mark.parametrize("trouble", ["is a link", "holds something protected"])
async def test_the_private_temporary_folder_opens_nothing_else(site, trouble):
    usual = Path((await site.plan()).variables["TMPDIR"])
    if trouble == "is a link":
        usual.rmdir()
        usual.symlink_to(site.home)
    (usual / "kept").mkdir()
    guard = await site.plan(protected=[usual / "kept"])

    assert await site.permitted(guard, "mktemp", f"touch {usual}/kept/x", "touch ~/x") == ["mktemp"]


async def test_a_protected_path_cannot_be_made_or_reached_through_a_link(site):
    (site.root / "link").symlink_to(site.home / ".cache")
    (site.home / ".cache/to-state").symlink_to(site.state)
    (site.home / ".cache/to-home").symlink_to(site.home)
    guard = await site.plan(protected=[site.root / "link/not-yet"])
    commands = ["mkdir ~/.cache/not-yet", "touch ~/.cache/to-state/x", "touch ~/.cache/to-home/thesis/x"]

    assert await site.permitted(guard, *commands) == []


@pytest.mark.parametrize("variable", ["TMPDIR", "XDG_CACHE_HOME", "VIRTUAL_ENV", "CARGO_HOME"])
async def test_a_variable_that_names_the_home_does_not_open_it(site, variable):
    site.env[variable] = str(site.home)

    assert await site.permitted(await site.plan(), "rm ~/thesis/draft", "touch ~/new", "touch new") == ["touch new"]


async def test_caches_are_writable_whether_old_new_or_moved(site):
    for folder in (site.home / ".cache/old", site.home / "disk", site.home / ".cache/removed"):
        folder.mkdir()
    (site.home / ".cache/moved").symlink_to(site.home / "disk")
    site.env["PIP_CACHE_DIR"] = str(site.home / "elsewhere/pip")
    await site.plan()
    (site.home / ".cache/removed").rmdir()
    names = ("old", "moved", "removed", "unheard-of")
    folders = [*(f"${{XDG_CACHE_HOME:-$HOME/.cache}}/{name}" for name in names), "$PIP_CACHE_DIR", "~/.cache/puppeteer"]

    await site.does("\n".join(f"mkdir -p {folder}; touch {folder}/x" for folder in folders))

    assert (site.home / ".cache/old/x").exists() and (site.home / "disk/x").exists()


async def test_no_folder_is_made_for_a_tool_that_is_not_installed(site):
    site.env["PATH"] = str(site.work)
    await site.plan()

    assert sorted(entry.name for entry in site.home.iterdir()) == [".cache", "thesis"]


@on_linux
@pytest.mark.parametrize("start_in", [".", "sub"])
async def test_a_protected_file_in_the_runs_folder_is_named_and_the_folder_stays_whole(site, start_in):
    (site.work / ".git").mkdir()
    guard = await site.plan(site.work, work=site.work / start_in, protected=[site.work / "tideover.toml"])

    await site.does("touch new", guard)
    assert f"The agent can change {site.work}/tideover.toml" in guard.notes[0]


async def test_allowing_a_folder_does_not_allow_what_is_protected_in_it(site):
    guard = await site.plan(site.root)
    commands = ["touch ~/thesis/x", "touch $ROOT/state/x", "echo >> $ROOT/config.toml", "rm ~/.cache/tideover/pi"]

    assert await site.permitted(guard, *commands) == commands[:1]


async def test_a_single_file_can_be_allowed(site):
    guard = await site.plan(site.home / "thesis/draft")

    assert await site.permitted(guard, "echo x > ~/thesis/draft", "touch ~/thesis/x") == ["echo x > ~/thesis/draft"]


async def test_the_root_turns_the_guard_off(site):
    assert await plan_guard(writable=[site.work, Path("/tmp/../..")], protected=[site.state], env=site.env) is None


@on_linux
@pytest.mark.parametrize("lacking", ["restrict", "renames"])
async def test_a_kernel_that_does_not_refuse_or_cannot_rename_has_no_guard(site, monkeypatch, lacking):
    if lacking == "restrict":
        monkeypatch.setattr(landlock, "restrict", lambda ruleset: None)
    else:
        monkeypatch.setattr(landlock, "version", lambda: 1)

    assert await plan_guard(writable=[site.work], protected=[], env=site.env) is None


@on_linux
async def test_only_the_command_is_bound(site):
    said = await site.does("grep -h NoNewPrivs /proc/$PPID/status /proc/$$/status; ls -l /proc/$$/fd")
    ours = next(line for line in Path("/proc/self/status").read_text().splitlines() if "NoNewPrivs" in line)

    assert said.splitlines()[:2] == [ours, "NoNewPrivs:\t1"]
    assert "landlock-ruleset" not in said
    site.config.write_text("we may")


@on_linux
async def test_a_guard_inside_a_guard_narrows_it(site):
    (site.home / ".cache/old").mkdir()
    inner = """
import asyncio, os, sys, time
from pathlib import Path
from tideover.process.guard import plan_guard
from tideover.process.supervised import SupervisedProcess

async def main():
    own_cache = Path(os.environ["XDG_CACHE_HOME"], "tideover")
    guard = await plan_guard(writable=[Path("inner"), Path.home() / "thesis"], protected=[own_cache], env=os.environ)
    script = "for to in inner $TMPDIR $XDG_CACHE_HOME/old . ~/thesis; do touch $to/x 2>/dev/null; echo $?; done"
    shell = await SupervisedProcess.start(
        ["sh", "-c", script], dict(os.environ), Path.cwd(), time.time() + 300, piped=False, guard=guard
    )
    await shell.process.wait()

asyncio.run(main())
"""
    assert (await site.does(f'"$PYTHON" -c {shlex.quote(inner)}')).split() == ["0", "0", "0", "1", "1"]


def test_the_seatbelt_profile_lets_the_innermost_path_decide_and_holds_no_path(site):
    odd = site.state / 'work") (allow file-write*'
    guard = guards._plan_seatbelt((odd,), {site.state, site.cache}, UsualPlaces(site.env))
    _, _, profile, *parameters, _ = seatbelt.prefix(guard.allowed, guard.denied)
    named = dict(parameter.split("=", 1) for parameter in parameters[1::2])
    rules = [(Path(path), f'(allow file-write* (subpath (param "{name}")))' in profile) for name, path in named.items()]

    def may_write(path):
        return [False, *(allows for folder, allows in rules if path.is_relative_to(folder))][-1]

    assert all(may_write(folder / "x") for folder in (odd, site.root, site.home / ".cache"))
    assert not any(may_write(folder / "x") for folder in (site.state, site.cache, site.home, Path("/etc")))
    assert "/" not in profile
