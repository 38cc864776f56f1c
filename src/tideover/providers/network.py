"""How this machine reaches others: through which forward proxy, and trusting which certificate authorities."""

import contextlib
import ipaddress
import logging
import ssl
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from os import environ
from typing import TYPE_CHECKING, Any

from tideover.errors import TideoverError

if TYPE_CHECKING:  # these are slow to import, and planning an agent's routes needs neither
    import aiohttp
    from yarl import URL

log = logging.getLogger("tideover")

_PROXY_VARIABLES = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "CODEX_CA_CERTIFICATE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
)
_SOCKS = {"socks": "socks5", "socks5": "socks5", "socks5h": "socks5", "socks4": "socks4", "socks4a": "socks4"}


class SocksError(ConnectionError):
    """A SOCKS proxy made no connection."""


@dataclass(frozen=True, slots=True)
class Path:
    """The way to one address. Addresses with equal paths can share a session."""

    forward_proxy: "URL | None" = field(default=None, repr=False)
    variable: str = ""
    """The variable that chose the forward proxy."""
    ca_files: tuple[str, ...] = ()
    """Trusted beside the system's authorities."""
    secure: bool = False
    """The address is an https one."""

    def session(self, connector_options: Mapping[str, Any], **options: Any) -> "aiohttp.ClientSession":
        import aiohttp

        proxy = self.forward_proxy
        tls = _trusting(self.ca_files) if self.secure or (proxy and proxy.scheme == "https") else True
        if proxy is None or proxy.scheme not in _SOCKS:
            connector = aiohttp.TCPConnector(ssl=tls, **connector_options)
            return aiohttp.ClientSession(connector=connector, proxy=proxy, **options)
        from tideover.providers.socks import SocksConnector

        url = proxy.with_scheme(_SOCKS[proxy.scheme]).with_port(proxy.port or 1080)
        connector = SocksConnector.from_url(str(url), rdns=proxy.scheme != "socks4", ssl=tls, **connector_options)
        return aiohttp.ClientSession(connector=connector, **options)

    @property
    def proxy_name(self) -> str:
        """For messages. It leaves out the forward proxy's password."""
        assert self.forward_proxy is not None
        return f"the forward proxy {self.forward_proxy.host_port_subcomponent} ({self.variable})"


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of an agent's variables that say how it reaches the network."""
    return {
        name: value for name, value in environment.items() if name.lower() in _PROXY_VARIABLES or name in _CA_VARIABLES
    }


def as_node_reads(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment of an agent that, like most Node programs, uses ``HTTP_PROXY`` for HTTPS if it has no other."""
    plain = environment.get("http_proxy") or environment.get("HTTP_PROXY")
    has_own = environment.get("https_proxy") or environment.get("HTTPS_PROXY")
    return {**environment, **({"https_proxy": plain} if plain and not has_own else {})}


def path_to(url: "URL", overrides: Mapping[str, str]) -> Path:
    """Read ``HTTPS_PROXY`` and its kin, with ``overrides`` before our environment. Loopback is always direct."""
    import urllib.request  # with http.client, which a run that makes no call need not wait for

    variables = {**environ, **overrides}
    files = (variables.get(name, "").strip() for name in _CA_VARIABLES)
    ca_files = tuple(dict.fromkeys(filter(None, files))) if url.scheme == "https" else ()
    proxies = urllib.request.getproxies()
    # Where both spellings are set, the lower-case one wins, and it sorts last.
    for name, value in sorted(overrides.items()):
        if name.lower() in _PROXY_VARIABLES:
            proxies[name.lower().removesuffix("_proxy")] = value
    kind = url.scheme if proxies.get(url.scheme) else "all"
    if not proxies.get(kind, "").strip() or is_loopback(url.host or "") or _is_exempt(url, proxies):
        return Path(ca_files=ca_files, secure=url.scheme == "https")
    variable = f"{kind.upper()}_PROXY"
    return Path(_proxy_url(proxies[kind].strip(), variable), variable, ca_files, url.scheme == "https")


def control_session(proxy_url: str) -> "aiohttp.ClientSession":
    """A session for calls to a tideover proxy.

    It makes a connection for each call, since the last one may have gone to a replica that has since stopped.
    """
    from yarl import URL

    return path_to(URL(proxy_url), {}).session({"force_close": True})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_exempt(url: "URL", proxies: dict[str, str]) -> bool:
    import urllib.request

    if "no" not in proxies:
        return bool(urllib.request.proxy_bypass(url.raw_authority))  # macOS keeps its own list
    return any(_covers(entry, url) for entry in proxies["no"].lower().replace(",", " ").split())


def _covers(entry: str, url: "URL") -> bool:
    """An entry of ``NO_PROXY`` is ``*``, a range of addresses, or a domain with any port and any leading ``*.``."""
    host, domain = url.raw_host or "", entry.lstrip("*.")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or any(f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{url.port}"))


def _proxy_url(text: str, variable: str) -> "URL":
    from yarl import URL

    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.host and url.scheme in ("http", "https", *_SOCKS):
            return url
    except ValueError:
        pass
    raise TideoverError(f"{variable} is not a proxy's URL; write it like http://HOST:PORT or socks5://HOST:PORT")


@cache
def _trusting(ca_files: tuple[str, ...]) -> ssl.SSLContext:
    if sys.platform == "darwin" and not ca_files:
        # Only Apple's verifier reads the Keychain. It refuses some certificates that OpenSSL accepts from a CA file.
        import truststore

        context: ssl.SSLContext = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = ssl.create_default_context()
        # Python 3.13 turns this on, and so refuses company CAs that every agent accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["http/1.1"])
    for file in ca_files:
        try:
            context.load_verify_locations(file)
        except OSError as error:
            # Node also warns and goes on, so a stale variable stops nothing that works without us.
            reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            log.warning("The CA file %s is ignored: %s.", file, reason)
    return context
