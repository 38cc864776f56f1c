"""A stream hangs on a Claude subscription, whose calls pass no proxy. Claude Code and the clock are real."""

import asyncio
import dataclasses

from benchmarks import programs
from benchmarks.night import judges
from benchmarks.night.agents import CLAUDE, Options
from benchmarks.night.cell import Cell
from benchmarks.night.hazards import HAZARDS
from tests.support import clients

_TUNED = Options(env={"CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": "60000"})
WAYS = {
    "tideover, at default settings": (CLAUDE, "tideover"),
    "Claude Code alone": (CLAUDE, "alone"),
    "Claude Code alone, its idle time-out set to 60 s": (
        dataclasses.replace(CLAUDE, alone=CLAUDE.alone | _TUNED),
        "alone",
    ),
}


async def _lost(agent, column):
    """At the provider: from the request that hangs to the next. A night that does not finish is lost whole."""
    cell = Cell(HAZARDS["hung-stream"], agent, column)
    return judges.retries(cell)[1] if await cell.play() == "pass" else float("inf")


async def _all_ways():
    await clients.install_agents(programs.say)
    return await asyncio.gather(*(_lost(*way) for way in WAYS.values()))


def hung_stream(_, results):
    subject, lost = "Time lost to a hung stream on a Claude subscription", asyncio.run(_all_ways())
    results.table([subject, "Time"], [[way, f"{seconds:.0f} s"] for way, seconds in zip(WAYS, lost, strict=True)])
    results.figure(subject, lost[0], at_most=70, unit="s")
