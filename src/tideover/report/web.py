"""The pages as ``tideover serve`` offers them, behind the admin token.

Jinja is imported on first use, since most replicas never serve a page.
"""

import asyncio
import time

from aiohttp import web

from tideover.errors import TideoverError
from tideover.leases.http import RUNS_LISTED, Admin
from tideover.ledger import history, listing
from tideover.ledger.database import Database
from tideover.report import filters
from tideover.verdicts import Outcome

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff", "x-frame-options": "DENY"}
_RUNNING = listing.Filter(outcome=Outcome.RUNNING)


def routes(admin: Admin, database: Database) -> list[web.RouteDef]:
    async def list_runs(request: web.Request) -> web.Response:
        from tideover.report.pages import runs_page

        query = {name: request.query[name] for name in ("since", "outcome", "before") if request.query.get(name)}
        now = time.time()
        try:
            chosen = filters.parse(query.get("since"), query.get("outcome"), now)
        except TideoverError as error:
            return await _explain(request, 400, str(error))
        # Asked first, so that a run that ends between the reads still gets one more refresh.
        running = await database.read_at_length(listing.page, now, _RUNNING, 1)
        page = await database.read_at_length(listing.page, now, chosen, RUNS_LISTED, query.get("before"))
        totals = await database.read_at_length(filters.totals, now, chosen, page)
        return _html(await asyncio.to_thread(runs_page, page, totals, query, refreshes=bool(running.runs)))

    async def show_run(request: web.Request) -> web.Response:
        from tideover.report.pages import run_page

        details = await database.read_at_length(history.details, request.match_info["id"], time.time())
        return _html(await asyncio.to_thread(run_page, details, served=True))

    async def to_the_list(request: web.Request) -> web.Response:
        raise web.HTTPFound(_address_of_list(request))

    async def to_the_run(request: web.Request) -> web.Response:
        raise web.HTTPFound(f"../{request.rel_url.raw_parts[2]}")

    async def no_such_page(request: web.Request) -> web.Response:
        return await _explain(request, 404, "there is no page at this address")

    handlers = {"/": to_the_list, "/runs": list_runs, "/runs/": to_the_list}
    handlers |= {"/runs/{id}": show_run, "/runs/{id}/": to_the_run, "/runs/{id}/{rest:.+}": no_such_page}
    return [web.get(path, admin.guarded(handler, explain=_explain)) for path, handler in handlers.items()]


async def _explain(request: web.Request, status: int, message: str) -> web.Response:
    from tideover.report.pages import error_page

    here = f"./{request.rel_url.raw_name}?{request.rel_url.raw_query_string}".removesuffix("?")
    return _html(await asyncio.to_thread(error_page, status, message, _address_of_list(request), here), status)


def _address_of_list(request: web.Request) -> str:
    """Relative, so that it holds behind a balancer that serves the pages under a prefix."""
    return "../" * (request.rel_url.raw_path.count("/") - 1) + "runs"


def _html(page: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=page, content_type="text/html", headers=_HEADERS)
