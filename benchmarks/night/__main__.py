"""``make night``. Cells that only wait do so side by side, which takes up to 16 GB of memory."""

import argparse
import asyncio
import signal
import sys
import time
from pathlib import Path

import psutil

from benchmarks import programs
from benchmarks.night import table
from benchmarks.night.agents import AGENTS
from benchmarks.night.cell import COLUMNS, Cell
from benchmarks.night.hazards import HAZARDS
from tests.support import clients
from tideover import config
from tideover.agents.pi import install
from tideover.budgets import MIB, MINUTE, SECOND

_IDLE_AFTER = 3 * SECOND
_SPARE_MEMORY = 2048 * MIB


async def _play(cell, chosen):
    start, result = time.monotonic(), "stopped"
    try:
        result = await cell.play()
        table.append(chosen.results, cell, result, time.monotonic() - start)
        return result
    finally:
        name, seconds = f"{cell.hazard.name}, {cell.agent.name}, {cell.column}", time.monotonic() - start
        programs.say(f"{name}: {result} (status {cell.status}, {len(cell.calls)} calls, {seconds:.0f} s)")
        if chosen.verbose or (result != "pass" and cell.column == "tideover"):
            lines = [*_calls(cell)[-20:], *cell.output.splitlines()[-30:]]
            programs.say("\n".join(f"    {line[:300]}" for line in lines))
        cell.calls.clear()


def _calls(cell):
    def line(call):
        answer = call.answer and (call.answer.refusal or call.answer.arguments or call.answer.text)
        at = call.prompt.at - cell.calls[0].prompt.at
        return f"{at:6.1f} s, {call.prompt.tool_results} results, {call.fault}: {answer}"

    return list(map(line, cell.calls))


async def _play_all(cells, chosen):
    """A cell is busy while it starts or makes calls. The next begins when few are, and there is memory for it."""
    tasks = {}

    def full():
        playing = [cell for cell, task in tasks.items() if not task.done()]
        busy = sum(cell.active_at is None or time.monotonic() - cell.active_at < _IDLE_AFTER for cell in playing)
        return busy >= chosen.busy or (playing and psutil.virtual_memory().available < _SPARE_MEMORY)

    async with asyncio.TaskGroup() as group:
        for cell in cells:
            while full():
                await asyncio.sleep(0.1)
            tasks[cell] = group.create_task(_play(cell, chosen))
    return {cell: task.result() for cell, task in tasks.items()}


def _command_line():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, known in (("hazard", HAZARDS), ("agent", AGENTS), ("column", COLUMNS)):
        parser.add_argument(f"--{name}", nargs="+", choices=known, default=known, metavar="NAME", help=", ".join(known))
    parser.add_argument("--results", type=Path, default=config.cache() / "night.json", help="the file to append to")
    parser.add_argument("--failed", action="store_true", help="only the cells that have not passed in that file")
    parser.add_argument("--table", action="store_true", help="only print that file's table")
    parser.add_argument("--busy", type=int, default=3, help="cells that may use the CPU at once")
    parser.add_argument("--verbose", action="store_true", help="show every cell's calls and output")
    return parser.parse_args()


async def main():
    chosen, start = _command_line(), time.monotonic()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the cells would inherit that it is ignored
    before = table.read(chosen.results)
    cells = [
        Cell(HAZARDS[hazard], AGENTS[agent], column)
        for hazard in chosen.hazard
        for agent in chosen.agent
        for column in chosen.column
        if not chosen.table and agent not in HAZARDS[hazard].out_of_reach
        if not chosen.failed or not before.get((hazard, agent, column), "").startswith("pass")
    ]
    await install.pi_command(programs.say)
    await clients.install_agents(programs.say)
    try:
        results = await _play_all(cells, chosen)
    except asyncio.CancelledError:
        return f"Stopped. The cells that had ended are in {chosen.results}."
    print(table.markdown(table.read(chosen.results)))
    print(f"\n{programs.hardware()}. {len(cells)} cells took {(time.monotonic() - start) / MINUTE:.1f} minutes.")
    return any(result != "pass" for cell, result in results.items() if cell.column == "tideover")


sys.exit(asyncio.run(main()))
