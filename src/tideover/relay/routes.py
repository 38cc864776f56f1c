"""The routes of one proxy: ``POST /lease/routes`` opens one, and each request's path names one.

==========================  =====================================================================================
``/v1/...``                 The lease's own provider.
``/p/NAME/v1/...``          Another kept provider. The ledger says whether the lease may use it.
``/p/NAME,MODEL/v1/...``    The same, with models of that provider to fall back on, in hexadecimal.
``/r/ID/HOST/PATH/...``     A relayed route. It lives in this process's memory, and ends with its lease.
==========================  =====================================================================================

A relayed request bears the agent's own credential and no lease token, so the random ID alone says whose it is.
HOST and PATH decide nothing. They are there because agents choose request fields by what their base URL contains.
"""

import math
import re
import secrets
import time
from urllib.parse import quote, unquote, urlsplit

import msgspec
from aiohttp import web
from yarl import URL

from tideover.budgets import Budgets
from tideover.config import Config, Provider, check_url, split_model
from tideover.errors import TideoverError, UnavailableError
from tideover.leases.http import secret_in
from tideover.leases.service import LeaseService
from tideover.ledger import leases
from tideover.ledger.database import Database
from tideover.ledger.leases import Lease
from tideover.ledger.secrets import digest
from tideover.providers import network, sigv4
from tideover.providers.routes import Destination, RouteRequest, host_of

MAX_ROUTES = 100  # of one lease
_LONGEST_MODEL = 200
_NAME = re.compile(r"[\w.:@/ -]{1,100}")
_HOST = re.compile(r"[\w.:\[\]-]{0,300}")
_PLAIN_SEGMENT = re.compile(r"[a-z-]{1,16}|v\d[a-z\d]{0,6}")


class Relayed(msgspec.Struct, frozen=True):
    token_hash: str
    destination: Destination
    prefix: str
    """The path on this proxy that stands for the destination's base URL."""


class Routes:
    def __init__(self, config: Config, database: Database, lease_service: LeaseService, own_proxy: bool) -> None:
        self._own_proxy = own_proxy
        self._config = config
        self._database = database
        self._lease_service = lease_service
        self._relayed: dict[str, Relayed] = {}

    def relayed(self, path: str) -> tuple[Relayed, str] | None:
        """The relayed route that a path is below, and the rest of the path."""
        route = self._relayed.get(path.removeprefix("/r/").partition("/")[0])
        if route is not None and f"{path}/".startswith(f"{route.prefix}/"):
            return route, path.removeprefix(route.prefix)
        return None

    async def open(self, request: web.Request) -> web.Response:
        try:
            token = secret_in(request)
            lease = await self._database.read(leases.by_secret, digest(token)) if token else None
            if lease is None:
                return _error(401, "the lease token is unknown; if this is not inside a run, unset TIDEOVER_TOKEN")
            if stop := lease.refusal(time.time()):
                return _error(400, stop.message)
            asked = msgspec.json.decode(await request.read(), type=RouteRequest)
            by_harness = lease.kind == "run" and lease.key_hash == digest(token or "")
            return web.json_response({"path": await self._open(lease, asked, request.host, by_harness)})
        except UnavailableError:
            return _error(503, "its ledger is out of reach")
        except (msgspec.DecodeError, RecursionError) as error:
            return _error(400, f"the request's JSON is wrong: {error}")
        except TideoverError as error:
            return _error(400, str(error))

    async def _open(self, lease: Lease, asked: RouteRequest, own_host: str, by_harness: bool) -> str:
        if not _NAME.fullmatch(asked.name):
            raise TideoverError(f"{asked.name[:100]!r} cannot name a route; use up to 100 letters, digits and '._-'")
        if not are_models(asked.fallback_models):
            raise TideoverError("a fallback model's name is empty, too long or holds a control character")
        if asked.mode == "kept":
            self._check_kept(lease, asked, by_harness)
        elif asked.mode == "relayed":
            asked = self._checked_relayed(asked, own_host)
        route = asked.record(self._config)
        if not _HOST.fullmatch(route.host):
            raise TideoverError(f"the address of {asked.name} has no usable host")
        if route not in lease.routes:
            if len(lease.routes) >= MAX_ROUTES:
                raise TideoverError(f"a lease can have at most {MAX_ROUTES} routes")
            await self._lease_service.add_route(lease.id, route)
        if asked.mode == "relayed":
            return self._add(lease.token_hash, _destination(self._config, asked))
        if asked.mode == "direct" or (asked.name == lease.provider and not asked.fallback_models):
            return ""
        return "/p/" + ",".join([quote(asked.name), *(model.encode().hex() for model in asked.fallback_models)])

    def _check_kept(self, lease: Lease, asked: RouteRequest, by_harness: bool) -> None:
        if asked != RouteRequest(name=asked.name, mode="kept", fallback_models=asked.fallback_models):
            raise TideoverError("a kept route takes only a provider's name; its address is the config file's")
        # Where nobody chose a provider for a run, each of its agents may choose one.
        # A run's harness may add one, for the agent that takes over. The agents never see its key.
        if asked.name not in kept_providers(lease) and not by_harness and (lease.provider or not self._own_proxy):
            known = ", ".join(sorted(kept_providers(lease))) or "none"
            raise TideoverError(f"this lease cannot use the provider {asked.name}; its providers are: {known}")
        self._config.require_key(asked.name)

    def _checked_relayed(self, asked: RouteRequest, own_host: str) -> RouteRequest:
        if not self._own_proxy:
            raise TideoverError(
                "a shared proxy calls only the providers in its own config file; "
                "choose one with --provider, or leave out --proxy to use the agent's own set-up"
            )
        url = (asked.base_url or "").strip()
        try:
            check_url(url, "")
        except TideoverError:  # its message would quote the URL, which can hold a credential
            raise TideoverError(
                f"the address of {asked.name} must be an http(s) URL with no user or password"
            ) from None
        if asked.sigv4 is not None and not sigv4.available():
            raise TideoverError(sigv4.NEEDS_EXTRA)
        network.path_to(URL(url), network.variables_in(asked.network))
        if host_of(url) == own_host and (found := self.relayed(urlsplit(url).path)):
            # A run inside a run inherits our address. Through it, each call would be held and booked twice.
            outer, rest = found[0].destination, found[1]
            root, mark, query = outer.settings.base_url.partition("?")
            return msgspec.structs.replace(
                asked,
                base_url=f"{root.rstrip('/')}{rest}{mark}{query}",
                sigv4=asked.sigv4 or outer.sigv4,
                network=dict(outer.network) | asked.network,
            )
        return msgspec.structs.replace(asked, base_url=url)

    def _add(self, token_hash: str, destination: Destination) -> str:
        for route in self._relayed.values():
            if (route.token_hash, route.destination) == (token_hash, destination):
                return route.prefix
        route_id, base = secrets.token_hex(16), URL(destination.settings.base_url)
        # The URL can end up on a command line, and some gateways take their key as a part of the path.
        shown = [segment for segment in base.raw_parts if _PLAIN_SEGMENT.fullmatch(segment)]
        prefix = "/".join(["/r", route_id, re.sub(r"[^\w.-]", "-", base.raw_host or ""), *shown])
        self._relayed[route_id] = Relayed(token_hash, destination, prefix)
        return prefix


def split_kept(path: str) -> tuple[str | None, list[str], str]:
    """The provider that a kept route's path names, if any, its fallback models, and the rest of the path."""
    if not path.startswith("/p/"):
        return None, [], path
    segment, _, rest = path.removeprefix("/p/").partition("/")
    name, *models = unquote(segment).split(",")
    try:
        return name, [bytes.fromhex(model).decode() for model in models], f"/{rest}"
    except ValueError:
        return name, [], "/"


def are_models(names: list[str]) -> bool:
    return all(0 < len(name) <= _LONGEST_MODEL and name.isprintable() for name in names)


def kept_providers(lease: Lease) -> set[str]:
    """The providers whose keys a lease may spend."""
    routes = (route.name for route in lease.routes if route.mode == "kept")
    return {lease.provider, *routes, *(split_model(each)[0] for each in lease.fallbacks)} - {""}


def _destination(config: Config, asked: RouteRequest) -> Destination:
    """A configured provider of the same host or name lends its prices and timings, but never a credential."""
    assert asked.base_url is not None
    host = host_of(asked.base_url)
    # The file's own providers come after the built-in ones, and take precedence.
    same_host = (each for each in reversed(config.providers.values()) if host_of(each.base_url) == host)
    settings = msgspec.structs.replace(
        next(same_host, config.providers.get(asked.name, Provider(base_url=""))),
        base_url=asked.base_url,
        api_key_env=None,
        api_key_header=None,
        headers={},
        query={},
    )
    # A local server often has one slot, which a second attempt would only queue for.
    is_local = network.is_loopback(name := urlsplit(asked.base_url).hostname or "") or name == "0.0.0.0"
    if is_local and settings.hedge_after is None and config.budgets.hedge_after == Budgets().hedge_after:
        settings = msgspec.structs.replace(settings, hedge_after=math.inf)
    return Destination(
        asked.name,
        settings,
        relayed=True,
        sigv4=asked.sigv4,
        fallback_models=tuple(asked.fallback_models),
        network=tuple(sorted(network.variables_in(asked.network).items())),
    )


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)
