"""The morning's answers as plain lines, for the end of a run and for ``show``. Outside text is made safe here."""

from collections.abc import Sequence

from tideover.records import RunRecord, RunSummary
from tideover.report import facts, next_steps, tasks, words

_FILES_SHOWN = 20
_OUTPUT_LINES = 5
_EARLIER_ANSWER = 300


def lines(record: RunRecord, children: Sequence[RunSummary]) -> list[str]:
    """What follows the summary. The last answer is not here, since it goes to standard output."""
    resumed = ["The counts and the cost include the time before it was resumed."]
    earlier = [
        f"To “{words.brief(prompts[0], 60)}” it said: {words.brief(answer, _EARLIER_ANSWER)}"
        for prompts, answer in facts.said(record)
        if prompts and answer and answer != record.answer
    ]
    return [
        *with_output(facts.reasons(record, record.attempts), _OUTPUT_LINES),
        *(resumed if facts.was_resumed(record, record.attempts) else []),
        *changes(record, _FILES_SHOWN),
        *check(record, _OUTPUT_LINES),
        *of_tasks(record, children),
        *map(words.one_line, facts.notes(record)),
        *earlier,
    ]


def changes(run: RunSummary, limit: int | None) -> list[str]:
    if (changed := facts.changed(run)) is None:
        return []
    listed = run.changes or []
    rows = [f"  {each.status:<8}  {words.path(each.path)}  {facts.lines_of(each)}" for each in listed[:limit]]
    if len(rows) < len(listed):
        rows.append(f"  and {len(listed) - len(rows):,} more")
    where = next_steps.files(run)
    return [changed + (":" if rows else "."), *rows, *([words.safe(where)] if where else [])]


def check(run: RunSummary, limit: int | None) -> list[str]:
    return [*map(words.one_line, facts.check(run)), *_quoted(facts.check_output(run), limit)]


def with_output(messages: Sequence[str], limit: int | None) -> list[str]:
    """What follows a message's first line is a program's output."""
    parts = (message.partition("\n") for message in messages)
    return [line for first, _, output in parts for line in (words.one_line(first), *_quoted(output, limit))]


def _quoted(output: str, limit: int | None) -> list[str]:
    return [f"  | {line}" for line in words.safe(output).splitlines()[-(limit or 0) :]]


def of_tasks(batch: RunSummary, children: Sequence[RunSummary]) -> list[str]:
    found = []
    for number, task in enumerate(tasks.of_batch(batch, children), 1):
        found += [f"{number}. {words.brief(task.title)}", "   " + ": ".join(filter(None, [task.outcome, task.figures]))]
        if task.needs:
            found.append(f"   {words.one_line(task.needs)}")
        if task.step:
            found.append(words.safe(f"   To {task.step.purpose}: {task.step.command}"))
    return found
