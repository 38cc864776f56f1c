"""Reading a task file, as people save and type it."""

import pytest

from tideover.batch.task_file import MAX_SIZE, read
from tideover.errors import TideoverError

HEADINGS = """Keep the API.

## Fix the café's rounding
until: pytest tests/test_range.py
agent: claude

Round half up.

## Document the units
"""
LIST = """Keep the API.

- [x] Done already
- [ ] Fix the café's rounding
  until: pytest tests/test_range.py
  agent: claude

  Round half up.
- Document the units
"""


@pytest.fixture
def tasks(tmp_path):
    def tasks(content):
        (tmp_path / "tasks.md").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(tmp_path / "tasks.md", ["claude", "codex"])

    return tasks


@pytest.mark.parametrize(
    "text",
    [
        HEADINGS,
        "\ufeff" + HEADINGS.replace("\n", "\r\n"),
        HEADINGS.replace("\n", "  \r").strip(),
        HEADINGS.replace("## ", "##"),
        HEADINGS.replace("## ", "##\xa0"),
        HEADINGS.replace("up.\n", "up.\n---\n"),
        HEADINGS.replace("## ", "").replace("rounding", "rounding\n---").replace("units", "units\n-----"),
        HEADINGS.replace("until:", "- **Until:**").replace("agent: claude", "- **Agent**: Claude Code"),
        HEADINGS.replace("pytest tests/test_range.py", "`pytest tests/test_range.py`"),
        HEADINGS.replace("until: pytest tests/test_range.py", "`until: pytest tests/test_range.py`"),
        f"---\ntags: [work]\n---\n{HEADINGS}\n<!--\n## Not tonight\n-->\n## [x] Done already\nagent: gone\n",
        LIST,
        LIST.replace("- ", "* ").replace("[x]", "[X]").replace("\n  ", "\n\t"),
        LIST.replace("- ", "1. ").replace("\n  ", "\n   "),
        LIST.replace("- [", "-[").replace("- ", "• "),
        LIST.replace("  until", "  - until").replace("  agent", "- agent"),
    ],
)
def test_it_reads_the_same_however_it_is_saved_or_typed(tasks, text):
    file = tasks(text)
    assert file.preamble == "Keep the API."
    assert [(task.title, task.prompt.split("\n")[-1], task.until, task.agent) for task in file.tasks] == [
        ("Fix the café's rounding", "Round half up.", "pytest tests/test_range.py", "claude"),
        ("Document the units", "Document the units", None, None),
    ]


def test_code_and_deeper_structure_are_part_of_their_task(tasks):
    body = "- a step\n\n### Notes\n\n```yaml\n## no task\nuntil: never\n```\n\n> ## quoted"
    (task,) = tasks(f"until: make test\n\n## One\n\n{body}\n").tasks
    assert (task.prompt, task.until, task.line) == (f"One\n\n{body}", "make test", 3)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "line 1: there is no task"),
        ("# Tonight\nDo things.", "line 1: there is no task"),
        ("Tonight\n- [x] Done", "line 2: there is no task left"),
        ("## A\n\nagent: cursor", "line 3: there is no agent 'cursor'; use claude, codex"),
        ("## A\nuntil: a\nuntil: b", "line 3: .* join the commands"),
        ("## A\nuntil:\nmake", "line 2: .* same line"),
        ("## A\n```\ncode\n## B\n", "line 2: this code block hides"),
        ("## A\n```\ncode\n## B", "line 2: this code block hides"),
        pytest.param("- A\n" * 1001, "line 1001: a batch has 1,000 tasks at most", id="many"),
        pytest.param("- A\n" * 200_000, "line 20001: .* 20,000 lines at most", id="long"),
        pytest.param("x" * (MAX_SIZE + 1), "over 1 MiB", id="large"),
        (HEADINGS.encode("cp1252"), "line 3: .* save it as UTF-8"),
        (HEADINGS.encode("utf-16"), "line 1: .* save it as UTF-8"),
        ("## A".encode("utf-16-le"), "line 1: .* save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_meant_so_is_refused_with_its_line(tasks, content, words):
    with pytest.raises(TideoverError, match=words):
        tasks(content)
