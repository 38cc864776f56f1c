"""``tideover runs``, and the times that ``show`` and the page give."""

import asyncio
import json
import re
import signal
import subprocess

from tests.support.machine import BIN, until
from tests.support.overnight import ADMIN, CALL, copy_the_run, listed, serve


async def test_runs_are_filtered_added_up_and_streamed(machine):
    assert await listed(machine) == []
    async with machine.provider("2xeof"):
        await machine.tideover("exec", "--", "sh", "-c", CALL)
        copy_the_run(machine, 1200, 3601)
        await machine.tideover("exec", "--", "sh", "-c", f"{CALL}; exit 3")
    everything = await listed(machine)
    assert len({run["id"] for run in everything}) == len(everything) == 1202
    assert await listed(machine, "--limit", "501") == everything[:501]

    *_, older, totals = (await machine.tideover("runs", "--since", "30d")).out.splitlines()
    cost = sum(run["total_cost_usd"] for run in everything[:2])
    assert "older runs" in older
    assert re.fullmatch(rf"721 runs: \${cost:.4f} \(\S+ estimated\), 2 faults survived, [\d.]+m?s lost", totals)
    head, row, totals = (await machine.tideover("runs", "--outcome", "failed", env={"TZ": "JST-9"})).out.splitlines()
    assert ("started JST" in head, row.startswith(everything[0]["id"][:8]), "work: sh" in row) == (True, True, True)
    assert totals.startswith("1 run: ")

    for flags in ("--json", "--json --limit 1", ""):
        command = ["sh", "-c", f"{BIN / 'tideover'} runs {flags} | true"]
        assert (await asyncio.to_thread(subprocess.run, command, env=machine.env, capture_output=True)).stderr == b""


async def test_a_wait_that_was_cut_short_shows_only_the_time_that_was_spent(machine):
    async with machine.provider("rate-limit:10m") as provider:
        running = await machine.start("exec", "--", "sh", "-c", CALL)
        await until(lambda: provider.requests)
        while "waiting to retry at" not in (await machine.tideover("show")).out:
            assert running.process.returncode is None
        running.process.send_signal(signal.SIGTERM)
        await running.done()
    record = json.loads((await machine.tideover("show", "--json")).out)
    assert record["attempts"][0]["wait_seconds"] >= 600
    assert 0 < record["lost_seconds"] <= record["elapsed_seconds"]
    await machine.tideover("show", "--html", page := machine.root / "page.html")
    [waited] = re.findall(r'data-name="waited">([\d.]+)(m?s)', page.read_text())
    assert float(waited[0]) / (1000 if waited[1] == "ms" else 1) <= record["elapsed_seconds"] + 0.1
    assert not re.search(r"\b1[0-2]m(?!s)", page.read_text().partition("<h2>Timeline")[2])


async def test_show_takes_this_repositorys_run_first_and_reads_a_shared_proxy_too(machine):
    machine.configure(1)
    machine.git("init")
    (other := machine.root / "other").mkdir()
    await machine.tideover("exec", "--title", "here", "true")
    await machine.tideover("exec", "--title", "elsewhere", "-C", other, "true")
    assert json.loads((await machine.tideover("show", "--json")).out)["title"] == "here"

    proxy = ["--proxy", (await serve(machine)).url]
    laptop = {"TIDEOVER_ADMIN_TOKEN": ADMIN, "TIDEOVER_HOME": str(machine.root / "laptop")}
    _, latest, _, totals = (await machine.tideover("runs", "--since", "1h", *proxy, env=laptop)).out.splitlines()
    assert totals.startswith("2 runs")
    assert "\nelsewhere\n" in (await machine.tideover("show", latest[:8], "--markdown", *proxy, env=laptop)).out
