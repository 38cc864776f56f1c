"""Decides what of a client's request goes to a destination: its address, headers and credential. No I/O.

A kept key goes only to its provider's configured address. A relayed credential goes only to its own route, and so a
fallback gets no more of a relayed request than the parts that are known to hold none. A lease token goes nowhere.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode

from multidict import CIMultiDict
from yarl import URL

from tideover.config import SHORTEST_SECRET, KeptKey, Provider
from tideover.providers.routes import Destination
from tideover.providers.sigv4 import SIGNATURE_HEADERS
from tideover.wires import wire_for

_HOP_BY_HOP = """connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer
    transfer-encoding upgrade content-length content-encoding"""
_NEVER_SENT = frozenset(f"{_HOP_BY_HOP} host expect accept-encoding x-tideover-call".split())
_NOT_SENT_WITH_A_KEPT_KEY = _NEVER_SENT | {
    *("authorization", "x-api-key", "api-key", "x-goog-api-key", "cookie"),
    *("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"),
}
_NEVER_RETURNED = frozenset(f"{_HOP_BY_HOP} date server alt-svc strict-transport-security".split())
_NOT_RETURNED_FOR_A_KEPT_KEY = _NEVER_RETURNED | {"set-cookie", "location"}

# A gateway can take its credential under any name, so these list what is known to be none.
_PLAIN_HEADER = re.compile(
    r"accept|accept-language|content-type|user-agent|anthropic-(version|beta)|openai-beta|x-app|originator"
    r"|x-stainless-[a-z-]+|x-goog-api-client|sec-fetch-mode"
)
_PLAIN_QUERY = ("alt", "beta")

_LEASE_TOKEN = re.compile("tdv_[0-9a-f]{48}")
_API_VERSION = r"/v1(?:(?:alpha|beta)\d*)?"
_LEADING_VERSION = re.compile(f"(?:{_API_VERSION}(?=/)){{0,2}}")
_MODEL_PATH = re.compile(r"/(chat/completions|responses|messages|models/[^/]+|model/[^/]+/[^/]+)$")
_BEDROCK_RUNTIME = re.compile(r"bedrock-runtime(-fips)?\.[a-z0-9-]+\.amazonaws\.com")
_KEY_HEADERS = {"anthropic-messages": "x-api-key", "gemini": "x-goog-api-key"}


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A client's request, as it came. ``path`` is what follows the route's own address, still percent-encoded."""

    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    body: bytes
    relayed: bool = False
    """It bears the client's own credential."""


@dataclass(frozen=True, slots=True)
class Addressed:
    """A request's URL and headers for one destination, and the credentials that they hold."""

    url: URL
    headers: CIMultiDict[str]
    secrets: list[str]

    def secret_bytes(self) -> list[bytes]:
        """The longest comes first, since one secret can be part of another."""
        return sorted(map(os.fsencode, set(self.secrets)), key=len, reverse=True)


def address(destination: Destination, request: Outgoing, keys: Mapping[str, KeptKey]) -> Addressed:
    settings = destination.settings
    base = URL(settings.base_url)
    if destination.relayed:
        path, query = base.raw_path.rstrip("/") + request.path, _query_without_our_token(request.query)
        headers = _end_to_end(request.headers, _NEVER_SENT)
        key, secrets = None, _possible_secrets(headers, f"{base.raw_query_string}&{query}")
        if destination.sigv4 is not None:
            headers = _end_to_end(headers, frozenset(SIGNATURE_HEADERS))
    else:
        key, secrets = keys[destination.name].key, list(keys[destination.name].secrets)
        if request.relayed:
            request = _for_a_fallback(request)
        path = _kept_path(base, settings, request.path)
        query = "&".join(pair for pair in _query_without_our_token(request.query).split("&") if pair[:4] != "key=")
        headers = _end_to_end(request.headers, _NOT_SENT_WITH_A_KEPT_KEY)
    headers = CIMultiDict((name, value) for name, value in headers.items() if not _LEASE_TOKEN.search(value))
    headers["accept-encoding"] = "gzip, deflate"
    headers.update(settings.headers)
    if key is not None:
        name = settings.api_key_header or _key_header(settings, request.path)
        headers[name] = f"Bearer {key}" if name.lower() == "authorization" else key
    url = URL.build(
        scheme=base.scheme,
        authority=_authority(base, request.path) if destination.relayed else base.raw_authority,
        path=path,
        query_string="&".join(filter(None, [base.raw_query_string, urlencode(settings.query), query])),
        encoded=True,
    )
    return Addressed(url, headers, secrets)


def returned_headers(destination: Destination, headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Those of a provider's response headers that its client gets."""
    return _end_to_end(headers, _NEVER_RETURNED if destination.relayed else _NOT_RETURNED_FOR_A_KEPT_KEY)


def without_version(path: str) -> str:
    """A path as it follows a configured ``base_url``.

    There can be two versions: pi has one base URL for a provider, and adds /v1 to it for models that speak Messages.
    """
    return _LEADING_VERSION.sub("", path, count=1)


def climbs(path: str) -> bool:
    """Whether a server could resolve a path to somewhere above the address that it is added to."""
    return any(segment.partition(";")[0] == ".." for segment in re.split(r"[/\\]", unquote(unquote(path))))


def _authority(base: URL, path: str) -> str:
    """Bedrock lists its models at a second host, but a client that is given a base URL asks that for everything."""
    if path.startswith("/inference-profiles") and _BEDROCK_RUNTIME.fullmatch(base.raw_authority):
        return base.raw_authority.replace("bedrock-runtime", "bedrock", 1)
    return base.raw_authority


def _kept_path(base: URL, settings: Provider, path: str) -> str:
    root, version = base.raw_path.rstrip("/"), re.match(f"{_API_VERSION}(?=/)", path)
    if settings.wire == "gemini" and version:
        # Gemini's versions take different requests, so the client's choice stands.
        root = re.sub(f"{_API_VERSION}$", version[0], root)
    return root + without_version(path)


def _key_header(settings: Provider, path: str) -> str:
    rest = without_version(path)
    if ":" in rest and "/publishers/anthropic/" in rest:
        return "authorization"  # Vertex speaks Messages, but takes a bearer
    if wire := wire_for(rest.removesuffix("/count_tokens")):
        return _KEY_HEADERS.get(wire.name, "authorization")
    return _KEY_HEADERS.get(settings.wire, "authorization") if rest.startswith("/models") else "authorization"


def _for_a_fallback(request: Outgoing) -> Outgoing:
    headers = {name.lower(): value for name, value in request.headers.items() if _PLAIN_HEADER.fullmatch(name.lower())}
    query = "&".join(pair for pair in request.query.split("&") if pair.partition("=")[0] in _PLAIN_QUERY)
    found = _MODEL_PATH.search(request.path)
    return Outgoing(request.method, found[0] if found else "/", query, headers, request.body)


def _query_without_our_token(query: str) -> str:
    return "&".join(pair for pair in query.split("&") if not _LEASE_TOKEN.search(unquote(pair)))


def _possible_secrets(headers: Mapping[str, str], query: str) -> list[str]:
    values = [value.rpartition(" ")[2] for name, value in headers.items() if not _PLAIN_HEADER.fullmatch(name.lower())]
    values += [cookie.partition("=")[2] for cookie in headers.get("cookie", "").split(";")]
    for name, value in parse_qsl(query):
        if name not in (*_PLAIN_QUERY, "api-version"):
            values += [value, urlencode({"": value})[1:]]
    return [value for value in values if len(value) >= SHORTEST_SECRET]


def _end_to_end(headers: Mapping[str, str], dropped: frozenset[str]) -> CIMultiDict[str]:
    named = headers.get("connection", "").lower().replace(",", " ").split()
    return CIMultiDict(
        (name, value) for name, value in headers.items() if (low := name.lower()) not in dropped and low not in named
    )
