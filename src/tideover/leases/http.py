"""The routes that are not model calls: for the admin token, a lease token's children, and a harness's key."""

import base64
import hmac
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar, get_args

import msgspec
from aiohttp import web

from tideover.errors import TideoverError, UnavailableError
from tideover.lease_messages import LeaseRequest, Report
from tideover.leases import remote, steering
from tideover.leases.service import LeaseService
from tideover.ledger import history, leases, listing, secrets
from tideover.ledger.database import Database
from tideover.ledger.deferred import Deferred
from tideover.ledger.leases import UnknownKeyError
from tideover.records import Ending

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Explain = Callable[[web.Request, int, str], Awaitable[web.Response]]
"""Words a refusal, given its status and message."""
T = TypeVar("T")
RUNS_LISTED = 200
_NEEDS_ADMIN = "this needs the server's TIDEOVER_ADMIN_TOKEN"
_CLOSED = "the admin routes are closed: start the server with TIDEOVER_ADMIN_TOKEN set"


def secret_in(request: web.Request) -> str | None:
    """The lease token or harness key that a request bears. Some agents send a stale key in the other header."""
    offered = (_bearer(request), request.headers.get("x-api-key", ""), request.headers.get("api-key", ""))
    return next((text for text in offered if secrets.is_ours(text)), None)


async def _as_json(_: web.Request, status: int, message: str) -> web.Response:
    return _error(status, message)


class Admin:
    """With no admin token, the admin routes are closed."""

    def __init__(self, lease_service: LeaseService, database: Database, admin_token: str | None) -> None:
        self._service = lease_service
        self._database = database
        self._steering = steering.LedgerSteering(database)
        self._token_hash = admin_token and secrets.digest(admin_token)

    def routes(self) -> list[web.RouteDef]:
        orders = []
        for kind in get_args(steering.Order):
            refusal = _NEEDS_ADMIN if kind is steering.StopRequest else steering.FROM_INSIDE
            orders += [
                web.post(
                    f"/admin/runs/{{id}}/{kind.verb}", self.guarded(partial(self._order, kind), to_a_lease=refusal)
                ),
                web.post(f"/harness/children/{{id}}/{kind.verb}", _explained(partial(self._steer, kind))),
            ]
        return [
            *orders,
            web.post("/admin/leases", self.guarded(self._open)),
            web.get("/admin/leases", self.guarded(self._leases)),
            web.delete("/admin/leases/{id}", self.guarded(self._revoke)),
            web.get("/admin/runs", self.guarded(self._runs)),
            web.get("/admin/runs/{id}", self.guarded(self._run)),
            web.get("/harness/details", self.guarded(self._details)),
            web.post("/harness/vet", self.guarded(self._vet)),
            web.post("/harness/page", self.guarded(self._page)),
            web.post("/harness/totals", self.guarded(self._totals)),
            web.post("/harness/deferred", self.guarded(self._book_deferred)),
            web.post("/lease/children", _explained(self._carve)),
            web.post("/harness/report", _explained(self._report)),
            web.post("/harness/finish", _explained(self._finish)),
        ]

    def guarded(self, handler: Handler, explain: Explain = _as_json, to_a_lease: str = _NEEDS_ADMIN) -> Handler:
        """``handler``, for the admin token only. ``to_a_lease`` is what a lease token is told."""

        async def guard(request: web.Request) -> web.StreamResponse:
            if not self._token_hash:
                return await explain(request, 401, _CLOSED)
            # A browser sends a saved password with any site's form, so that way in is for reading only.
            offered = _bearer(request) or (_password(request) if request.method == "GET" else "")
            if not hmac.compare_digest(secrets.digest(offered), self._token_hash):
                response = await explain(request, 401, to_a_lease if secrets.is_ours(offered) else _NEEDS_ADMIN)
                response.headers["www-authenticate"] = 'Basic realm="tideover", charset="UTF-8"'
                return response
            return await handler(request)

        return _explained(guard, explain)

    async def _open(self, request: web.Request) -> web.Response:
        return _json(await self._service.open(await _lease_request(request)))

    async def _vet(self, request: web.Request) -> web.Response:
        await self._service.vet(await _body(request, LeaseRequest))
        return _json({})

    async def _leases(self, _: web.Request) -> web.Response:
        return _json(await self._database.read(history.in_force, time.time()))

    async def _revoke(self, request: web.Request) -> web.Response:
        return _json(await self._service.revoke(request.match_info["id"]))

    async def _runs(self, _: web.Request) -> web.Response:
        return _json(await self._database.read(history.latest, time.time(), RUNS_LISTED))

    async def _run(self, request: web.Request) -> web.Response:
        return _json((await self._steering.details(request.match_info["id"])).record())

    async def _details(self, request: web.Request) -> web.Response:
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            return _error(400, "since must be a Unix time")
        query = request.query
        runs = steering.LedgerSteering(self._database, here=Path(query["here"]) if "here" in query else None)
        return _json(await runs.details(query.get("run"), since, query.get("directory")))

    async def _page(self, request: web.Request) -> web.Response:
        asked = await _body(request, steering.PageRequest)
        return _json(await self._steering.page(asked.chosen, asked.limit, asked.before))

    async def _totals(self, request: web.Request) -> web.Response:
        return _json(await self._steering.totals(await _body(request, listing.Filter)))

    async def _order(self, kind: type[steering.Order], request: web.Request) -> web.Response:
        return _json(await self._steering.order(request.match_info["id"], await _body(request, kind)))

    async def _steer(self, kind: type[steering.Order], request: web.Request) -> web.Response:
        key = await self._harness_key(request)
        await self._service.steer(key, request.match_info["id"], await _body(request, kind))
        return _json({})

    async def _book_deferred(self, request: web.Request) -> web.Response:
        await self._database.write(leases.book_deferred, await _body(request, Deferred))
        return _json({})

    async def _carve(self, request: web.Request) -> web.Response:
        token = secret_in(request)
        parent = await self._database.read(leases.by_token, secrets.digest(token)) if token else None
        if parent is None:
            return _error(401, "the lease token is unknown; if this is not inside a run, unset TIDEOVER_TOKEN")
        if parent.refusal(time.time()):
            return _error(400, leases.PARENT_OVER)
        return _json(await self._service.open(await _lease_request(request), parent))

    async def _report(self, request: web.Request) -> web.Response:
        key = await self._harness_key(request)
        return _json(await self._service.report(key, await _body(request, Report)))

    async def _finish(self, request: web.Request) -> web.Response:
        key = await self._harness_key(request)
        return _json(await self._service.finish(key, await _body(request, Ending)))

    async def _harness_key(self, request: web.Request) -> str:
        """The key is checked before the body is read."""
        key = secret_in(request)
        if key is None:
            raise UnknownKeyError
        await self._database.read(leases.by_key, secrets.digest(key))
        return key


async def _lease_request(request: web.Request) -> LeaseRequest:
    """A plain HTTP caller names no version. Nor did tideover's first release, which alone names an ``owner`` too."""
    ask = await _body(request, LeaseRequest)
    if ask.owner is not None and remote.VERSION_HEADER not in request.headers:
        raise TideoverError(remote.CLIENT_IS_OLDER)
    return ask


def _explained(handler: Handler, explain: Explain = _as_json) -> Handler:
    async def answer(request: web.Request) -> web.StreamResponse:
        if problem := remote.mismatch(request.headers.get(remote.VERSION_HEADER, remote.VERSION), remote.VERSION):
            return await explain(request, 400, problem)
        try:
            return await handler(request)
        except UnavailableError:
            return await explain(request, 503, "its ledger is out of reach")
        except TideoverError as error:
            status = 401 if isinstance(error, UnknownKeyError) else 400 if request.method == "POST" else 404
            return await explain(request, status, str(error))

    return answer


def _bearer(request: web.Request) -> str:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    return value.strip() if scheme.lower() == "bearer" else ""


def _password(request: web.Request) -> str:
    try:
        return base64.b64decode(request.headers.get("authorization", "").partition(" ")[2]).decode().partition(":")[2]
    except ValueError:
        return ""


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=kind)
    except msgspec.DecodeError as error:
        raise TideoverError(f"the request's JSON is wrong: {error}") from None


def _json(value: object, status: int = 200) -> web.Response:
    headers = {remote.VERSION_HEADER: remote.VERSION}
    return web.Response(
        status=status, body=msgspec.json.encode(value), headers=headers, content_type="application/json"
    )


def _error(status: int, message: str) -> web.Response:
    return _json({"error": {"message": message}}, status)
