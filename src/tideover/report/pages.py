"""The pages: self-contained HTML, with no script and no outside request.

A served page links to the others, and asks the browser to load it again while a run is running. A saved page does
neither, and says when it was made.
"""

from functools import cache
from http import HTTPStatus
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup

from tideover.budgets import KIB, SECOND
from tideover.ledger.listing import Page, Totals
from tideover.records import RunDetails
from tideover.report import calls, facts, next_steps, tasks, timeline, words
from tideover.verdicts import Outcome

ROWS = 2000
"""The most that one list, table or diff has."""
FILES = 30
_DIFF_SIZE = 256 * KIB
REFRESH = 3 * SECOND
PERIODS = {f"{days}d": label for days, label in ((1, "last day"), (7, "last week"), (30, "last 30 days"))}


def run_page(details: RunDetails, *, served: bool = False) -> str:
    attempts = calls.all_attempts(details)
    shown = attempts[-ROWS:]
    stretches = timeline.stretches(details, shown)
    diff, changes = _diff_lines(details.diff or ""), details.run.changes or []
    changed_lines = sum((each.added or 0) + (each.removed or 0) for each in changes)
    running = any(run.outcome is Outcome.RUNNING for run in [details.run, *details.children])
    return _render(
        "run.html",
        details=details,
        run=details.run,
        shown=list(zip(shown, calls.results(shown), strict=True)),
        attempt_count=len(attempts),
        diff=diff,
        diff_is_cut=sum(kind in ("added", "deleted") for kind, _ in diff) < changed_lines
        or sum(kind == "file" for kind, _ in diff) < len(changes),
        stretches=stretches,
        legend=timeline.legend(stretches),
        served=served,
        again=f"./{quote(details.run.id)}" if served and running else None,
    )


def runs_page(page: Page, totals: Totals, query: dict[str, str], *, refreshes: bool = False) -> str:
    """``query`` has the ``since``, ``outcome`` and ``before`` that the page was asked for with."""

    def link(**changes: str | None) -> str:
        kept = {name: value for name, value in ({**query, "before": None} | changes).items() if value}
        return f"runs?{urlencode(kept)}" if kept else "runs"

    again = link(before=query.get("before")) if refreshes else None
    return _render("runs.html", page=page, totals=totals, query=query, link=link, again=again)


def error_page(status: int, message: str, home: str, here: str) -> str:
    """``home`` is the address of the list and ``here`` this page's own, both relative to it."""
    again = here if status == HTTPStatus.SERVICE_UNAVAILABLE else None  # An open page must outlast a ledger's restart.
    return _render("error.html", status=HTTPStatus(status), message=message, home=home, again=again)


def _diff_lines(patch: str) -> list[tuple[str, str]]:
    """The start of a patch, with the kind of each line."""
    lines, in_hunk = [], False
    for line in patch[:_DIFF_SIZE].removesuffix("\n").split("\n")[:ROWS] if patch else []:
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        if in_hunk:
            lines.append(({"+": "added", "-": "deleted", "@": "quiet"}.get(line[:1], ""), line.removesuffix("\r")))
        elif not line.startswith(("index ", "--- ", "+++ ")):
            lines.append(("file" if line.startswith("diff ") else "quiet", line))
    return lines


def _render(name: str, **values: object) -> str:
    return _templates().get_template(name).render(values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(words=words, facts=facts, calls=calls, tasks=tasks, next_steps=next_steps)
    templates.globals.update(OUTCOMES=list(Outcome), PERIODS=PERIODS, REFRESH=round(REFRESH), ROWS=ROWS, FILES=FILES)
    return templates


def _visible(value: object) -> object:
    return words.safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value
