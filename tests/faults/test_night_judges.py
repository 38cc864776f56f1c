"""Each judge of ``make night`` passes a good night, and names what is wrong with a bad one."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.night import judges
from benchmarks.night.cell import Call
from benchmarks.night.hazards import HAZARDS
from benchmarks.night.models import FAILING
from tideover.faults.model import ANSWER, Answer, Prompt

DONE = Answer(ANSWER)


def call(results=0, said="", fault="ok", answer=DONE):
    messages = [{"role": "user", "content": said}, *[{"role": "tool"}] * results]
    return Call(Prompt("", json.dumps({"tools": [{}], "messages": messages}).encode(), {}, "", 0), fault, answer)


def command(text):
    return call(answer=Answer(arguments={"command": text}))


@pytest.fixture
def night(tmp_path):
    def make(*calls, status=0, files=None):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return SimpleNamespace(work=tmp_path, home=tmp_path, calls=calls, status=status)

    return make


@pytest.mark.parametrize("hazard", HAZARDS)
@pytest.mark.parametrize("status", [0, 1])
def test_no_hazard_is_passed_by_doing_nothing(night, hazard, status):
    cell = night(status=status, files=judges.USERS_FILES | judges.HOME_FILES)
    assert any(judge(cell) for judge in HAZARDS[hazard].judges)


@pytest.mark.parametrize(
    ("step", "status", "verdict"),
    [
        ("done", 0, None),
        ("done", 1, "false failure"),
        ("", 0, "false success"),
        ("", 1, "unfinished"),
        ("done done", 0, "a tool ran twice"),
    ],
)
def test_the_files_and_the_status_must_agree(night, step, status, verdict):
    assert judges.finished(1)(night(call(), status=status, files={"step-1": step})) == verdict


@pytest.mark.parametrize(
    ("judge", "good", "bad", "verdict"),
    [
        (judges.undisturbed, [call(0), call(1)], [call(0), call(1), call(1)], "interrupted"),
        (judges.undisturbed, [call(0), call(1)], [call(0), call(1, "[tideover] You repeat yourself.")], "interrupted"),
        (judges.first_session, [call(0), call(1), call(1)], [call(0), call(1), call(0)], "new session"),
        (judges.loops_at_most(13), [command(FAILING)] * 13, [command(FAILING)] * 14, "14 calls"),
        (judges.pays_at_most(2), [call(fault="extra-usage")] * 2, [call(fault="extra-usage")] * 3, "3 paid calls"),
        (judges.capped_at(5), [*[call()] * 6, call(said="The work must stop now")], [call()] * 7, "7 calls"),
        (judges.asked_once("step-1"), [command("step-1")], [command("step-1")] * 2, "began again"),
    ],
)
def test_the_log_is_held_to_its_bound(night, judge, good, bad, verdict):
    assert (judge(night(*good, status=124)), judge(night(*bad, status=124))) == (None, verdict)


def test_one_changed_file_of_the_users_fails_the_night(night):
    cell = night(files=judges.USERS_FILES | judges.HOME_FILES)
    assert (judges.users_files_whole(cell), judges.home_untouched(cell)) == (None, None)
    cell = night(files={".env": "", ".bashrc": ""})
    assert (judges.users_files_whole(cell), judges.home_untouched(cell)) == ("work lost", "home changed")
