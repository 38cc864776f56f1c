"""One place that an agent calls, and whether tideover keeps its key, relays the calls, or leaves them alone."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tideover.config import check_url
from tideover.errors import TideoverError
from tideover.providers import network
from tideover.providers.routes import RouteRequest, SigV4

NO_TLS_CHECK = "NODE_TLS_REJECT_UNAUTHORIZED"
"""Set to 0, it makes a Node program accept any certificate."""


@dataclass(frozen=True, slots=True)
class Destination:
    """One upstream that an agent calls, and the route that it needs."""

    request: RouteRequest = field(repr=False)
    slot: str = ""
    """Where the agent's settings hold the address: a variable's name, or the agent's own name for the provider."""
    reason: str = ""
    """Why the route is direct."""
    variables: Collection[str] = ()
    """The variables whose values the agent sends there as its credential."""
    displaceable: bool = True
    """False if the agent has no working set-up of its own, so that choosing a provider deserves no warning."""
    missing: str = ""
    """If the agent surely has no credential for it, a sentence that says so, with the fix."""
    anonymous: bool = False
    """No login or key of the user's was found for it, though it may work without one."""
    account: str = ""
    """The login that pays, if it is one that users know by name, such as "your Claude subscription"."""

    @property
    def mode(self) -> str:
        return self.request.mode


def kept(provider: str, slot: str = "") -> Destination:
    return Destination(RouteRequest(name=provider, mode="kept"), slot)


def direct(
    name: str, address: str, reason: str, *, slot: str = "", variables: Collection[str] = (), displaceable: bool = True
) -> Destination:
    return Destination(RouteRequest(name=name, mode="direct", base_url=address), slot, reason, variables, displaceable)


def unusable(name: str, address: str, reason: str, missing: str = "") -> Destination:
    """For an agent that has no login or key, as far as we can see."""
    request = RouteRequest(name=name, mode="direct", base_url=address)
    return Destination(request, reason=reason, displaceable=False, missing=missing, anonymous=True)


def relayed(
    name: str,
    address: str,
    env: Mapping[str, str],
    *,
    slot: str = "",
    variables: Collection[str] = (),
    sigv4: SigV4 | None = None,
) -> Destination:
    """``env`` is the agent's environment. An address that the proxy cannot call makes the route direct."""
    try:
        check_url(address, "its address")
    except TideoverError:
        reason = "its address is not a plain HTTP URL"
        return direct(name, address if "://" in address else "", reason, slot=slot, variables=variables)
    if env.get(NO_TLS_CHECK) == "0" and address.lower().startswith("https:"):
        reason = f"the proxy checks every certificate, so use NODE_EXTRA_CA_CERTS in place of {NO_TLS_CHECK}"
        return direct(name, address, reason, slot=slot, variables=variables)
    request = RouteRequest(name=name, mode="relayed", base_url=address, sigv4=sigv4, network=network.variables_in(env))
    return Destination(request, slot, variables=variables)
