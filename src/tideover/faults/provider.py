"""A provider on all three wires. Each request meets the next fault on its list; after the list, it is healthy."""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from aiohttp import web

from tideover.budgets import FAULT_PAUSE, FAULT_PING, MAX_REQUEST
from tideover.errors import TideoverError
from tideover.faults import render
from tideover.faults.model import Model, Prompt, runs
from tideover.faults.render import Part
from tideover.faults.script import Fault
from tideover.faults.sockets import reset
from tideover.wires import WIRES, Messages, Wire, sse
from tideover.wires.payloads import Json

# By fault: the status, Anthropic's type, OpenAI's code, and the message.
_ERRORS = {
    "overload": (529, "overloaded_error", "server_is_overloaded", "Overloaded"),
    "outage": (503, "api_error", "server_error", "Service unavailable"),
    "rate-limit": (429, "rate_limit_error", "rate_limit_exceeded", "Rate limit reached"),
    "no-credit": (429, "billing_error", "insufficient_quota", "You exceeded your current quota"),
    "unauthorized": (401, "authentication_error", "invalid_api_key", "Incorrect API key provided"),
    "overflow": (
        400,
        "invalid_request_error",
        "context_length_exceeded",
        "prompt is too long: 250000 tokens > 200000 maximum",
    ),
}
_OK = Fault("ok")


class ScriptedProvider:
    """``requests`` keeps every request, unless ``on_request`` takes them."""

    def __init__(
        self,
        faults: Iterable[Fault] = (),
        model: Model | None = None,
        on_request: Callable[[Prompt, Fault], None] | None = None,
    ) -> None:
        self.faults = deque(faults)
        self.model = model or runs()
        self.requests: list[Prompt] = []
        self.open_requests = 0
        self._on_request = on_request or (lambda prompt, _: self.requests.append(prompt))
        self._serial = 0
        self._outage_ends: float | None = None

    @contextlib.asynccontextmanager
    async def listening(self, port: int = 0) -> AsyncIterator[int]:
        """Serve on loopback, and yield the port."""
        app = web.Application(client_max_size=MAX_REQUEST)
        app.add_routes([web.post(f"/v1{wire.path}", partial(self._handle, wire)) for wire in WIRES.values()])
        app.add_routes([web.post("/v1/messages/count_tokens", _count_tokens), web.get("/v1/models", _models)])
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
        if self.faults and self.faults[0].name == "outage":
            self._outage_ends = self._outage_ends or prompt.at + self.faults[0].seconds
            if prompt.at < self._outage_ends:
                return self.faults[0]
            self._outage_ends = None
            self.faults.popleft()
            return self.next_fault(prompt)
        return self.faults.popleft() if self.faults else _OK

    async def _handle(self, wire: type[Wire], request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        prompt = Prompt(wire.name, await request.read(), headers, str(request.rel_url), time.time())
        fault = self.next_fault(prompt)
        self._on_request(prompt, fault)
        self._serial += 1
        serial, response = self._serial, web.StreamResponse()
        self.open_requests += 1
        try:
            await asyncio.sleep(fault.delay)
            streaming = prompt.body.get("stream") is True
            if fault.name in _ERRORS or (fault.name == "error" and not streaming):
                return _refusal(wire, fault)
            answer, model = self.model(prompt), str(prompt.body.get("model"))
            if streaming:
                response.content_type = "text/event-stream"
                events = render.stream(wire.name, answer, model, serial)
            else:
                response.content_type = "application/json"
                body = render.document(wire.name, answer, model, serial)
                events = [(Part.TEXT, body[: len(body) // 2]), (Part.ENDING, body[len(body) // 2 :])]
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await _play(wire, fault, events, request, response)
            return response
        finally:
            self.open_requests -= 1


def cut_point(fault: Fault, parts: list[Part]) -> int:
    """How many events go out before the fault strikes."""
    if fault.name == "ok":
        return len(parts)
    if fault.name == "silence":
        return parts.count(Part.OPENING)
    if fault.name == "cut-after-tool":
        return parts.index(Part.ENDING)
    wanted = Part.ARGUMENTS if fault.name == "cut-args" and Part.ARGUMENTS in parts else Part.TEXT
    places = [index for index, part in enumerate(parts) if part is wanted]
    return places[(len(places) - 1) // 2] + 1 if places else parts.index(Part.ENDING)


async def _play(
    wire: type[Wire], fault: Fault, events: list[tuple[Part, bytes]], request: web.Request, response: web.StreamResponse
) -> None:
    cut = cut_point(fault, [part for part, _ in events])
    for _, event in events[:cut]:
        await response.write(event)
    rest = b"".join(event for _, event in events[cut:])
    match fault.name:
        case "silence":
            await asyncio.sleep(fault.seconds)
            await response.write(rest)
        case "torn":
            await response.write(events[cut][1][: len(events[cut][1]) // 2])
        case "bare-done":
            await response.write(sse.encode(b"[DONE]"))
        case "error":
            await response.write(wire.error_events(_error(wire, "overload")))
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
                await response.write(b": ping\n\n" if response.content_type == "text/event-stream" else b" ")


def _error(wire: type[Wire], name: str) -> Json:
    status, kind, code, message = _ERRORS[name]
    if wire is Messages:
        return {"type": kind, "message": message}
    return {"type": "server_error" if status >= 500 else kind, "code": code, "message": message}


def _refusal(wire: type[Wire], fault: Fault) -> web.Response:
    name = "overload" if fault.name == "error" else fault.name
    headers = {"retry-after": f"{fault.seconds:g}"} if name == "rate-limit" else {}
    return web.json_response(wire.error_body(_error(wire, name)), status=_ERRORS[name][0], headers=headers)


async def _count_tokens(request: web.Request) -> web.Response:
    return web.json_response({"input_tokens": len(await request.read()) // 4})


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": "scripted", "object": "model"}]})
