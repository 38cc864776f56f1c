"""The program behind a shim. Its arguments are the agent's name, and then the agent's own.

It plans the agent's routes, opens them under the lease that it runs in, and then becomes the agent.
"""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from tideover.agents import registry
from tideover.agents.plan import plan_routes
from tideover.agents.routing import parent_run, shims
from tideover.agents.routing.command_line import CommandLine
from tideover.agents.routing.router import Situation
from tideover.errors import TideoverError

_REFUSED = 2


async def prepare(name: str, arguments: list[str]) -> CommandLine:
    program = shims.real_program(name, os.environ.get("PATH"))
    if program is None:
        raise TideoverError(f"cannot run {name}: it is no longer on PATH")
    command, run, token = [program, *arguments], parent_run.read(os.environ), os.environ.get("TIDEOVER_TOKEN", "")
    unrouted = CommandLine(command, {**os.environ, "PATH": shims.without_shims(os.environ.get("PATH"))})
    if run is None or not token:
        _say(f"warning: {name} was started without the run's variables, so its calls are not routed.")
        return unrouted
    if run.command == parent_run.command_checksum(name, arguments):
        return unrouted  # a version manager's shim is passing on a command that is routed already
    alone = run.users_environment(unrouted.env, token)
    situation = Situation(command=command, directory=Path.cwd(), env=alone, config=run.config)
    if not registry.router_for(command, name)(situation).calls_models:
        return CommandLine(command, {variable: value for variable, value in alone.items() if value != token})

    plan = await plan_routes(command, agent=name, directory=Path.cwd(), config=run.config, in_shim=True)
    scratch = Path(os.fsdecode(run.scratch))
    grant = replace(run.grant, token=token)
    launcher = await plan.connect(os.environ["TIDEOVER_URL"], grant, Path(tempfile.mkdtemp(dir=scratch)))
    for line in [launcher.line, *(f"warning: {warning}" for warning in plan.warnings)]:
        with contextlib.suppress(FileExistsError):  # a loop says it only once
            (scratch / f"said-{parent_run.checksum(line)}").touch(exist_ok=False)
            _say(line)
    return launcher.start()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"tideover: {''.join(filter(str.isprintable, text))}\n".encode())


def main() -> None:
    name, *arguments = sys.argv[1:]
    try:
        launch = asyncio.run(prepare(name, arguments))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(launch.command[0], launch.command, launch.env)
    except TideoverError as error:
        _say(str(error))
    except OSError as error:
        _say(f"cannot run {name}: {error.strerror}: {error.filename}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(_REFUSED)
