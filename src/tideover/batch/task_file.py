"""Reads the Markdown file that lists a batch's tasks."""

import re
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token
from msgspec import Struct

from tideover.budgets import MIB
from tideover.errors import TideoverError
from tideover.records import shortened

MAX_TASKS = 1000
MAX_SIZE = MIB
MAX_LINES = 20_000
_LONGEST_TITLE = 200

_FRONT_MATTER = re.compile(r"\A---\n(?:(?!until:|agent:)[\w-]+:.*\n(?:[ -] .*\n)*)+---$", re.MULTILINE)
_AS_TYPED = {r"^##(?=[^#\s])|^##\xa0": "## ", r"^[•–](?=\s)\s|^[-*](?=\[[ xX]?\])|^[-*]\xa0": "- "}
_MARKER = re.compile(r"\s*(?:[-+*]|\d+[.)])\s*")
_BOX = re.compile(r"\[\s*([xX✓✔]?)\s*\](?:\s+|$)")
_OPTION = re.compile(r"\s*+(?:[-+*]\s+)?([*_`]*+)(until|agent)([*_`]*)\s*:(.*)", re.IGNORECASE)


class Assignment(Struct, frozen=True):
    """One task, as it was read."""

    title: str
    prompt: str
    """Its own text."""
    line: int
    until: str | None = None
    agent: str | None = None


class TaskFile(Struct, frozen=True):
    preamble: str
    """The text before the first task, which goes to every task."""
    tasks: list[Assignment]


def read(path: Path, agents: Collection[str]) -> TaskFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise TideoverError(f"cannot read the task file {path}: {error.strerror}") from None
    if len(content) > MAX_SIZE:
        raise TideoverError(f"{path} is over {MAX_SIZE // MIB} MiB; move long material into files that the tasks name")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _refusal(path, content.count(b"\n", 0, error.start), "this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise _refusal(path, text.count("\n", 0, text.index("\0")), "this is not UTF-8 text; save it as UTF-8")
    return _Reader(path, text, agents).read()


def _refusal(path: Path, index: int, problem: str) -> TideoverError:
    return TideoverError(f"{path}, line {index + 1}: {problem}")


def _blocks(lines: list[str], *, html: bool) -> list[Token]:
    return MarkdownIt("commonmark", {"html": html}).disable("inline").parse("\n".join(lines))


def _lines_of(tokens: Iterable[Token]) -> set[int]:
    return {index for token in tokens if token.map for index in range(*token.map)}


class _Reader:
    def __init__(self, path: Path, text: str, agents: Collection[str]) -> None:
        self._path, self._agents = path, agents
        text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), re.sub(r"\r\n?", "\n", text))
        self._lines = lines = [*text.split("\n"), ""]
        if len(lines) > MAX_LINES + 2:
            raise _refusal(
                path, MAX_LINES, f"a batch has {MAX_TASKS:,} tasks and {MAX_LINES:,} lines at most; split it"
            )
        tokens = _blocks(lines, html=True)
        for index in _lines_of(token for token in tokens if token.type == "inline"):
            for typed, meant in _AS_TYPED.items():
                lines[index] = re.sub(typed, meant, lines[index])
        for token in tokens:
            if token.type == "html_block" and re.fullmatch(r"\s*<!--.*-->\s*", token.content, re.DOTALL):
                for index in _lines_of([token]):
                    lines[index] = ""
        self._tokens = _blocks(lines, html=False)  # or a heading right below a tag would be part of the HTML
        self._fenced = _lines_of(token for token in self._tokens if token.type == "fence")

    def read(self) -> TaskFile:
        for token in self._tokens:
            closed = not token.map or token.map[1] - token.map[0] > token.content.count("\n") + 1
            if token.type == "fence" and token.map and not closed and re.search("^## ", token.content, re.MULTILINE):
                raise _refusal(
                    self._path, token.map[0], f"this code block hides the tasks below; close it with {token.markup}"
                )
        starts = self._starts()
        if not starts:
            raise _refusal(self._path, 0, "there is no task; begin each with a `## ` heading, or write them as a list")
        preamble, shared = self._text(0, starts[0][0])
        tasks: list[Assignment] = []
        for (start, title), (end, _) in zip(starts, [*starts[1:], (len(self._lines), "")], strict=True):
            box = _BOX.match(title)
            if box and box[1]:
                continue
            title = title[box.end() if box else 0 :].strip()
            body, options = self._text(start + 1, end)
            if not title and not body:
                continue
            if len(tasks) == MAX_TASKS:
                raise _refusal(self._path, start, f"a batch has {MAX_TASKS:,} tasks at most; split the file here")
            gap = (
                "\n"
                if not self._lines[start].lstrip().startswith("#") and self._lines[start + 1 : end][:1] != [""]
                else "\n\n"
            )
            prompt = f"{title}{gap}{body}".strip()
            title = shortened(" ".join(prompt.partition("\n")[0].split()), _LONGEST_TITLE)
            tasks.append(Assignment(title, prompt, start + 1, **(shared | options)))
        if not tasks:
            raise _refusal(self._path, starts[0][0], "there is no task left: each is ticked or empty")
        return TaskFile(preamble, tasks)

    def _starts(self) -> list[tuple[int, str]]:
        """The line and title of each task. An underlined heading counts last, since `---` is also typed as a rule."""
        found: dict[str, list[tuple[int, str]]] = {"##": [], "-": [], "item": []}
        for token, following in zip(self._tokens, self._tokens[1:], strict=False):
            if token.map and token.type == "heading_open" and token.tag == "h2" and token.level == 0:
                found[token.markup].append((token.map[0], following.content.partition("\n")[0]))
            elif token.map and token.type == "list_item_open" and token.level == 1:
                line = self._lines[token.map[0]]
                if not _OPTION.match(line):
                    found["item"].append((token.map[0], _MARKER.sub("", line, count=1)))
        underlined = found["-"] if len(found["-"]) > 1 or not found["item"] else []
        return found["##"] or underlined or found["item"]

    def _text(self, start: int, end: int) -> tuple[str, dict[str, str]]:
        """These lines without their options, and the options."""
        kept, options = [], {}
        for index in range(start, end):
            line = self._lines[index]
            if index in self._fenced or not (found := _OPTION.match(line)):
                kept.append(line if index in self._fenced else line.rstrip())
                continue
            name, value = found[2].lower(), found[4].strip()
            if found[1] and not found[3]:  # **until:** COMMAND, or all of it in marks
                value = value.removeprefix(found[1]) if value.startswith(found[1]) else value.removesuffix(found[1])
            value = re.sub(r"^(`+)([^`]*)\1$", r"\2", value.replace("\xa0", " ").strip()).strip()
            if name in options:
                fix = "join the commands with &&" if name == "until" else "keep one"
                raise _refusal(self._path, index, f"this task has a second `{name}:`; {fix}")
            if not value:
                raise _refusal(self._path, index, f"`{name}:` needs its value on the same line")
            if name == "agent":
                value = re.sub(r"[ -](code|cli)$", "", value.lower())
                if value not in self._agents:
                    raise _refusal(self._path, index, f"there is no agent {value!r}; use {', '.join(self._agents)}")
            options[name] = value
        said = [index for index, line in enumerate(kept) if line.strip(" -")]  # neither blank nor a rule
        return textwrap.dedent("\n".join(kept[said[0] : said[-1] + 1] if said else [])), options
