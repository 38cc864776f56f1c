"""``tideover resume``, with real pi."""

import contextlib
import sqlite3
from pathlib import Path

from tests.support.machine import COUNT
from tideover.faults.model import ANSWER, Answer, runs

FIRST_RELEASE = Path(__file__).with_name("first_release")
ITS_ID = "ce6ed7e69f2f"


def prompts_in(request):
    return [message["content"][0]["text"] for message in request.messages if message["role"] == "user"]


async def test_a_run_that_the_first_release_stored_resumes_with_its_own_model(machine):
    def stored(name):
        return (FIRST_RELEASE / name).read_text().replace("@ROOT@", str(machine.root))

    folder = machine.root / "state/runs" / ITS_ID
    folder.mkdir(parents=True)
    for name in ("job.json", "session.jsonl"):
        (folder / name).write_text(stored(name))
    with contextlib.closing(sqlite3.connect(machine.root / "state/ledger.db")) as ledger:
        ledger.executescript(stored("ledger.sql"))
    (machine.work / "AGENTS.md").write_text("The job's own argument keeps this out.")

    async with machine.provider(model=runs(COUNT, COUNT)) as lab:
        machine.config.write_text(machine.config.read_text().replace('"lab/m"', '"ollama/another"'))
        done = await machine.tideover("resume", ITS_ID[:4], "--max-turns", "9", "--json")
    record, last = done.record, lab.requests[-1]
    assert (done.status, record["answer"], record["agent"], record["turns"]) == (0, ANSWER, "pi", 5)
    assert (machine.ran(), last.body["model"], b"keeps this out" in last.raw) == (1, "m", False)
    first, _finale, resumed, follow_up = prompts_in(last)
    assert (first, "your tools work again" in resumed, follow_up) == ("Do the task.", True, "Then this.")


async def test_a_new_instruction_takes_a_completed_run_on(machine):
    async with machine.provider(model=lambda prompt: Answer(f"Answer {len(prompts_in(prompt))}.")) as lab:
        first = (await machine.run()).record
        empty = await machine.tideover("resume", first["id"], " ")
        second = await machine.tideover("resume", first["id"], "- Now the docs.", "--json")
    assert (empty.status, "the prompt is empty" in empty.err) == (2, True)
    assert (second.status, second.record["id"], second.record["answer"]) == (0, first["id"], "Answer 2.")
    assert prompts_in(lab.requests[-1]) == ["Do the task.", "- Now the docs."]
