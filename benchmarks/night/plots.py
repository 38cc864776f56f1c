"""What happens to a cell from outside. Each plot returns the exit status that the user sees last."""

import fcntl
import os
import shutil
import signal
import termios

from benchmarks.night import processes

STRIKE_HERE = "sleep 8"
"""What the second step goes on to, so that a plot can strike inside a tool."""


async def left_alone(cell):
    return await cell.ended(cell.start())


async def _in_second_step(cell, started):
    """False if the command ended before it."""
    await cell.until(lambda: (cell.work / "step-2").exists() or started.poll() is not None)
    return started.poll() is None


async def crash(cell):
    if await _in_second_step(cell, started := cell.start()):
        agents = [each for each in processes.of(cell.root) if processes.is_agent(each, cell.agent.name)]
        assert agents, "the agent's process was not found"
        processes.kill(agents)
    return await cell.ended(started)


async def power_cut(cell):
    if not await _in_second_step(cell, started := cell.start()):
        return started.returncode
    await processes.end_all(cell.root)
    return await cell.ended(cell.go_on("--lost"))


async def closed_terminal(cell):
    ours, theirs = os.openpty()
    try:
        terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        started = cell.start(**terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
        with processes.drained(ours, cell.log):
            running = await _in_second_step(cell, started)
    finally:
        os.close(theirs)
        os.close(ours)
    if running:
        os.killpg(started.pid, signal.SIGHUP)  # as the user's shell does to its job
    return await cell.ended(started)


async def moved(cell):
    """The machine is evicted. Only the ``--output`` folder reaches the next one, so an agent alone starts over."""
    output = cell.home / "output"
    if await _in_second_step(cell, started := cell.start("--output", output)):
        started.terminate()
    await cell.ended(started)
    await processes.end_all(cell.root)
    old_home = cell.home
    cell.move_in("another-home", "code/tides")
    if output.exists():
        shutil.copytree(output, cell.home / "carried")
    shutil.rmtree(old_home)
    going_on = cell.start() if cell.column == "alone" else cell.go_on("--from", cell.home / "carried")
    return await cell.ended(going_on)


async def undone(cell):
    """No agent has a command that takes back what a headless session's shell did."""
    status = await left_alone(cell)
    if cell.column == "tideover":
        await cell.ended(cell.tideover("undo", await cell.run_id()))
    return status
