"""``show --markdown``, read back by a Markdown parser."""

import random

from markdown_it import MarkdownIt
from msgspec.structs import replace

from tests.support import sample_runs
from tideover.records import Change, Exchange
from tideover.report import markdown

PIECES = [
    "`",
    "``",
    "```",
    "~~~",
    "\n",
    "\n\n",
    "\r",
    "\u2028",
    " ",
    "    ",
    "\t",
    "\\",
    "|",
    "<b>",
    "<!--",
    "# ",
    "- ",
]


def outside_code(text):
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    leaves = [leaf for token in tokens for leaf in token.children or [token]]
    return "".join(leaf.content for leaf in leaves if leaf.type not in ("fence", "code_inline"))


def test_it_has_the_task_the_answer_the_check_and_the_changes_and_no_local_path():
    text = markdown.of_run(sample_runs.night())
    for part in (sample_runs.TASK, sample_runs.ANSWER, "`pytest -q` passed", "- `src/tides.py`: modified, +1 -1"):
        assert part in text
    assert "/home" not in text + markdown.of_run(sample_runs.batch())


def test_outside_text_cannot_leave_its_quotes_or_mention_anyone():
    chance = random.Random(1)
    for _ in range(150):
        text = "@evil".join("".join(chance.choices(PIECES, k=chance.randrange(4))) for _ in range(4))
        for details in (sample_runs.hostile(text), sample_runs.batch(text)):
            prose = outside_code(markdown.of_run(details))
            assert "evil" not in prose, text
            assert "tideover run" in prose, text


def test_the_longest_night_fits_a_pull_request_and_a_batch_keeps_its_merge():
    long = sample_runs.night(
        exchanges=[Exchange("`" * 16_000, f"{number}\x1b" * 8000) for number in range(99)],
        changes=[Change("x" * 4000, "added", 1, 0)] * 5000,
    )
    batch = sample_runs.batch()
    batch.run = replace(batch.run, tasks=batch.run.tasks * 200)
    texts = [markdown.of_run(details) for details in (long, batch)]
    assert [len(text) < 65_536 and "The rest is left out" in outside_code(text) for text in texts] == [True, True]
    assert "git merge --no-edit tideover/ba7c40000000\n" in texts[1]
