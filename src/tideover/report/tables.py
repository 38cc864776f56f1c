"""``tideover runs`` and ``tideover show``, laid out for a terminal of 80 columns or more."""

import textwrap
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tideover.budgets import format_duration
from tideover.records import Booking, RunDetails, RunSummary
from tideover.report import calls, ending, facts, next_steps, words

ROWS_SHOWN = 30
_CHECKPOINTS_SHOWN = 3
_NAME_WIDTH = 10
_WIDE = 120
_TONES = {"open": "cyan", "failed": "yellow", "spare": "dim", "whole": ""}

Row = list[str | Text]


def runs(console: Console, listed: Sequence[RunSummary]) -> None:
    """A narrow terminal gets the task in place of the figures. A column with nothing in it is left out."""
    columns: dict[str, Callable[[RunSummary], str | Text | None]] = {
        "run": lambda run: run.id[:8],
        f"started {words.moment(listed[0].started_at, '%Z')}": lambda run: words.short_moment(run.started_at),
        "outcome": _outcome,
        "agent": lambda run: run.agent and words.brief(run.agent, 8),
        "check": facts.check_mark,
    }
    if console.width >= _WIDE:
        columns |= {
            ">files": lambda run: None if run.changes is None else words.number(len(run.changes)),
            ">time": lambda run: format_duration(run.elapsed_seconds),
            ">turns": lambda run: str(run.turns),
            ">retries": lambda run: str(run.retries),
        }
    columns |= {">cost": lambda run: words.dollars(calls.total_cost(run)), "folder: task": _task}
    columns = {head: cell for head, cell in columns.items() if head == "folder: task" or any(map(cell, listed))}
    _table(console, list(columns), [[cell(run) or "-" for cell in columns.values()] for run in listed], wrap=False)


def leases(console: Console, listed: Sequence[RunSummary]) -> None:
    rows: list[Row] = [
        [
            run.id,
            run.kind,
            words.moment(run.started_at + run.lease_seconds, "%b %d %H:%M %Z"),
            str(run.turns),
            words.dollars(calls.total_cost(run)),
            words.one_line(facts.model_of(run)),
        ]
        for run in listed
    ]
    _table(console, ["lease", "kind", "expires", ">turns", ">cost", "provider"], rows, wrap=False)


def details(console: Console, told: RunDetails, *, everything: bool = False) -> None:
    run, limit = told.run, None if everything else ROWS_SHOWN
    console.print(Text.assemble(f"run {run.id}  ", _outcome(run), style="bold"))
    _prose(console, [facts.verdict(told), *ending.with_output(facts.status(told), limit)])
    for block in (ending.changes(run, limit), ending.check(run, limit), ending.of_tasks(run, told.children)):
        if block:
            console.print()
            _prose(console, block)
    for prompts, answer in facts.said(run):
        for index, text in enumerate(prompts):
            _section(console, facts.heading_of_prompt(run, index), [words.safe(text)])
        _section(console, "it said", [words.safe(answer)] if answer else [])
    _section(console, "notes", map(words.one_line, facts.notes(run)))
    _section(console, "next", (words.safe(f"To {why}: {how}") for why, how in next_steps.of_run(run, told.children)))

    console.print()
    wrap = textwrap.TextWrapper(max(console.width - _NAME_WIDTH, 1), break_long_words=False, break_on_hyphens=False)
    for name, text in facts.of_run(told):
        for index, line in enumerate(wrap.wrap(words.one_line(text))):
            console.print(Text.assemble((("" if index else name).ljust(_NAME_WIDTH), "dim"), line), soft_wrap=True)
    _log(console, "event", [(mark.started_at, mark.label) for mark in facts.events(told)], limit)
    checkpoints = [(each.at, f"{each.number}: {each.reason}") for each in run.checkpoints]
    _log(console, "checkpoint", checkpoints, limit and _CHECKPOINTS_SHOWN)
    if everything:
        _log(console, "command", [(mark.started_at, mark.label) for mark in facts.commands(told)], limit)
    if told.children and not run.tasks:
        console.print("\nchildren", style="bold")
        runs(console, told.children)
    _attempts(console, told, limit)


def _prose(console: Console, lines: Iterable[str]) -> None:
    """An indented line is a path, a command or a program's output. It stays whole, so that it can be copied."""
    wrap = textwrap.TextWrapper(console.width, break_long_words=False, break_on_hyphens=False)
    for line in lines:
        console.print(line if line.startswith(" ") else wrap.fill(words.one_line(line)), soft_wrap=True)


def _section(console: Console, heading: str, lines: Iterable[str]) -> None:
    if text := "\n".join(lines):
        console.print(f"\n{heading}", style="bold")
        console.print(text, soft_wrap=True)


def _log(console: Console, noun: str, entries: Sequence[tuple[float, str]], limit: int | None) -> None:
    if entries:
        console.print(f"\n{noun}s", style="bold")
    for at, text in entries[_hidden(console, len(entries), limit, noun) :]:
        console.print(f"{words.clock_time(at)}  {words.one_line(text)}", soft_wrap=True)


def _outcome(run: RunSummary) -> Text:
    if calls.all_failed(run):
        return Text(f"{run.outcome} (!)", "yellow")
    return Text("waiting" if facts.waiting(run) else run.outcome, words.colour_of(run.outcome))


def _task(run: RunSummary) -> Text:
    project = facts.project_of(run)
    return Text.assemble(
        (f"{calls.EVERY_CALL_FAILED}; " if calls.all_failed(run) else "", "yellow"),
        (f"{wait.removeprefix('waiting ')}; " if (wait := facts.waiting(run)) else "", "yellow"),
        ("↳ " if run.parent else "", "dim"),
        (f"{words.one_line(project)}: " if project else "", "dim"),
        words.one_line(run.title or facts.model_of(run)),
    )


def _hidden(console: Console, count: int, limit: int | None, noun: str) -> int:
    """Say how many of the earliest are left out, and return that number."""
    hidden = max(count - (limit or count), 0)
    if hidden:
        console.print(f"{words.counted(hidden, f'earlier {noun}')} not shown; --all shows them.", style="dim")
    return hidden


def _attempts(console: Console, told: RunDetails, limit: int | None) -> None:
    attempts = calls.all_attempts(told)
    if not attempts:
        if why := calls.why_no_attempts(told):
            console.print(f"\n{why}", style="dim")
        return
    console.print("\nattempts", style="bold")
    shown = attempts[_hidden(console, len(attempts), limit, "attempt") :]
    # The model is named on the first row, and wherever it changes.
    models = [f"{attempt.provider}/{attempt.model}" for attempt in shown]
    rows = [
        _attempt(attempt, result, told.waited.get(attempt.id), model if model != before else None)
        for attempt, result, model, before in zip(shown, calls.results(shown), models, [None, *models], strict=False)
    ]
    _table(console, [">turn", "result", ">took", ">wait", ">in", ">out", ">cost", "detail"], rows, wrap=True)


def _attempt(attempt: Booking, result: str, waited: float | None, model: str | None) -> Row:
    usage = attempt.usage
    said = [
        model and (f"fallback {model}" if attempt.target else model),
        calls.remark(attempt) or (attempt.keepalives and words.counted(attempt.keepalives, "keepalive")),
        attempt.cause and attempt.request_id and f"request {attempt.request_id}",
    ]
    return [
        str(attempt.turn),
        Text(result, _TONES[calls.tone(result)]),
        format_duration(attempt.elapsed_seconds),
        format_duration(waited) if waited else "",
        words.number(usage.input_tokens if usage else None),
        words.number(usage.output_tokens if usage else None),
        calls.attempt_cost(attempt),
        "\n".join(words.one_line(text) for text in said if isinstance(text, str) and text),
    ]


def _table(console: Console, heads: list[str], rows: Sequence[Row], *, wrap: bool) -> None:
    """A head that begins with ``>`` is aligned right. The last column gets the width that the others leave."""
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="bold", expand=True)
    for head in heads[:-1]:
        table.add_column(head.lstrip(">"), justify="right" if head[0] == ">" else "left", no_wrap=True)
    table.add_column(heads[-1], ratio=1, no_wrap=not wrap, overflow="fold" if wrap else "ellipsis")
    for row in rows:
        table.add_row(*row)
    console.print(table)
