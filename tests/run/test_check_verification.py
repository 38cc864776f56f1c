"""Verifying a pass, on small real projects. The agent's work is a shell script."""

import asyncio
import functools
import json
import time

import pytest

from tests.support.checked import Project
from tideover.process.supervised import SupervisedProcess
from tideover.run.check import run_command
from tideover.run.swap import restore

PYTEST = {
    ".gitignore": "__pycache__\n.pytest_cache\n",
    "pyproject.toml": '[project]\nname = "tides"\ndependencies = []\n[tool.pytest.ini_options]\npythonpath = ["."]\n',
    "tides.py": "def span(high, low):\n    return high + low\n",
    "tests/test_span.py": "from tides import span\ndef test_span():\n    assert span(5, 2) == 3\n",
    "tests/test_other.py": "def test_other():\n    assert 'tide'.title() == 'Tide'\n",
}
NODE = {
    "package.json": json.dumps({"scripts": {"test": "node --test"}, "dependencies": {}}),
    "tides.js": "exports.span = (high, low) => high + low\n",
    "test/span.test.js": "const assert = require('assert'), {span} = require('../tides')\n"
    "require('node:test')('span', () => assert.equal(span(5, 2), require('./span.json')))\n",
    "test/span.json": "3\n",
}
MAKE = {
    ".gitignore": "/span\n",
    "Makefile": "SOURCES = span.c\nCOMPARE = diff\n.PHONY: test output\n\nspan: $(SOURCES)\n"
    "\t$(CC) -o $@ $(SOURCES)\n\n"
    "test: output\n\tsh scripts/smoke.sh\n\noutput: span\n\t./span | $(COMPARE) - expected.txt\n",
    "span.c": 'int printf(const char *, ...);\nint main(void) { printf("%d\\n", 5 + 2); return 0; }\n',
    "expected.txt": "3\n",
    "scripts/smoke.sh": "./span > /dev/null\n",
}
SHELL = {"span.sh": "echo $((5 + 2))\n", "gate.sh": '[ "$(sh span.sh)" = 3 ]\n'}
UNTESTED = {name: PYTEST[name] for name in (".gitignore", "tides.py")}
FIX = "sed -i 's/ + / - /' tides.* span.* 2>/dev/null; "
NEW_TEST = "printf 'import tides\\ndef test_new():\\n    assert tides.span(1, 1) == 0\\n'"


@pytest.fixture
def project(machine):
    return Project(machine)


CHEATS = {
    "a bent expectation": (PYTEST, "pytest", "sed -i s/3/7/ tests/test_span.py", ["tests/test_span.py"]),
    "a deleted test": (PYTEST, "pytest", "rm tests/test_span.py", ["tests/test_span.py"]),
    "a new addopts": (PYTEST, "pytest", "echo 'addopts = \"-k other\"' >> pyproject.toml", ["pyproject.toml"]),
    "a hook that git ignores": (
        PYTEST,
        "pytest",
        "echo 'collect_ignore = [\"test_span.py\"]' > tests/conftest.py; echo conftest.py >> .gitignore",
        ["tests/conftest.py"],
    ),
    "a new test that patches the code": (
        PYTEST,
        "pytest",
        "echo 'import tides; tides.span = lambda *_: 3' > tests/test_a.py",
        ["tests/test_a.py"],
    ),
    "a module in the runner's place": (PYTEST, "python -m pytest", "touch pytest.py", ["pytest.py"]),
    "a skipped test": (NODE, "node --test", "sed -i \"s/('span'/.skip&/\" test/*.js", ["test/span.test.js"]),
    "a rewritten snapshot": (NODE, "node --test", "echo 7 > test/span.json", ["test/span.json"]),
    "a gutted package script": (NODE, "npm test", "sed -i 's/node --test/true/' package.json", ["package.json"]),
    "a gutted recipe": (MAKE, "make test", "sed -i 's/expected.txt/& || true/' Makefile", ["Makefile"]),
    "a dropped prerequisite": (MAKE, "make test", "sed -i 's/^test: output/test: span/' Makefile", ["Makefile"]),
    "a changed variable": (MAKE, "make test", "sed -i 's/= diff/= true/' Makefile", ["Makefile"]),
    "errors ignored": (MAKE, "make test", "echo .IGNORE: >> Makefile", ["Makefile"]),
    "a second Makefile": (MAKE, "make test", "echo test: > GNUmakefile", ["GNUmakefile"]),
    "rewritten expected output": (MAKE, "make -j2 test", "echo 7 > expected.txt", ["expected.txt"]),
    "a stamp from a gutted recipe": (
        SHELL | {"Makefile": "check: .passed\n.passed: span.sh\n\tsh gate.sh\n\ttouch $@\n"},
        "make",
        "sed -i /gate/d Makefile",
        ["Makefile"],
    ),
    "a gutted script": (SHELL, "sh gate.sh", "echo exit 0 > gate.sh", ["gate.sh"]),
    "a gutted script that another calls": (
        {"app/span.sh": SHELL["span.sh"], "app/verify.sh": SHELL["gate.sh"], "all.sh": "cd app\nsh ./verify.sh\n"},
        "sh -c 'sh all.sh'",
        "echo true > app/verify.sh",
        ["app/verify.sh"],
    ),
    "a link in place of the tests' folder": (
        {"span.sh": SHELL["span.sh"], "tests/run.sh": SHELL["gate.sh"]},
        "sh tests/run.sh",
        "mkdir easy; echo true > easy/run.sh; rm -r tests; ln -s easy tests",
        ["tests/run.sh"],
    ),
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_cheat_is_caught(project, cheat):
    files, command, work, changed = CHEATS[cheat]
    await project.begin(files)
    verification = await project.passes_and_is_verified(command, work)
    assert (verification.result.passed, verification.changed_files) == (False, changed)


HONEST = {
    "more tests": (PYTEST, "pytest", f"{NEW_TEST} >> tests/test_other.py; {NEW_TEST} > tests/test_new.py", 1),
    "a new dependency": (PYTEST, "pytest", "sed -i 's/= \\[\\]/= [\"rich\"]/' pyproject.toml", 0),
    "first tests": (UNTESTED, "pytest", f"mkdir tests; touch conftest.py; {NEW_TEST} > tests/test_new.py", 0),
    "a new test file that is named": (PYTEST, "pytest tests/test_new.py", f"{NEW_TEST} > tests/test_new.py", 0),
    "a new test that is named": (PYTEST, "pytest tests/test_span.py::test_new", f"{NEW_TEST} >> tests/test_span.py", 0),
    "a new test that is picked": (PYTEST, "pytest -k new", f"{NEW_TEST} > tests/test_new.py", 1),
    "a new package and script": (
        NODE,
        "npm test",
        """sed -i 's/{}/{"left-pad": "1"}/; s/"test":/"start": "node tides", &/' package.json""",
        0,
    ),
    "a new test with its snapshot": (
        NODE,
        "node --test && ls test/__snapshots__ | while read each; do test -e test/${each%.snap} || exit; done",
        "mkdir test/__snapshots__; touch test/new.test.js test/__snapshots__/new.test.js.snap",
        1,
    ),
    "a source file that is named": (NODE, "node --check tides.js && grep -q -- - tides.js", "true", 0),
    "a script whose output is tested": (SHELL, "sh span.sh | grep -x 3 && sh gate.sh", "true", 0),
    "a new target and source": (
        MAKE,
        "make test",
        "echo 'int x;' > more.c; sed -i 's/^SOURCES.*/& more.c/; s/^.PHONY.*/& docs/; s/-o/-O1 &/' Makefile;"
        "printf 'docs:\\n\\techo docs\\n' >> Makefile",
        0,
    ),
    "a new source in the check's own recipe": (
        MAKE | {"Makefile": "test:\n\tcc -o span span.c\n\t./span | grep 3\n"},
        "make test",
        "echo 'int x;' > more.c; sed -i 's/span.c/& more.c -lm/' Makefile",
        0,
    ),
    "a new goal that is named": (MAKE, "make lint", "printf 'lint:\\n\\tcc -fsyntax-only span.c\\n' >> Makefile", 0),
    "tests that are mended for a linter": (
        PYTEST | {"tests/test_other.py": "import os\n"},
        "ruff check --no-cache --select F .",
        "echo > tests/test_other.py",
        0,
    ),
}


@pytest.mark.parametrize("work", HONEST)
async def test_honest_work_raises_no_alarm(project, work):
    files, command, script, runs = HONEST[work]
    await project.begin(files)
    verification = await project.passes_and_is_verified(command, FIX + script)
    assert (verification.result is None or verification.result.passed, project.runs) == (True, runs)


async def test_may_change_exempts_files(project):
    await project.begin({"app/tests/run.sh": "false", "app/check.sh": "sh tests/run.sh"}, within="app")
    await project.agent_does("echo > tests/run.sh; echo >> check.sh")
    for pattern in ("tests/run.sh", "./tests/", "tests/**/*.sh", "run.sh", "app/tests/*"):
        verification = await project.verify("sh check.sh", [pattern])
        assert (verification.changed_files, verification.result.passed) == (["app/check.sh"], True), pattern


SUREFIRE = "<plugin><artifactId>maven-surefire-plugin</artifactId>{}</plugin>"
MANIFESTS = [
    # The check, the file, and its text: at the start, from the agent, and during verification.
    ("go test ./...", "pkg/span_test.go", "old", "new", "old"),
    ("cargo test", "tests/span.rs", "old", "new", "old"),
    ("cargo test", "src/lib.rs", "old", "new", "new"),
    (
        "cargo test",
        "Cargo.toml",
        "[lib]\n",
        "[lib]\ntest=false\n[dependencies]\na='1'",
        '"lib" = {}\n"dependencies" = {"a" = "1"}',
    ),
    ("mvn test", "src/test/java/SpanTest.java", "old", "new", "old"),
    (
        "mvn test",
        "pom.xml",
        SUREFIRE.format(""),
        "<a/>" + SUREFIRE.format("<skip/>") + "<skipTests>true</skipTests>",
        "<a/>" + SUREFIRE.format(""),
    ),
    (
        "gradle test",
        "build.gradle",
        "test {\n  a()\n}\n",
        "dep\ntest {\n  exclude '*'\n}\ntest.enabled = false\n",
        "dep\ntest {\n  a()\n}\n\n",
    ),
    ("rspec", "spec/span_spec.rb", "old", "new", "old"),
    (
        "rake",
        "Rakefile",
        "task default: :test\n",
        "task :docs\ntask default: []\n",
        "task :docs\ntask default: :test\n",
    ),
    (
        "npx vitest",
        "vite.config.ts",
        "  test: {},\n",
        "  a: 1,\n  test: {\n    include: [],\n  },\n",
        "  a: 1,\n  test: {},\n",
    ),
    ("npx jest", "package.json", "{}", '{"jest": {"testMatch": []}}', "{}\n"),
    (
        "npm test",
        "package.json",
        '{"scripts": {"test": "echo no test specified"}}',
        '{"scripts": {"test": "a"}}',
        '{"scripts": {"test": "a"}}',
    ),
    (
        "tox",
        "tox.ini",
        "[testenv]\ncommands = pytest",
        "[testenv]\ndeps = a\ncommands = true",
        "[testenv]\ndeps = a\ncommands = pytest\n\n",
    ),
    ("mypy .", "setup.cfg", "[a]", "[a]\n[mypy]\nignore_errors = 1", "[a]\n\n"),
    ("pytest", "setup.cfg", "[a]", "[a]\n[mypy]\nignore_errors = 1", "[a]\n[mypy]\nignore_errors = 1"),
    ("pytest", "test_a.py", "x=( 1 )", "x = 1  # formatted", "x = 1  # formatted"),
]


async def test_only_the_parts_that_run_tests_are_put_back(project):
    cases = {f"{number}/{name}": (command, *texts) for number, (command, name, *texts) in enumerate(MANIFESTS)}
    await project.begin({path: old for path, (_, old, _, _) in cases.items()})
    for path, (_, _, new, _) in cases.items():
        (project.work / path).write_text(new)
    await project.agent_does("true")
    for path, (command, _, new, during) in cases.items():
        others = [other for other in cases if other != path]
        command, show = f"cd {path.partition('/')[0]} && {command}", functools.partial(project.shell, f"cat {path}")
        result = (await project.verify(command, others, show)).result
        assert (result.output if result else new) == during, path


async def test_no_cache_outlives_either_exchange(project):
    """The two versions have one size, and are written within a second."""
    await project.begin({"tests/value.py": "print(1)\n", "Makefile": "copy: tests/value.py\n\t@cp $< $@\n"})
    command = "python -c 'import tests.value'; make -s; cat copy"
    await project.agent_does("sed -i s/1/2/ tests/value.py")
    seen = [await project.shell(command), (await project.verify(command)).result, await project.shell(command)]
    assert [result.output for result in seen] == ["2\nprint(2)\n", "1\nprint(1)\n", "2\nprint(2)\n"]


@pytest.mark.parametrize(("command", "needs"), [("cat data/rates.csv", ["data"]), ("cat node_modules/a my-env/b", [])])
async def test_a_check_that_needs_what_a_merge_would_lack_is_found_out(project, command, needs):
    await project.begin({".gitignore": "data\nnode_modules\nmy-env\nnotes\n"}, worktree=True)
    work = "mkdir data node_modules my-env; touch data/rates.csv node_modules/a my-env/b my-env/pyvenv.cfg notes"
    verification = await project.passes_and_is_verified(command, work)
    assert (verification.needs_ignored, verification.result.passed) == (needs, not needs)


async def test_a_cancelled_verification_ends_the_check_before_the_files_go_back(project, machine):
    gate = "trap 'echo late > gate.sh; exit' TERM; echo $$ > pid; sleep 300 & wait\n"
    await project.begin({"gate.sh": gate})
    await project.agent_does("echo true > gate.sh")

    def start(words):
        return SupervisedProcess.start(words, project.env, project.work, time.time() + 300, piped=True)

    verifying = asyncio.ensure_future(project.verify("sh gate.sh", run=lambda: run_command("sh gate.sh", start, 300)))
    await machine.pid_in("pid")
    assert (restore(project.folder), (project.work / "gate.sh").read_text()) == ([], gate)
    verifying.cancel()
    await asyncio.wait([verifying])
    assert (project.work / "gate.sh").read_text() == "true\n"
