"""The readers of shell text and Makefiles take whatever a project has."""

from hypothesis import given
from hypothesis import strategies as st

from tideover.run.shell import simple_commands
from tideover.run.verification import makefiles

PARTS = [*"\n\n\t\t \\'\"#:;=$()`|&<>@", "test", "A", "$(A)", ".PHONY", "define ", "endef", "include ", "a.c", "ifeq "]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)


@given(TEXTS)
def test_any_text_gives_commands_that_have_a_program(text):
    assert all(command.words for command in simple_commands(text))


@given(TEXTS)
def test_a_makefile_that_is_unchanged_stays_as_it_is(text):
    content = f"test: $(A)\n\t$(A)\n{text}".encode()
    statements = makefiles.parse(content)
    used = makefiles.used_by(["test", makefiles.default_goal(statements)], statements)
    makefiles.included(statements)
    assert makefiles.with_rules(content, content, used) == content


def test_a_line_of_many_references_is_read_at_once():
    assert [each.kind for each in makefiles.parse(b"$(A) " * 200)] == ["directive"]
