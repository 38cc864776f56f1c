"""A repository with a task file, and a model that does what each task's text says."""

import re

from tests.support.driven import WRITE_UP, in_finale
from tideover.faults.model import Answer


def project(machine, *tasks, files=None):
    """A task is its title, the command that the model runs for it, and any more lines."""
    text = "".join(f"## {title}\n\nRun [[{command}]]\n" + "\n".join([*more, "\n"]) for title, command, *more in tasks)
    for name, content in {"tasks.md": f"Keep the API.\n\n{text}", **(files or {})}.items():
        (machine.work / name).write_text(content)
    machine.git("init", "--initial-branch", "main")
    machine.git("add", ".")
    machine.git("commit", "-m", "First")


def texts(value):
    if isinstance(value, dict | list):
        return "\n".join(map(texts, value.values() if isinstance(value, dict) else value))
    return str(value)


def command_in(prompt):
    return "".join(re.findall(r"Run \[\[(.*?)]]", texts(prompt.messages))[-1:])


def obeys(prompt):
    """It runs each command that it is given, once. One that begins with BLOCKED is its answer."""
    if in_finale(prompt):
        return Answer(WRITE_UP)
    commands = list(dict.fromkeys(re.findall(r"Run \[\[(.*?)]]", texts(prompt.messages))))
    if commands and commands[-1].startswith("BLOCKED"):
        return Answer(commands[-1])
    left = [each for each in commands if not each.startswith("BLOCKED")][prompt.tool_results :]
    return prompt.shell(left[0]) if left else Answer("It is done.")


def branches(machine):
    return machine.git("branch", "--format=%(refname:lstrip=2)").split()


def worktrees(machine):
    return machine.git("worktree", "list").splitlines()[1:]


def subjects(machine, branch):
    return machine.git("log", "--reverse", "--format=%s", f"main..{branch}").splitlines()


def outcomes(record):
    return [task["outcome"] for task in record["tasks"]]
