"""``Control`` and ``Steering`` over HTTP: for a shared ``tideover serve``, and for the proxy of an enclosing run."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlencode

import aiohttp
import msgspec

from tideover.budgets import CONNECT
from tideover.config import check_url
from tideover.errors import TideoverError, UnavailableError
from tideover.lease_messages import Grant, LeaseRequest, LeaseStatus, Report
from tideover.leases import steering
from tideover.ledger import deferred, leases, listing, secrets
from tideover.providers.network import control_session
from tideover.records import Ending, RunDetails, RunRecord, RunSummary
from tideover.wires.payloads import load, obj

T = TypeVar("T")

VERSION_HEADER = "x-tideover-protocol"
VERSION = "3"
"""Of what a harness and a proxy say to each other. Both must have the same."""
CLIENT_IS_OLDER = "this tideover is older than the proxy; upgrade tideover on this machine"


def mismatch(client: str, proxy: str) -> str | None:
    """Which of the two to upgrade, if their versions differ."""
    if client == proxy:
        return None
    if (len(client), client) < (len(proxy), proxy):
        return CLIENT_IS_OLDER
    return "the proxy is an older tideover than this one; upgrade it first"


class Remote:
    """``credential`` is the admin token, or a lease token to carve a child from."""

    def __init__(self, session: aiohttp.ClientSession, url: str, credential: str) -> None:
        self._session = session
        self._url = url
        self._credential = credential
        self._matches = False

    async def vet(self, ask: LeaseRequest) -> None:
        if secrets.is_ours(self._credential):  # a child's terms depend on its parent's, so only `open` can tell
            await self._require_same_version()
        else:
            await self._book_deferred()
            await self._call("/harness/vet", self._credential, ask, dict)

    async def open(self, ask: LeaseRequest) -> Grant:
        await self._book_deferred()
        route = "/lease/children" if secrets.is_ours(self._credential) else "/admin/leases"
        return await self._call(route, self._credential, ask, Grant)

    async def report(self, key: str, report: Report) -> LeaseStatus:
        report = msgspec.structs.replace(report, work=report.work and secrets.storable_struct(report.work, []))
        return await self._call("/harness/report", key, report, LeaseStatus)

    async def finish(self, key: str, ending: Ending) -> RunRecord:
        return await self._call("/harness/finish", key, secrets.storable_struct(ending, []), RunRecord)

    async def steer(self, key: str, child_id: str, order: steering.Order) -> None:
        await self._call(f"/harness/children/{quote(child_id, safe='')}/{order.verb}", key, order, dict)

    async def details(self, prefix: str | None, since: float = 0, directory: str | None = None) -> RunDetails:
        await self._book_deferred()
        folder = {"here" if directory is None else "directory": leases.repository_of(Path(directory or "")) or "/"}
        query = urlencode({"since": since, **(folder if prefix is None else {"run": prefix})}, errors="replace")
        return await self._call(f"/harness/details?{query}", self._credential, None, RunDetails)

    async def page(self, chosen: listing.Filter, limit: int, before: str | None = None) -> listing.Page:
        await self._book_deferred()
        asked = steering.PageRequest(chosen, limit, before)
        return await self._call("/harness/page", self._credential, asked, listing.Page)

    async def totals(self, chosen: listing.Filter) -> listing.Totals:
        return await self._call("/harness/totals", self._credential, chosen, listing.Totals)

    async def order(self, prefix: str, order: steering.Order) -> RunSummary:
        return await self._call(f"{_path_of(prefix)}/{order.verb}", self._credential, order, RunSummary)

    async def _book_deferred(self) -> None:
        """Hand over the endings that wait in files on this machine, if their runs are this proxy's."""
        if secrets.is_ours(self._credential):
            return
        with contextlib.suppress(TideoverError):
            for entry in deferred.waiting():
                # The ending holds the agent's answer, so it goes only to a proxy that has the run.
                if await self._has_run(entry.run_id):
                    await self._call("/harness/deferred", self._credential, entry, dict)
                    deferred.forget(entry)

    async def _has_run(self, run_id: str) -> bool:
        status, _, _ = await self._request(_path_of(run_id), {"authorization": f"Bearer {self._credential}"}, None)
        return status == 200

    async def _call(self, route: str, credential: str, message: object | None, answer: type[T]) -> T:
        await self._require_same_version()
        headers = {"authorization": f"Bearer {credential}", "content-type": "application/json", VERSION_HEADER: VERSION}
        status, _, body = await self._request(route, headers, None if message is None else msgspec.json.encode(message))
        if status == 200:
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(body, type=answer)
        said = obj(obj(load(body)).get("error")).get("message")
        if status >= 500:
            raise UnavailableError(f"the proxy at {self._url} is not ready: {said or f'HTTP {status}'}")
        raise TideoverError(said or f"{self._url} is not a tideover proxy (HTTP {status}); check the URL")

    async def _require_same_version(self) -> None:
        """This is asked first, since an older proxy would open a lease for us all the same.

        Every release refuses this route without a token, and names its admin token. The first has no version.
        """
        if not self._matches:
            _, version, body = await self._request("/admin/leases", {}, None)
            self._matches = version == VERSION
            if b"TIDEOVER_ADMIN_TOKEN" in body and (problem := mismatch(VERSION, version)):
                raise TideoverError(f"{self._url}: {problem}")

    async def _request(self, route: str, headers: dict[str, str], body: bytes | None) -> tuple[int, str, bytes]:
        """Return the status, the proxy's version if the answer names it, and the body."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(total=CONNECT)
        try:
            async with self._session.request(
                method, self._url + route, headers=headers, data=body, timeout=timeout, allow_redirects=False
            ) as response:
                return response.status, response.headers.get(VERSION_HEADER, ""), await response.read()
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or "no answer"
            raise UnavailableError(f"cannot reach the proxy at {self._url} ({reason}); is it running?") from None


@contextlib.asynccontextmanager
async def connect(url: str, credential: str) -> AsyncIterator[Remote]:
    async with control_session(url) as session:
        yield Remote(session, url, credential)


def address(written: str, where: str) -> str:
    """A proxy's URL as the user wrote it, without a final ``/v1``. ``where`` names the option, for the error."""
    url = written.strip().rstrip("/").removesuffix("/v1")
    check_url(url, where)
    return url


def _path_of(prefix: str) -> str:
    if not prefix.strip():
        raise TideoverError("the run's id is empty; `tideover runs` lists them")
    if not (prefix.strip().isascii() and prefix.strip().isalnum()):
        raise TideoverError(f"no run's id begins with {prefix!r}; `tideover runs` lists them")
    return f"/admin/runs/{quote(prefix.strip())}"
