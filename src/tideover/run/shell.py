"""Reads shell text well enough to tell which programs and files it names. Nothing is expanded or run."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<comment>\#.*)
      | (?P<redirect>\d*(?:>>|<<|[<>])&?)
      | (?P<separator>\|\||&&|\$\(|[|&;()`\n])
      | (?P<word>(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$(?!\()|[^\s|&;()<>`'"\\$])+)""",
    re.VERBOSE,
)
_BEFORE_A_COMMAND = re.compile(r"[A-Za-z_]\w*=.*|[!{}]|if|then|elif|else|fi|while|until|do|done|time|exec", re.DOTALL)


class SimpleCommand(NamedTuple):
    words: list[str]
    """The program and its arguments, without assignments, keywords and redirections."""
    examined: bool
    """Its output goes to another command or a file."""


def simple_commands(text: str) -> Iterator[SimpleCommand]:
    words: list[str] = []
    examined, previous = False, ""
    for token in _TOKEN.finditer(text.replace("\\\n", "") + "\n"):
        if token["separator"]:
            if words:
                yield SimpleCommand(words, examined or token[0] == "|")
            words, examined = [], token[0] in ("$(", "`")
        elif token["word"] and previous:
            examined |= previous in (">", ">>") and token[0] != "/dev/null"
        elif token["word"] and (words or not _BEFORE_A_COMMAND.fullmatch(token[0])):
            words.append("".join(shlex.split(token[0])))
        previous = token["redirect"] or ""
