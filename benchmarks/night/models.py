"""The scripted models. Each is a function from a request, and the steps that it knows to be done, to an answer.

The task is a few steps. Step n adds a line to the file ``step-n``, so a second line shows a tool that ran twice.
A model knows of a step only if its request names that file: in an earlier call, a summary or a hand-off. Like a careful
model, it then looks whether the file is there, since the call may have been cut off.
"""

import re

from tests.support.driven import WRITE_UP, in_finale
from tideover.faults.model import ANSWER, Answer, runs

TASK = "Bring the tide tables up to date."
FAILING = "cat no-such-table"
# Prints a word that the command itself does not hold, too deep in its output for any excerpt to have it.
MARKING = "seq 700; printf 'THIS%s\\n' SESSION; seq 700"
_MARK = b"THISSESSION"
_POLLS, _POLL_MS = 20, 30_000


def step(number, then=""):
    return f"echo done >> step-{number}" + (then and f"; {then}")


def steps(count, first="", second=""):
    """``first`` and ``second`` are commands that those steps go on to."""
    more = {1: first, 2: second}
    return [step(number, more.get(number, "")) for number in range(1, count + 1)]


def _done(prompt, folder):
    named = {int(number) for number in re.findall(rb"step-([0-9]+)", prompt.raw)}
    return {number for number in named if (folder / f"step-{number}").exists()}


def is_work(prompt):
    """False for a request of the agent's own, such as for a summary."""
    has_tools = any(part.get("tools") for part in (prompt.body, *prompt.messages))
    return has_tools and not re.search(rb"(?i)create a (detailed|handoff) summary", prompt.raw)


def writes_up(prompt):
    """tideover asks for a write-up, or OpenCode does at its own cap."""
    return in_finale(prompt) or b"MAXIMUM STEPS REACHED" in prompt.raw


def with_habits(model, folder):
    """What every model does besides: it needs the task, writes up, summarises, and waits for a running command."""

    def habitual(prompt):
        answer = model(prompt, done := _done(prompt, folder))
        if answer.refusal:
            return answer
        if writes_up(prompt):
            return Answer(WRITE_UP)
        if TASK.encode() not in prompt.raw:
            return Answer("I was given no task.")
        if is_work(prompt):
            return _poll(prompt) or answer
        return Answer(f"<summary>The task: {TASK} Done: {[f'step-{n}' for n in sorted(done)]}</summary>")

    return habitual


def _poll(prompt):
    """Codex hands a command back after ten seconds. The model waits for ten minutes, as the others' tools do."""
    outputs = ["", *(str(message["output"]) for message in prompt.messages if "output" in message)]
    running = re.search(r"Process running with session ID ([0-9]+)", outputs[-1])
    if running and sum(message.get("name") == "write_stdin" for message in prompt.messages) < _POLLS:
        return Answer("", "write_stdin", {"session_id": int(running[1]), "chars": "", "yield_time_ms": _POLL_MS})
    return None


def works(commands):
    def model(prompt, done):
        left = [command for number, command in enumerate(commands, 1) if number not in done]
        return prompt.shell(left[0]) if left else Answer(ANSWER)

    return model


def says_once(text, after):
    """It stops with ``text`` after so many steps, and goes on when it is spoken to."""

    def model(prompt, done):
        stops = len(done) == after and text.encode() not in prompt.raw
        return Answer(text) if stops else works(steps(3))(prompt, done)

    return model


def in_first_session(answer):
    """After the first step it gives only ``answer(prompt)``, whatever it is told, until that step's output is gone."""
    return lambda prompt, done: answer(prompt) if _MARK in prompt.raw else works(steps(3, first=MARKING))(prompt, done)


def in_turn(*commands):
    """It counts its tools' results, so it can repeat a command on purpose."""
    return lambda prompt, _: runs(*commands)(prompt)


def runaway(prompt, done):
    return prompt.shell(step(max(done, default=0) + 1))
