"""The results file, one JSON object to a line, and the table that it makes. A cell's last line counts."""

import json

from benchmarks import programs
from benchmarks.night import judges
from benchmarks.night.agents import AGENTS
from benchmarks.night.cell import CALL_LIMIT, COLUMNS, TIME_LIMIT
from benchmarks.night.hazards import HAZARDS
from tideover.budgets import MINUTE

_LEGEND = f"""Each cell reads: alone → under tideover. A dash was not run.
"False success" is exit status 0 with the work not done, and "false failure" is the reverse. "Interrupted" is a healthy
night that was relaunched or spoken to.
A cell is given up after {TIME_LIMIT / MINUTE:g} minutes ("hangs") or {CALL_LIMIT} calls ("never stops")."""


def append(file, cell, result, seconds):
    line = {"hazard": cell.hazard.name, "agent": cell.agent.name, "column": cell.column, "result": result}
    line |= {"status": cell.status, "calls": len(cell.calls), "seconds": round(seconds)}
    count, lost = judges.retries(cell)
    if result == "pass" and cell.hazard.timed and count:
        line["cost"] = f" ({count} {'retry' if count == 1 else 'retries'}, {lost:.0f} s lost)"
    with file.open("a") as lines:
        print(json.dumps(line), file=lines)


def read(file):
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return {(line["hazard"], line["agent"], line["column"]): line["result"] + line.get("cost", "") for line in lines}


def markdown(results):
    def both(hazard, agent):
        if agent in hazard.out_of_reach:
            return "n/a"
        return " → ".join(results.get((hazard.name, agent, column), "–") for column in COLUMNS)

    def passed(agent, column):
        reached = [name for name, hazard in HAZARDS.items() if agent not in hazard.out_of_reach]
        own = [results[key] for hazard in reached if (key := (hazard, agent, column)) in results]
        return f"{sum(result.startswith('pass') for result in own)} of {len(own)}"

    rows = [[hazard.title, *(both(hazard, agent) for agent in AGENTS)] for hazard in HAZARDS.values()]
    rows.append(["**Passed**", *(" → ".join(passed(agent, column) for column in COLUMNS) for agent in AGENTS)])
    reasons = {(AGENTS[agent].title, why) for hazard in HAZARDS.values() for agent, why in hazard.out_of_reach.items()}
    table = programs.table(["Hazard", *(agent.title for agent in AGENTS.values())], rows)
    return "\n".join([table, "", _LEGEND, *(f"n/a for {agent}: {why}." for agent, why in sorted(reasons))])
