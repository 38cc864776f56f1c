"""A provider on every wire. Each request meets the next fault on its list; after the list, it is healthy."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web

from tideover.budgets import FAULT_PAUSE, FAULT_PING, MAX_REQUEST, SECOND
from tideover.errors import TideoverError
from tideover.faults import paths, render, sigv4
from tideover.faults.formats.base import Format, Part
from tideover.faults.model import Answer, Model, Prompt, runs
from tideover.faults.script import LASTING, PAID, REFUSALS, Fault
from tideover.faults.sockets import reset
from tideover.wires import sse

_OK = Fault("ok")
_OVER_RATE = Fault("rate-limit")


class ScriptedProvider:
    """``requests`` keeps every model call, unless ``on_request`` takes them.

    With ``per_second``, it takes that many calls in any one second, and answers the rest with a 429 that names no wait.
    With ``aws_keys``, a request that they have not signed gets a 403, and the reason goes into ``bad_signatures``.
    """

    def __init__(
        self,
        faults: Iterable[Fault] = (),
        model: Model | None = None,
        on_request: Callable[[Prompt, Fault], None] | None = None,
        *,
        per_second: int | None = None,
        aws_keys: sigv4.AwsKeys | None = None,
    ) -> None:
        self.faults = deque(faults)
        self.model = model or runs()
        self.per_second = per_second
        self.aws_keys = aws_keys
        self.requests: list[Prompt] = []
        self.bad_signatures: list[str] = []
        self.open_requests = 0
        self._on_request = on_request or (lambda prompt, _: self.requests.append(prompt))
        self._serial = 0
        self._fault_ends: float | None = None
        self._taken: deque[float] = deque()

    @contextlib.asynccontextmanager
    async def listening(self, port: int = 0) -> AsyncIterator[int]:
        """Serve on loopback, and yield the port."""
        app = web.Application(client_max_size=MAX_REQUEST)
        app.add_routes([web.post("/{path:.*}", self._handle), web.get("/{path:.*}", self._handle)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=FAULT_PAUSE)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
            except OSError as error:
                reason = os.strerror(error.errno or 0)
                raise TideoverError(f"cannot listen on port {port}: {reason}; choose another --port") from None
            yield runner.addresses[0][1]
        finally:
            await runner.cleanup()

    def next_fault(self, prompt: Prompt) -> Fault:
        while self.faults and self.faults[0].name in LASTING:
            self._fault_ends = self._fault_ends or prompt.at + self.faults[0].seconds
            if prompt.at < self._fault_ends:
                return self.faults[0]
            self._fault_ends = None
            self.faults.popleft()
        if not self._takes(prompt.at):
            return _OVER_RATE
        return self.faults.popleft() if self.faults else _OK

    def _takes(self, now: float) -> bool:
        """Whether one more call fits in the last second."""
        if self.per_second is None:
            return True
        while self._taken and self._taken[0] <= now - SECOND:
            self._taken.popleft()
        if len(self._taken) >= self.per_second:
            return False
        self._taken.append(now)
        return True

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        path = request.rel_url.raw_path
        wire, model, stream = paths.model_call(path) or ("", None, False)
        prompt = Prompt(wire, await request.read(), headers, request.raw_path, time.time(), model, stream)
        if self.aws_keys and (reason := sigv4.objection(self.aws_keys, request.method, prompt)):
            self.bad_signatures.append(reason)
            kind = {"x-amzn-errortype": "InvalidSignatureException"}
            return web.json_response({"message": reason}, status=403, headers=kind)
        if (answer := paths.fixed_answer(request.method, path, prompt.raw)) is not None:
            return web.json_response(answer)
        if not wire or request.method != "POST":
            raise web.HTTPNotFound
        fault = self.next_fault(prompt)
        self._on_request(prompt, fault)
        self._serial += 1
        self.open_requests += 1
        try:
            return await self._answer(prompt, fault, self._serial, request)
        finally:
            self.open_requests -= 1

    async def _answer(self, prompt: Prompt, fault: Fault, serial: int, request: web.Request) -> web.StreamResponse:
        vendor = render.FORMATS[prompt.wire]
        wait = self._fault_ends - prompt.at if self._fault_ends else fault.seconds
        await asyncio.sleep(fault.delay)
        name = "overload" if fault.name == "error" and not prompt.streaming else fault.name
        answer = Answer(refusal=name) if name in REFUSALS else self.model(prompt)
        if answer.refusal:
            refusal = vendor.refusal(answer.refusal, wait, prompt.at)
            return web.json_response(refusal.body, status=refusal.status, headers=refusal.headers)
        response = web.StreamResponse(headers=vendor.paid_headers(name, wait, prompt.at) if name in PAID else None)
        if prompt.streaming:
            response.content_type = vendor.content_type
            events = render.stream(prompt.wire, answer, prompt.model, serial)
        else:
            response.content_type = "application/json"
            body = render.document(prompt.wire, answer, prompt.model, serial)
            events = [(Part.TEXT, body[: len(body) // 2]), (Part.ENDING, body[len(body) // 2 :])]
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await _play(vendor, fault, events, request, response)
        return response


def cut_point(fault: Fault, parts: list[Part]) -> int:
    """How many events go out before the fault strikes."""
    if fault.name in ("ok", *PAID):
        return len(parts)
    if fault.name == "silence":
        return parts.count(Part.OPENING)
    if fault.name in ("cut-after-tool", "eof-after-tool"):
        return parts.index(Part.ENDING)
    wanted = Part.ARGUMENTS if fault.name == "cut-args" and Part.ARGUMENTS in parts else Part.TEXT
    places = [index for index, part in enumerate(parts) if part is wanted]
    return places[(len(places) - 1) // 2] + 1 if places else parts.index(Part.ENDING)


async def _play(
    vendor: Format, fault: Fault, events: list[tuple[Part, bytes]], request: web.Request, response: web.StreamResponse
) -> None:
    parts = [part for part, _ in events]
    cut, name = cut_point(fault, parts), fault.name
    if name == "cut-args" and parts.count(Part.ARGUMENTS) == 1:  # the whole call is one event, so tear that event
        cut, name = parts.index(Part.ARGUMENTS), "torn"
    for _, event in events[:cut]:
        await response.write(event)
    rest = b"".join(event for _, event in events[cut:])
    match name:
        case "silence":
            await asyncio.sleep(fault.seconds)
            await response.write(rest)
        case "torn":
            await response.write(events[cut][1][: len(events[cut][1]) // 2])
        case "bare-done":
            await response.write(sse.encode(b"[DONE]"))
        case "error":
            await response.write(vendor.error_event())
        case "reset" | "cut-after-tool":
            await asyncio.sleep(FAULT_PAUSE)
            reset(request.transport)
        case "drop" if request.transport is not None:
            request.transport.close()
        case "hang":
            await asyncio.Event().wait()
        case "ping-hang":
            while True:
                await asyncio.sleep(FAULT_PING)
                await response.write(vendor.keepalive() if response.content_type == vendor.content_type else b" ")
