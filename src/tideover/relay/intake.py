"""Takes in an agent's request: finds its lease and route, reads its body, and hands it on.

A model call reserves a turn and becomes a ``Call``. Any other path that its route allows is forwarded once, and
counts as a turn only if it runs a model. All that can be refused from the headers is refused before the body is read.
The turn is reserved only afterwards, so that an upload that breaks off spends none.
"""

import contextlib
import logging
import re
import time
from collections.abc import Awaitable
from typing import TypeVar

import msgspec
from aiohttp import web

from tideover import budgets
from tideover.errors import TideoverError, UnavailableError
from tideover.leases import caps
from tideover.leases.http import secret_in
from tideover.ledger import secrets
from tideover.ledger.leases import Lease
from tideover.providers.credentials import Outgoing, climbs, without_version
from tideover.providers.routes import Destination
from tideover.records import Stop
from tideover.relay import accounts, metered
from tideover.relay.bodies import Bodies, BodyError
from tideover.relay.call import Call, Shared
from tideover.relay.downstream import Downstream
from tideover.relay.forward import forward
from tideover.relay.recent_leases import RecentLeases
from tideover.relay.reply import BrokenError
from tideover.relay.routes import Routes, are_models, kept_providers, split_kept
from tideover.turn import failures
from tideover.turn.failures import Failure
from tideover.turn.quirks import ClientQuirks, quirks_of
from tideover.verdicts import Cause, Outcome, Verdict
from tideover.wires import Chat, Gemini, Messages, Wire, payloads, wire_for

log = logging.getLogger("tideover")
T = TypeVar("T")

_PREFIXES = ("v1", "v1alpha", "v1beta", "v1beta1", "model", "p", "r")
_NO_LEDGER = Verdict(Cause.OVERLOADED, "the ledger is out of reach")

# A kept key opens a whole account, so a lease reaches only the paths that an agent needs to work.
_MODEL = r"(/projects/[^/]+/locations/[^/]+)?(/publishers/[^/]+)?/(models|tunedModels)/[^/]+"
_KEPT_PATHS = {
    "GET": re.compile(r"/models(/[^/]+)?|/inference-profiles"),
    "POST": re.compile(
        r"/chat/completions|/responses(/compact|/input_tokens)?|/messages(/count_tokens)?|/alpha/search"
        rf"|{_MODEL}:(generateContent|streamGenerateContent|countTokens|rawPredict|streamRawPredict)"
        r"|/model/[^/]+/(invoke|invoke-with-response-stream|count-tokens)"
    ),
}


class _RefusedError(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _Client(msgspec.Struct, frozen=True):
    """Who is asking, which decides the form of our refusals."""

    wire: type[Wire]
    quirks: ClientQuirks

    def refuse(self, status: int, message: str, cause: Cause = Cause.REJECTED) -> _RefusedError:
        return _RefusedError(failures.ours(self.wire, status, cause, f"tideover: {message}."))

    def try_again(self, verdict: Verdict) -> _RefusedError:
        return _RefusedError(failures.transient(self.wire, verdict))

    def stopped(self, stop: Stop) -> _RefusedError:
        return _RefusedError(failures.refused(self.wire, stop, self.quirks))

    def unknown(self) -> _RefusedError:
        return self.refuse(401, "this needs a lease token, as a bearer or as x-api-key", Cause.UNAUTHORIZED)


class Intake:
    def __init__(self, shared: Shared, routes: Routes) -> None:
        self.closed: Verdict | None = None
        """Why new model calls are asked to try again."""
        self._shared = shared
        self._routes = routes
        self._bodies = Bodies(shared)
        self._leases = RecentLeases(shared.database)
        self._complained_at = 0.0

    def routes(self) -> list[web.RouteDef]:
        return [web.route("*", f"/{prefix}/{{rest:.*}}", self._handle) for prefix in _PREFIXES]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        wire = wire_for(request.rel_url.raw_path) if request.method == "POST" else None
        client = _Client(wire or _likely_wire(request), quirks_of(request.headers.get("user-agent", "")))
        try:
            try:
                return await self._serve(request, client, is_model_call=wire is not None)
            except BodyError as error:
                if error.status == 503:
                    raise client.try_again(Verdict(Cause.OVERLOADED, str(error))) from None
                raise client.refuse(error.status, str(error)) from None
            except BrokenError as error:
                raise client.try_again(error.verdict) from None
        except _RefusedError as refusal:
            failure = refusal.failure
            headers = {"content-type": "application/json", **failure.headers}
            return web.Response(status=failure.status, headers=headers, body=failure.body)

    async def _serve(self, request: web.Request, client: _Client, is_model_call: bool) -> web.StreamResponse:
        if request.headers.get("upgrade", "").lower() == "websocket":
            raise client.refuse(426, "use HTTP, not a WebSocket")
        if is_model_call and self.closed is not None:
            raise client.try_again(self.closed)
        began_at = time.monotonic()
        token_hash, destination, path = await self._resolve(request, client, is_model_call)
        kept_waiting = time.monotonic() - began_at
        async with self._bodies.read(request) as body:
            query = request.rel_url.raw_query_string
            outgoing = Outgoing(request.method, path, query, request.headers, body, destination.relayed)
            if not is_model_call:
                meter = await self._meter(token_hash, destination, outgoing, client)
                return await forward(self._shared, destination, outgoing, request, meter)
            try:
                asked = client.wire.read_request(f"{path}?{query}", body)
            except payloads.LimitError as error:
                raise client.refuse(413, f"the request is too large: {error}") from None
            received_at = time.monotonic() - kept_waiting  # had we read the body at once
            admission = await self._admit(token_hash, "x-tideover-call" in request.headers, client)
            downstream = Downstream(request)
            with contextlib.suppress(ConnectionError):
                await Call(
                    self._shared, admission, client.wire, outgoing, asked, downstream, destination, received_at
                ).run()
            return downstream.response

    async def _meter(
        self, token_hash: str, destination: Destination, outgoing: Outgoing, client: _Client
    ) -> metered.Metered | None:
        """Admit a forwarded request, if it runs a model."""
        if (model := metered.model_of(outgoing)) is None:
            return None
        admission = await self._admit(token_hash, False, client)
        meter = metered.Metered(self._shared, admission, destination, model, len(outgoing.body))
        if stop := await self._ask(meter.open(), client):
            await accounts.refund(self._shared.database, admission.lease.id)
            raise client.stopped(stop)
        return meter

    async def _resolve(
        self, request: web.Request, client: _Client, is_model_call: bool
    ) -> tuple[str, Destination, str]:
        """The hash of the request's lease token, its destination, and its path below the route's address."""
        path = request.rel_url.raw_path
        if path.startswith("/r/"):
            found = self._routes.relayed(path)
            if found is None or climbs(path):
                raise client.refuse(404, "no route of this run has that address")
            route, path = found
            await self._lease(route.token_hash, client, is_model_call)
            return route.token_hash, route.destination, path

        name, models, path = split_kept(path)
        allowed = _KEPT_PATHS.get(request.method)
        if allowed is None or not allowed.fullmatch(without_version(path)) or climbs(path) or not are_models(models):
            raise client.refuse(404, "a lease does not reach this route")
        token_hash = _token_hash(request, client)
        lease = await self._lease(token_hash, client, is_model_call)
        if name is not None and name not in kept_providers(lease):
            self._leases.forget(token_hash)  # the route may be newer than our copy
            lease = await self._lease(token_hash, client, is_model_call)
            if name not in kept_providers(lease):
                raise client.refuse(404, "this lease has no route to that provider")
        if not (name := name or lease.provider):
            raise client.refuse(400, "no provider was chosen for this run; give --provider NAME")
        try:
            self._shared.config.require_key(name)  # a lease can be made on a machine with another config
        except TideoverError as error:
            raise client.refuse(400, str(error).rstrip(".")) from None
        return token_hash, Destination(name, self._shared.config.provider(name), fallback_models=tuple(models)), path

    async def _lease(self, token_hash: str, client: _Client, is_model_call: bool) -> Lease:
        """The lease, if it takes this request. A model call is judged again by ``caps.admit``."""
        find = self._leases.recall if is_model_call else self._leases.read
        lease = await self._ask(find(token_hash), client)
        if lease is None:
            raise client.unknown()
        stop = lease.refusal(time.time())
        # A call past a cap goes on to be counted, so that a harness can see a loop that keeps calling.
        if stop and not (is_model_call and stop.outcome is Outcome.LIMIT_REACHED):
            raise client.stopped(stop)
        return lease

    async def _admit(self, token_hash: str, from_harness: bool, client: _Client) -> caps.Admission:
        if self.closed is not None:
            raise client.try_again(self.closed)
        admission = await self._ask(
            self._shared.database.write(caps.admit, token_hash, from_harness, time.time()), client
        )
        if isinstance(admission, caps.Admission):
            return admission
        self._leases.forget(token_hash)
        raise client.unknown() if admission is None else client.stopped(admission)

    async def _ask(self, of_ledger: Awaitable[T], client: _Client) -> T:
        try:
            return await of_ledger
        except UnavailableError as error:
            if time.time() - self._complained_at > budgets.HEARTBEAT:
                self._complained_at = time.time()
                log.warning("%s. New calls are asked to try again.", error)
            raise client.try_again(_NO_LEDGER) from None


def _token_hash(request: web.Request, client: _Client) -> str:
    token = secret_in(request)
    if token is None:
        from_gemini = (request.headers.get("x-goog-api-key", ""), request.query.get("key", ""))
        token = next(filter(secrets.is_ours, from_gemini), None)
    if token is None:
        raise client.unknown()
    return secrets.digest(token)


def _likely_wire(request: web.Request) -> type[Wire]:
    """Whose form of error to use on a path that is no model call."""
    if "x-goog-api-key" in request.headers:
        return Gemini
    return Messages if "/messages" in request.path else Chat
