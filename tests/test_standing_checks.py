"""Rules for the tree itself."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WAITS = {
    "sleep",
    "timeout",
    "timeout_at",
    "wait_for",
    "call_later",
    "call_at",
    "reschedule",
    "timedelta",
    "ClientTimeout",
}
TIME_NAME = re.compile(
    r"timeout|seconds|_ms$|Ms$|delay|interval|idle(?!_rounds|_sessions)|wait|grace|deadline|within|(?-i:_at$)|^now$",
    re.IGNORECASE,
)


def durations_in(source):
    """The lines with a written duration, or with a number that is used as one. Zero is no duration."""

    def name_of(node):
        return getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", None) or ""

    def is_time(node):
        return TIME_NAME.search(name_of(node)) or (
            isinstance(node, ast.Call) and name_of(node.func) in ("time", "monotonic")
        )

    def is_number(node):
        if isinstance(node, ast.BinOp):
            return is_number(node.left) and is_number(node.right)
        return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value != 0

    def suspects(node):
        match node:
            case ast.Call(func, args, keywords) if name_of(func) in WAITS:
                return [*args, *(keyword.value for keyword in keywords)]
            case ast.keyword(value=value) if is_time(node):
                return [value]
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if is_time(target):
                return [value]
            case ast.BinOp(left, ast.Add() | ast.Sub(), right) | ast.Compare(left, _, [right]):
                return [right] if is_time(left) else [left] if is_time(right) else []
            case ast.Dict(keys, values):
                return [v for k, v in zip(keys, values, strict=True) if TIME_NAME.search(str(getattr(k, "value", "")))]
            case ast.arguments(args=names, defaults=values):
                return [v for name, v in zip(reversed(names), reversed(values), strict=False) if is_time(name)]
        return []

    nodes = list(ast.walk(ast.parse(source)))
    written = [n for n in nodes if isinstance(n, ast.Constant) and re.fullmatch(r"([\d.]+(ms|s|m|h))+", str(n.value))]
    return sorted(node.lineno for node in written + [s for n in nodes for s in suspects(n) if is_number(s)])


@pytest.mark.parametrize(
    "line",
    [
        "asyncio.sleep(0.5)",
        "asyncio.timeout(5 * 60)",
        "run(timeout=3)",
        "GRACE = 2",
        "end = time.time() + 30",
        "late = waited_seconds > 5",
        "x = {'httpIdleTimeoutMs': 300000}",
        "def f(delay=1): pass",
        "lease = '45m'",
    ],
)
def test_the_duration_check_sees_a_literal(line):
    assert durations_in(line) == [1]


def test_no_duration_literal_stands_outside_budgets():
    files = [file for file in (ROOT / "src").rglob("*.py") if file.name != "budgets.py"]
    assert files
    assert [f"{file.name}:{line}" for file in files for line in durations_in(file.read_text())] == []


def test_every_promise_names_tests_that_exist():
    _, *sections = re.split(r"^### ", (ROOT / "docs/contributing/guarantees.md").read_text(), flags=re.MULTILINE)
    assert [section.partition(".")[0] for section in sections] == [f"P{number}" for number in range(1, 22)]
    named = [re.findall(r"^- `(.*)`$", section, re.MULTILINE) for section in sections]
    assert all(named)
    defined = {
        f"{file.relative_to(ROOT)}::{test}"
        for file in ROOT.glob("tests/**/test_*.py")
        for test in re.findall(r"^(?:async )?def (test_\w+)", file.read_text(), re.MULTILINE)
    }
    assert [name for names in named for name in names if name not in defined] == []
