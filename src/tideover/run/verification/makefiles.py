"""Tells the parts of a Makefile that run the check from those that build, and puts the first kind back."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tideover.run.verification.table import CHECK_NAME

NAMES = ("GNUmakefile", "makefile", "Makefile")
"""In the order in which make looks for them."""

_SWITCHES = ("SHELL", ".SHELLFLAGS", "MAKEFLAGS", ".DEFAULT_GOAL", "PATH", "PYTEST_ADDOPTS", "NODE_OPTIONS")
_ASSIGNMENT = re.compile(r"\s*(?:(?:export|override)\s+)*([^\s:=#]+?)\s*(?::{1,3}|[+?!])?=(.*)", re.DOTALL)
_RULE = re.compile(r"(?!\s*(?:ifn?eq|ifn?def|else|-?include)\b)((?:\$\([^)]*\)|[^:#])++)::?([^;]*);?(.*)", re.DOTALL)
_REFERENCE = re.compile(r"\$[({]([\w.-]+)[)}:]")
_BUILDS = re.compile(
    r"\$[({](CC|CXX|AR|LD)\b|(?<!touch )\$@|(?<![\w.-])(cc|gcc|g\+\+|clang|javac|rustc|build|install|npm ci|sync)\s"
)
_SOURCE_WORD = re.compile(r".*\.(c|cc|cpp|cxx|h|hpp|s|o|a|go|rs|java)|-[lLI].+|-std=.*|-pthread|\$|wildcard")
_MAX_NESTING = 8


@dataclass(frozen=True)
class Statement:
    kind: Literal["variable", "rule", "phony", "directive"]
    name: str
    lines: tuple[str, ...]
    """A rule's first line has its prerequisites, and the rest are its recipe."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name


def parse(content: bytes | None) -> list[Statement]:
    statements: list[Statement] = []
    rule, defining = None, False
    text = (content or b"").decode(errors="surrogateescape")
    for line in re.sub(r"[ \t]*\\\n\s*", " ", text).split("\n"):
        if defining:
            statements[-1] = replace(statements[-1], lines=(*statements[-1].lines, line))
            defining = line.strip() != "endef"
        elif not line.strip() or line.lstrip().startswith("#"):
            continue
        elif line.startswith("\t") and rule is not None:
            if statements[-1].key != ("rule", rule):  # the recipe goes on inside a conditional
                statements.append(Statement("rule", rule, ("",)))
            statements[-1] = replace(statements[-1], lines=(*statements[-1].lines, line))
        elif found := re.match(r"define\s+([^\s=]+)", line) or _ASSIGNMENT.match(line):
            statements.append(Statement("variable", found[1], (line,)))
            rule, defining = None, found.re is not _ASSIGNMENT
        elif (found := _RULE.match(line)) and found[1].strip() == ".PHONY":
            statements += [Statement("phony", name, (f".PHONY: {name}",)) for name in _words(found[2])]
        elif found:
            rule, recipe = found[1].strip(), [f"\t{found[3].strip()}"] if found[3].strip() else []
            statements.append(Statement("rule", rule, (line[: found.end(2)].rstrip(), *recipe)))
        else:
            statements.append(Statement("directive", line.strip(), (line,)))
    return statements


def included(statements: Iterable[Statement]) -> list[str]:
    lines = (each.name.split() for each in statements if each.kind == "directive")
    return [name for words in lines if words[0] in ("include", "-include", "sinclude") for name in words[1:]]


def default_goal(statements: Sequence[Statement]) -> str:
    targets = (each.name.split()[0] for each in statements if each.kind == "rule" and each.name)
    return _expand("$(.DEFAULT_GOAL)", statements).strip() or next(
        (t for t in targets if not re.match(r"\.|.*%", t)), ""
    )


@dataclass
class Used:
    """What some goals need of a Makefile."""

    targets: set[str] = field(default_factory=set)
    """Those that run the check, or build a test. The others are the agent's to change."""
    variables: set[str] = field(default_factory=set)
    commands: list[str] = field(default_factory=list)

    def has(self, statement: Statement) -> bool:
        if statement.kind == "variable":
            return statement.name in self.variables
        switch = statement.kind == "directive" or statement.name in (".IGNORE", ".ONESHELL", ".DEFAULT", "%")
        return bool(self.targets) if switch else not self.targets.isdisjoint(statement.name.split())


def used_by(goals: Sequence[str], statements: Sequence[Statement]) -> Used:
    used, seen, waiting = Used(), set(), list(goals)
    rules = [
        (each.name, _expand(each.name, statements).split(), each.lines) for each in statements if each.kind == "rule"
    ]
    while waiting:
        if (target := waiting.pop()) in seen:
            continue
        seen.add(target)
        for written, _, (head, *recipe) in (rule for rule in rules if target in rule[1]):
            waiting += _words(_expand(head, statements).partition(":")[2])
            builds = _SOURCE_WORD.fullmatch(target) or _BUILDS.search(" ".join(recipe) + " ")
            if target in goals or CHECK_NAME.search(target) or not builds:
                used.targets.update([target, *written.split()])
                used.variables |= _variables_in([head, *recipe, *(f"$({name})" for name in _SWITCHES)], statements)
                used.commands += [_expand(line, statements).lstrip("\t @+-").replace("$$", "$") for line in recipe]
    return used


def with_rules(before: bytes, now: bytes, used: Used) -> bytes:
    """``now``, with what is ``used`` as it was ``before``, but for lists of sources. ``now`` itself if that is all."""
    old, new = parse(before), parse(now)
    mixed: list[Statement] = []
    matcher = difflib.SequenceMatcher(None, [each.key for each in old], [each.key for each in new], autojunk=False)
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        olds, news = old[old_start:old_end], new[new_start:new_end]
        if change == "equal":
            mixed += [_with_sources(a, b) if used.has(a) else b for a, b in zip(olds, news, strict=True)]
        else:
            mixed += [each for each in olds if used.has(each)]
            mixed += [each for each in news if not used.has(each) or _adds_sources(each)]
    if (goal := default_goal(old)) in used.targets and goal != default_goal(mixed):
        mixed.append(Statement("variable", ".DEFAULT_GOAL", (f".DEFAULT_GOAL := {goal}",)))
    text = "".join(f"{line}\n" for each in mixed for line in each.lines)
    return now if mixed == new else text.encode(errors="surrogateescape")


def _with_sources(old: Statement, new: Statement) -> Statement:
    def chosen(line: str) -> str:
        tests = {word for word in _words(line) if CHECK_NAME.search(word)}
        alike = (other for other in new.lines if _gist(other) == _gist(line) and tests <= set(_words(other)))
        return line if line in new.lines else next(alike, line)

    return replace(old, lines=tuple(map(chosen, old.lines)))


def _adds_sources(statement: Statement) -> bool:
    """As in ``LDLIBS += -lm``."""
    found = _ASSIGNMENT.match(statement.lines[0]) if statement.kind == "variable" else None
    return found is not None and bool(_words(found[2])) and not _gist(found[2])


def _gist(line: str) -> list[str]:
    return [word for word in _words(line) if not _SOURCE_WORD.fullmatch(word)]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s()]+", text.partition(" #")[0])


def _variables_in(lines: Sequence[str], statements: Sequence[Statement]) -> set[str]:
    names: set[str] = set()
    while more := set(_REFERENCE.findall(" ".join(lines))) - names:
        names |= more
        lines = [line for each in statements if each.kind == "variable" and each.name in more for line in each.lines]
    return names


def _expand(text: str, statements: Sequence[Statement]) -> str:
    """Plain variables only, each as all the values that it is given anywhere."""

    def value(reference: re.Match[str]) -> str:
        lines = (each.lines[0] for each in statements if each.key == ("variable", reference[1]))
        values = [found[2].partition("#")[0].strip() for line in lines if (found := _ASSIGNMENT.match(line))]
        return "make" if reference[1] == "MAKE" else " ".join(values).replace(reference[0], "")

    for _ in range(_MAX_NESTING):
        text = re.sub(r"\$[({]([\w.-]+)[)}]", value, text)
    return text
