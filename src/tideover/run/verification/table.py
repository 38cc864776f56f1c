"""The usual names of tests, and of the settings that say how they are run.

A pattern matches the end of a path, from the start of any of its parts. ``*`` stays within a part, and ``**`` does not.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Row:
    """Each text is a list of words."""

    tools: str = ""
    """The row holds for a check that reaches one of these programs. With none, for any that can run tests."""
    tests: str = ""
    code: str = ""
    """The suffixes of files that a runner loads by itself, so that a new one can change how the other tests fare."""
    settings: str = ""
    """Files that count as a whole."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """By manifest, the dotted keys that count."""
    blocks: Mapping[str, str] = field(default_factory=dict)
    """By manifest, a regular expression for the passages that count."""


TABLE = {
    "any": Row(
        tests="test/** tests/** testdata/** e2e/** golden/** __snapshots__/** snapshots/**.txt *.snap *.golden "
        "*.approved.* *.feature",
    ),
    "Python": Row(
        tests="test_*.py *_test.py tests.py test.py",
        code=".py",
        settings="conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml .coveragerc noxfile.py sitecustomize.py",
        keys={
            "pyproject.toml": "tool.pytest tool.coverage tool.tox tool.hatch.envs.*.scripts tool.poe tool.pdm.scripts",
            "setup.cfg": "tool:pytest coverage:*",
            "tox.ini": "pytest coverage:* tox.env*list testenv*.commands* testenv*.ignore_* testenv*.set*env",
        },
    ),
    "JavaScript and TypeScript": Row(
        tests="*.test.* *.spec.?s *.spec.?sx *.spec.??s *.test-d.ts *[-_]test.?s *[-_]test.??s test-*.?s test-*.??s "
        "test.?s test.??s spec/**.?s __tests__/** __mocks__/** *.snapshot *.cy.?s",
        code=".js .jsx .mjs .cjs .ts .tsx .mts .cts",
        settings="jest.config.* jest.setup.* vitest.config.* vitest.setup.* vitest.workspace.* setupTests.* .mocharc* "
        "ava.config.* playwright.config.* cypress.config.* karma.conf.* jasmine.json .nycrc* .c8rc* .taprc",
        keys={"package.json": "jest mocha ava tap c8 nyc"},
        blocks={
            "vite.config.*": r"^([ \t]+)test: \{(?:[^\n]*\},?$|.*?^\1\},?)",
            ".npmrc": r"^(?:script-shell|node-options)\b[^\n]*",
        },
    ),
    "Go": Row(tests="*_test.go", code=".go"),
    # A Rust test is compiled by itself, or else named by a `mod` line that cannot do without it.
    "Rust": Row(
        tests="tests.rs *_test.rs *_tests.rs",
        settings=".config/nextest.toml",
        keys={
            "Cargo.toml": "test lib.test lib.doctest lib.harness package.autotests workspace.default-members",
            ".cargo/config.toml": "alias target.*.runner",
        },
    ),
    "Java": Row(
        tests="*Test.java *Tests.java *IT.java *Test.kt src/*Test/**",
        code=".java .kt .groovy .scala",
        settings="junit-platform.properties testng.xml .mvn/maven.config",
        blocks={
            "pom.xml": r"<plugin>(?:(?!</plugin>).)*?maven-(?:surefire|failsafe)-plugin.*?</plugin>"
            r"|<(skipTests|skipITs|maven\.test\.[\w.]+|testSourceDirectory)>.*?</\1>",
            "build.gradle*": r"^([ \t]*)(?:test|tasks\b[^\n{]*\b[tT]est\b[^\n{]*?)"
            r"(?:\s*\{(?:[^\n]*\}$|.*?^\1\})|\.[^\n]*)",
        },
    ),
    "Ruby": Row(
        tests="*_spec.rb *_test.rb test_*.rb spec/**.rb spec/fixtures/**",
        code=".rb",
        settings=".rspec .simplecov",
        blocks={
            "Rakefile": r"^(?:[\w:]*(?:Test|Rake)Task\.(?:new|create)|task\W+(?:default|test|spec)\b)"
            r"(?:[^\n]* do\b.*?^end|[^\n]*)"
        },
    ),
    "make and C": Row(
        tests="test_*.c test_*.cc test_*.cpp *_test.c *_test.cc *_test.cpp test.c tests.c",
    ),
    "shell": Row(tests="*.bats test.sh tests.sh test[-_]*.sh *[-_]test.sh *[-_]tests.sh", code=".sh .bash .bats"),
    "just": Row(tools="just", settings="justfile Justfile .justfile"),
    "task": Row(tools="task", settings="Taskfile.yml Taskfile.yaml"),
    "pre-commit": Row(tools="pre-commit", settings=".pre-commit-config.yaml"),
    "ruff": Row(tools="ruff", settings="ruff.toml .ruff.toml", keys={"pyproject.toml": "tool.ruff"}),
    "flake8": Row(tools="flake8", settings=".flake8", keys={"setup.cfg": "flake8", "tox.ini": "flake8"}),
    "pylint": Row(tools="pylint", settings=".pylintrc pylintrc", keys={"pyproject.toml": "tool.pylint"}),
    "mypy": Row(
        tools="mypy", settings="mypy.ini .mypy.ini", keys={"pyproject.toml": "tool.mypy", "setup.cfg": "mypy*"}
    ),
    "pyright": Row(tools="pyright", settings="pyrightconfig.json", keys={"pyproject.toml": "tool.pyright"}),
    "eslint": Row(
        tools="eslint", settings=".eslintrc* eslint.config.* .eslintignore", keys={"package.json": "eslintConfig"}
    ),
    "tsc": Row(tools="tsc", keys={"tsconfig*.json": "exclude compilerOptions.strict* compilerOptions.no[CIU]*"}),
    "golangci-lint": Row(tools="golangci-lint", settings=".golangci.*"),
    "rubocop": Row(tools="rubocop", settings=".rubocop*.yml"),
}

PACKAGES = "package.json Cargo.toml pom.xml build.gradle* tsconfig*.json"
"""A new one of these is a new package, whose settings are the agent's to choose."""

RUNS_NO_TESTS = re.compile(
    r"((npx|uvx|uv run|poetry run|bundle exec|python[\d.]* -m) )?(\S*/)?"
    r"(ruff|flake8|pylint|mypy|pyright|black|isort|eslint|prettier|biome|tsc|golangci-lint|gofmt|rubocop|shellcheck"
    r"|go (vet|build)|cargo (build|check|clippy|fmt)|cd|echo|set)( |$)"
)
"""To a linter or a compiler, a test is source like any other."""

CHECK_NAME = re.compile(
    r"(?<![a-z])(run_?)?(tests?|checks?|verify|validate|lint|ci|smoke|e2e|acceptance|grade)(?![a-z])", re.IGNORECASE
)
EXPECTATION_NAME = re.compile(r"expected|golden|baseline|snapshot|(?<![a-z])want", re.IGNORECASE)
FOUND_NO_TESTS = re.compile(
    r"^=* ?(no tests ran|\d+ deselected)(, \d+ warnings?)? in |^NO TESTS RAN|^(Error: )?No test(s| files) found",
    re.MULTILINE,
)


def matches(path: str, patterns: str) -> bool:
    return bool(patterns and _compiled(patterns).search(path))


def is_test(path: str) -> bool:
    return any(matches(path, row.tests) for row in TABLE.values())


def is_code(path: str) -> bool:
    return any(path.endswith(tuple(row.code.split())) for row in TABLE.values())


@functools.cache
def _compiled(patterns: str) -> re.Pattern[str]:
    meaning = {"**": ".*", "*": "[^/]*", "?": "[^/]", ".": r"\.", " ": "|"}
    either = re.sub(r"\*\*|[*?. ]", lambda found: meaning[found[0]], patterns)
    return re.compile(f"(?:^|/)(?:{either})$", re.DOTALL)
