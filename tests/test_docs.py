"""The docs' examples, run as they stand on the real agents, with the built-in providers pointed at the scripted one."""

import asyncio
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import psycopg
import pytest
import typer

from tests.support import clients
from tests.support.driven import driven
from tests.support.lab import KEY, lab
from tests.support.marks import slow
from tests.support.services import free_port, wait_for_port
from tideover import config
from tideover.budgets import Budgets
from tideover.cli import app
from tideover.faults.model import runs
from tideover.lease_messages import LeaseRequest
from tideover.records import Attempt, Change, Check, RunError, RunRecord, Task
from tideover.verdicts import Cause, Outcome

ROOT = Path(__file__).parents[1]
PAGES = [*(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")), *sorted(ROOT.glob("docs/**/*.md"))]
FOR_USERS = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md")]
FOR_A_SUBSCRIBER = [ROOT / "README.md", ROOT / "docs/night.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def programs(page):
    steps = [step for job in blocks(page, "yaml") for step in re.findall(r"run: (tideover .*)", job)]
    scripts = ["".join(blocks(page, "sh")), "\n".join(steps)]
    shell = [["sh", "-ec", script] for script in scripts if script]
    return shell + [[sys.executable, "-c", source] for source in blocks(page, "python")]


def example(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.agents] * (page.name == "agents.md"))


def make_project(machine):
    """Its check passes once there is a file ``count``."""
    (machine.work / "Makefile").write_text("test:\n\ttest -e count\n")
    (machine.work / "tasks.md").write_text("- Fix the failing test\n")
    (machine.home / ".gitconfig").write_text("[user]\nname = me\nemail = me@example.com\n")
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        machine.git(*command)


async def run_examples(machine, page):
    for command in programs(page):
        options = {"env": machine.env, "cwd": machine.work, "stdin": subprocess.DEVNULL, "capture_output": True}
        done = await asyncio.to_thread(subprocess.run, command, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "not routed" not in done.stderr


@pytest.mark.parametrize(("page", "tasks"), [(FOR_A_SUBSCRIBER[0], 1), slow(FOR_A_SUBSCRIBER[1], 3)])
async def test_a_subscriber_with_no_config_gets_from_start_to_merge(machine, page, tasks):
    make_project(machine)
    machine.env["TZ"] = f"UTC{time.gmtime().tm_hour - 22:+}"  # Bedtime, so that 07:00 is hours away.
    async with driven(machine, "claude", model=runs("echo ran >> count"), direct=True):
        machine.config.write_text("")
        await run_examples(machine, page)
    assert machine.git("show", "HEAD:count").split() == ["ran"] * tasks


@pytest.mark.parametrize("page", [example(page) for page in PAGES if programs(page) and page not in FOR_A_SUBSCRIBER])
async def test_a_pages_examples_run(machine, page):
    make_project(machine)
    (machine.home / ".codex").mkdir()
    (machine.home / ".codex/config.toml").write_text("".join(f"{name} = false\n" for name in clients.CODEX_QUIET))
    async with machine.provider() as provider:
        names = ("anthropic", "openai", "openrouter", "ollama")
        url = f"http://127.0.0.1:{provider.port}/v1"
        machine.config.write_text("".join(f'[providers.{name}]\nbase_url = "{url}"\n' for name in names))
        machine.env |= {
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
            "RUNNER_TEMP": str(machine.root),
            "GITHUB_STEP_SUMMARY": str(machine.root / "summary.md"),
            "TASK": "1",
            "PI_OFFLINE": "1",
            **clients.QUIET,
        }
        machine.env["PATH"] = f"{machine.env['PATH'].partition(':')[0]}:{clients.path()}"
        if "$PROXY" in page.read_text():
            machine.env |= {
                "PROXY": f"http://127.0.0.1:{(port := free_port())}",
                "TIDEOVER_ADMIN_TOKEN": "a-made-up-token",
            }
            await machine.start("serve", "--port", port)
            await asyncio.to_thread(wait_for_port, port)
        await run_examples(machine, page)
    assert provider.requests or page.name == "configuration.md"


def test_the_config_examples_load_and_the_budgets_shown_are_the_defaults():
    examples = [block for page in PAGES for block in blocks(page, "toml")] + [(ROOT / "deploy/config.toml").read_text()]
    assert all(config.parse(tomllib.loads(example)).budgets == Budgets() for example in examples)
    shown = tomllib.loads(blocks(ROOT / "docs/configuration.md", "toml")[-1])["budgets"]
    assert set(shown) == set(Budgets.__struct_fields__)


async def test_the_retention_example_deletes_old_runs_only(postgres, monkeypatch):
    monkeypatch.setenv("TIDEOVER_DATABASE_URL", url := postgres.new_database())
    async with lab() as it:
        await it.call()
        recent = await it.proxy.lease_service.open(LeaseRequest(provider="lab"))
    with psycopg.connect(url) as database:
        database.execute("UPDATE runs SET started_at = started_at - 31 * 86400 WHERE id = %s", [it.grant.id])
        database.execute(*blocks(ROOT / "docs/deployment.md", "sql"))
        assert database.execute("SELECT id FROM runs UNION SELECT id FROM attempts").fetchall() == [(recent.id,)]


def test_every_field_cause_and_outcome_is_documented():
    records, manual = (ROOT / "docs/records.md").read_text(), "".join(page.read_text() for page in FOR_USERS)
    fields = [name for kind in (RunRecord, Attempt, Change, Check, RunError, Task) for name in kind.__struct_fields__]
    assert [name for name in fields if f"`{name}`" not in records] == []
    assert [word for word in (*Cause, *Outcome) if f"`{word}`" not in manual] == []


def test_every_option_is_documented_and_every_command_shown_exists():
    commands, manual = typer.main.get_command(app).commands, "".join(page.read_text() for page in FOR_USERS)
    options = {name: [each.opts for each in command.params] for name, command in commands.items() if name != "faults"}
    flags = [spellings for each in options.values() for spellings in each if spellings[0].startswith("-")]
    assert [each for each in flags if not any(re.search(rf"{flag}\b", manual) for flag in each)] == []
    shown = re.findall(r"(?:^|`)tideover (\w+)((?:(?! -- )[^`\n])*)", manual, re.MULTILINE)
    for name, rest in (line for line in shown if line[0] in options and line[0] != "lease"):
        known = {flag for spellings in options[name] for flag in spellings}
        assert set(re.findall(r"--[a-z-]+", re.sub(r"'.*'|#.*", "", rest))) <= known, (name, rest)


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in FOR_USERS) < 12_500


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor
