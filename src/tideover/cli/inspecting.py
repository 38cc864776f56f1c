"""The commands that only look."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tideover.cli import options
from tideover.cli.looping import run_loop
from tideover.cli.options import AsJson, ConfigFile, ProxyUrl
from tideover.cli.steering import with_runs
from tideover.errors import TideoverError
from tideover.verdicts import Outcome

if TYPE_CHECKING:
    from tideover.leases.steering import Steering
    from tideover.ledger.listing import Filter

_RUNS_SHOWN = 30
_JSON_PAGE = 500
_STATES = {"ok": "green", "note": "yellow", "fix": "bold red"}


def runs(
    since: Annotated[str | None, Option(metavar="DURATION", help="Only those begun in this time, such as 7d.")] = None,
    outcome: Annotated[
        str | None,
        Option(
            "--outcome",
            metavar="OUTCOME",
            help=f"Only those that are one of these: {', '.join(Outcome)}.",
        ),
    ] = None,
    as_json: AsJson = False,
    limit: Annotated[
        int | None, Option(metavar="N", min=1, max=2**31, help="How many. By default 30, and all as JSON.")
    ] = None,
    proxy: ProxyUrl = None,
) -> None:
    """List the runs, newest first, with their total cost, faults survived and time lost.

    \b
    Example:
      tideover runs --since 7d --outcome failed
    """
    from tideover.ledger import listing
    from tideover.report import facts, filters, tables, terminal

    chosen = filters.parse(since, outcome, time.time(), "--")
    if as_json:
        with contextlib.suppress(BrokenPipeError):
            with_runs(proxy, lambda ledger: _print_runs_as_json(ledger, chosen, limit))
        return

    async def read(ledger: "Steering") -> tuple[listing.Page, listing.Totals]:
        page = await ledger.page(chosen, limit or _RUNS_SHOWN)
        return page, await ledger.totals(chosen) if since or outcome else page.totals

    (page, totals), console = with_runs(proxy, read), terminal.console()
    if not page.runs:
        console.print("No run matches." if since or outcome else "There are no runs yet. Try `tideover demo`.")
        return
    tables.runs(console, page.runs)
    if page.next:
        console.print("There are older runs; --limit shows more.", style="dim")
    console.print(
        facts.totals(totals, partial=bool(page.next) and not (since or outcome)), style="bold", soft_wrap=True
    )


async def _print_runs_as_json(ledger: "Steering", chosen: "Filter", limit: int | None) -> None:
    """Print one JSON array a page at a time, so that memory does not grow with the ledger."""
    import msgspec

    left, before, opening = limit or sys.maxsize, None, "["
    while left:
        page = await ledger.page(chosen, min(left, _JSON_PAGE), before)
        if page.runs:
            # ASCII only, so that no control character reaches a terminal.
            array = msgspec.json.format(json.dumps(msgspec.to_builtins(page.runs)))
            print(opening + array.removeprefix("[").removesuffix("\n]"), end="")
            opening = ","
        left, before = (left - len(page.runs) if page.next else 0), page.next
    print("[]" if opening == "[" else "\n]")


def show(
    run_id: Annotated[
        str | None,
        Argument(metavar="[RUN]", help="An id or its start. By default, the latest, of this repository first."),
    ] = None,
    as_json: AsJson = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request or CI.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page, with the diff and the timeline.")] = None,
    everything: Annotated[bool, Option("--all", help="List every file, command, event and attempt.")] = False,
    proxy: ProxyUrl = None,
) -> None:
    """Show whether a run is done, what it changed, what it said, and what to type now.

    \b
    Example:
      tideover show 3fa9 --html run.html
    """
    from tideover.report import tables, terminal

    if as_json + markdown + bool(html) > 1:
        raise TideoverError("give only one of --json, --markdown and --html")
    details = with_runs(proxy, lambda ledger: ledger.details(run_id, directory=os.curdir))
    if as_json:
        options.print_json(details.record())
    elif markdown:
        from tideover.report.markdown import of_run

        terminal.print_line(of_run(details))
    elif html:
        from tideover.config import absolute
        from tideover.report.pages import run_page

        try:
            absolute(html).write_text(run_page(details), encoding="utf-8")
        except OSError as error:
            raise TideoverError(f"cannot write {html}: {error.strerror}; give another --html") from None
        print(f"Wrote the page of run {details.run.id}.", file=sys.stderr)
    else:
        tables.details(terminal.console(), details, everything=everything)


def doctor(
    context: typer.Context,
    call: Annotated[bool, Option("--call", help="Also ask each provider that has a key for its models.")] = False,
    config: ConfigFile = None,
) -> None:
    """Check the config, the keys, the agents and the ledger.

    \b
    Example:
      tideover doctor --call
    """
    from rich.text import Text

    from tideover.doctor import Finding, examine
    from tideover.report import terminal, words

    async def collect() -> list[Finding]:
        return [finding async for finding in examine(options.config_file(context, config), call)]

    findings = run_loop(collect())
    for each in findings:
        line = Text.assemble(
            (f"{each.state:<5}", _STATES[each.state]), f"{each.subject:<10} ", words.one_line(each.text)
        )
        terminal.console().print(line, soft_wrap=True)
    raise typer.Exit(int(any(finding.state == "fix" for finding in findings)))
