"""Where a lease's calls go. A route is one upstream of a lease, in one of three modes.

``kept``     tideover holds the key of a configured provider, and the agent sends the lease token.
``relayed``  The agent sends its own credential, which the proxy forwards to the agent's own address.
``direct``   The agent calls its provider itself. The route is only recorded.
"""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from tideover.budgets import CONNECT
from tideover.config import Config, Provider
from tideover.errors import TideoverError, UnavailableError
from tideover.providers.network import control_session
from tideover.providers.sigv4 import AwsKeys, SigV4
from tideover.records import Route
from tideover.wires.payloads import load, obj

__all__ = ["AwsKeys", "Destination", "RouteRequest", "SigV4", "configured", "host_of", "open_route"]


@dataclass(frozen=True, slots=True)
class Destination:
    """The upstream of one attempt."""

    name: str
    settings: Provider = field(repr=False)
    relayed: bool = False
    """The client's own credential is forwarded. Otherwise tideover keeps the key."""
    sigv4: SigV4 | None = None
    fallback_models: tuple[str, ...] = ()
    """Other models at this same upstream that a turn may fall back on."""
    network: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The agent's forward-proxy and CA variables, which take the place of ours."""


class RouteRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request for a route. A kept route has the name of a configured provider, and never an address."""

    name: str
    mode: Literal["kept", "relayed", "direct"]
    base_url: str | None = None
    """The address that the agent would use alone. A direct route may give a bare host, or nothing."""
    sigv4: SigV4 | None = None
    fallback_models: list[str] = []
    """Other models at the same upstream that a turn may fall back on."""
    network: dict[str, str] = {}
    """See ``network.variables_in``."""

    def record(self, config: Config) -> Route:
        """The route as the run's record shows it."""
        url = config.provider(self.name).base_url if self.mode == "kept" else self.base_url
        return Route(name=self.name, host=host_of(url or ""), mode=self.mode)


def configured(config: Config, name: str) -> Destination:
    """A provider of the config file, with the key that tideover keeps."""
    return Destination(name, config.provider(name))


def host_of(url: str) -> str:
    """The host and any port, without the parts of a URL that can hold a credential."""
    try:
        return urlsplit(url if "://" in url else f"//{url}").netloc.rpartition("@")[2].lower()
    except ValueError:
        return ""


async def open_route(proxy_url: str, secret: str, request: RouteRequest) -> str:
    """Add a route to a lease, and return the base URL that the agent is to use.

    For a kept route that is a root, to which the agent adds ``/v1/messages`` or the like. For a relayed route it
    stands for ``base_url``. Opening the same route again gives the same URL.

    ``secret`` is the lease's token, or a run's harness key, which can add a kept provider that the lease lacks.
    """
    import aiohttp  # slow to import, and planning routes does not need it

    headers = {"authorization": f"Bearer {secret}", "content-type": "application/json"}
    try:
        async with (
            control_session(proxy_url) as session,
            session.post(
                f"{proxy_url}/lease/routes",
                data=msgspec.json.encode(request),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=CONNECT),
                allow_redirects=False,
            ) as response,
        ):
            answer = obj(load(await response.read()))
    except (aiohttp.ClientError, OSError) as error:
        reason = str(error) or "no answer"
        raise UnavailableError(f"cannot reach the proxy at {proxy_url} ({reason}); is it running?") from None
    if response.status == 200 and "path" in answer:
        return (request.base_url or "") if request.mode == "direct" else f"{proxy_url}{answer['path']}"
    said = obj(answer.get("error")).get("message")
    if response.status >= 500:
        raise UnavailableError(f"the proxy at {proxy_url} is not ready: {said or f'HTTP {response.status}'}")
    raise TideoverError(said or f"the proxy at {proxy_url} cannot open routes (HTTP {response.status}); upgrade it")
