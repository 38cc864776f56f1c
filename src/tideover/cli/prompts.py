"""Finds the prompt of ``run`` or ``resume``, and the agent's arguments, which follow ``--``."""

import sys
from typing import Any

from typer.core import TyperCommand

from tideover.errors import TideoverError

AGENT_ARGUMENTS = "tideover.agent_arguments"
_FURTHER_WORDS = "tideover.further_words"


class TextCommand(TyperCommand):
    """A command whose arguments may be text that begins with a dash, such as a Markdown list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words = iter(args[:end])
        valued = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        options: list[str] = []
        texts: list[str] = []
        for word in words:
            if word in valued:
                if (value := next(words, None)) is None:
                    return super().parse_args(ctx, [word])  # which says that the value is missing
                options += [word, value]
            else:
                (options if word.partition("=")[0] in valued or not _is_prose(word) else texts).append(word)
        texts = self.arguments(ctx, texts, args[end + 1 :])
        return super().parse_args(ctx, [*options, "--", *texts] if texts else options)

    def arguments(self, ctx: Any, before: list[str], after: list[str]) -> list[str]:
        """The command's arguments, from the words before and after ``--`` that are not its options."""
        return [*before, *after]


class PromptCommand(TextCommand):
    """``run``, where the words after ``--`` are the agent's."""

    def arguments(self, ctx: Any, before: list[str], after: list[str]) -> list[str]:
        if not before and after and _is_prose(after[0]):
            before, after = after[:1], after[1:]
        ctx.meta[AGENT_ARGUMENTS], ctx.meta[_FURTHER_WORDS] = after, before[1:]
        return before[:1]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An unknown option is named first, since its value looks like a second prompt."""
        rest = super().parse_args(ctx, args)
        if ctx.meta[_FURTHER_WORDS] and not ctx.resilient_parsing:
            raise TideoverError("the prompt must be one argument: put it in quotes")
        return rest


def _is_prose(word: str) -> bool:
    """No option's name holds a space."""
    return word == "-" or not word.startswith("-") or len(word.split()) > 1


def read_prompt(given: str | None) -> str:
    from tideover.run.spec import MAX_PROMPT, PROMPT_TOO_LONG

    if given is not None and given != "-":
        return given
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
    try:
        if len(data := sys.stdin.buffer.read(MAX_PROMPT + 1)) > MAX_PROMPT:
            raise TideoverError(PROMPT_TOO_LONG)
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise TideoverError("the prompt on standard input is not UTF-8 text; save it as UTF-8") from None
