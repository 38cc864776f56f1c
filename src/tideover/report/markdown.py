"""A run as Markdown, for a pull request's body or a CI summary.

All outside text stands in code spans or fences. There it cannot become markup, mention a person or close an issue.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence

from tideover.budgets import format_duration
from tideover.records import RunDetails, RunSummary, shortened
from tideover.report import facts, next_steps, tasks, words

MAX_LENGTH = 65_000
"""GitHub refuses a body of more than 65,536 characters."""
_FOR_EXCHANGES = 36_000
_SHORTEST_SHARE = 500
_LONGEST_QUOTE = 3000
_LONGEST_SPAN = 400
_FILES_LISTED = 50
_WRAP = textwrap.TextWrapper(100, expand_tabs=False, break_long_words=False, break_on_hyphens=False)


def of_run(details: RunDetails) -> str:
    run = details.run
    merges = next_steps.branches_to_merge(run, details.children)
    last = ["To merge the completed tasks:", _fence(next_steps.merge(merges))] if merges else []
    by = f" by {_span(run.agent)}" if run.agent else ""
    last.append(f"tideover run {_span(run.id)}{by}: `{run.outcome}` after {format_duration(run.elapsed_seconds)}.")
    cut = f"The rest is left out. {_span(f'tideover show {run.id}')} has it all."
    blocks, room = [], MAX_LENGTH - len("\n\n".join([cut, *last]))
    for block in _blocks(details):
        if (room := room - len(block) - 2) < 0:
            blocks.append(cut)
            break
        blocks.append(block)
    return "\n\n".join([*blocks, *last])


def _blocks(details: RunDetails) -> Iterator[str]:
    run = details.run
    yield f"**{facts.verdict(details)}**"
    yield from map(_quote, facts.status(details))
    if changed := facts.changed(run):
        yield f"### Changes\n\n{changed}."
    if run.changes:
        yield _list([f"{_span(each.path)}: {each.status}, {facts.lines_of(each)}" for each in run.changes])
    if run.check:
        yield f"### Check\n\n{_span(run.check.command)} {facts.check_result(run)}"
        if run.check.changed_files:
            yield f"The agent changed these files of the check:\n\n{_list(list(map(_span, run.check.changed_files)))}"
        if output := facts.check_output(run):
            yield _fence(words.safe(output)[-_LONGEST_QUOTE:])
    for number, task in enumerate(tasks.of_batch(run, details.children), 1):
        yield "### Tasks\n\n" * (number == 1) + _task(number, task)
    yield from _exchanges(run)
    for text in run.unsent_follow_ups:
        yield f"### Never sent\n\n{_quote(text)}"


def _task(number: int, task: tasks.TaskReport) -> str:
    lines = [f"{number}. {_span(task.title)}: **{task.outcome}**" + (f", {task.figures}" if task.figures else "")]
    if task.needs:
        lines.append(f"- {_span(task.needs)}")
    if task.step:
        lines.append(f"- To {task.step.purpose}: {_span(task.step.command)}")
    return ("\n" + " " * len(f"{number}. ")).join(lines)


def _exchanges(run: RunSummary) -> Iterator[str]:
    texts = []
    for prompts, answer in facts.said(run):
        first = "Task" if run.kind == "run" else "Command"
        texts += [("Added" if index else first, text) for index, text in enumerate(prompts)]
        texts += [("Answer", answer)] if answer else []
    for heading, text in texts:
        yield f"### {heading}\n\n{_quote(text, max(_FOR_EXCHANGES // len(texts), _SHORTEST_SHARE))}"


def _list(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _FILES_LISTED:,} more"] if len(items) > _FILES_LISTED else []
    return "\n".join(f"- {item}" for item in [*items[:_FILES_LISTED], *more])


def _quote(text: str, longest: int = _LONGEST_QUOTE) -> str:
    """Long lines are wrapped, since a fence scrolls sideways."""
    return _fence("\n".join(map(_WRAP.fill, shortened(words.safe(text).strip("\n"), longest).split("\n"))))


def _fence(text: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _span(text: str) -> str:
    text = words.brief(text, _LONGEST_SPAN) or " "
    ticks, space = _backticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _backticks(text: str, fewest: int) -> str:
    """More of them than the text has in a row."""
    return "`" * max([fewest, *(len(row) + 1 for row in re.findall("`+", text))])
