"""A real model server behind the real command line, at default budgets. Nothing here is scripted."""

import os
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.real import llama
from tests.support.lab import CHAT, V1_WIRES

pytestmark = pytest.mark.real
STORY = "Tell me a long story about a lighthouse keeper and the tide."


@pytest.fixture(scope="module", autouse=True)
def _installed():
    llama.install()


@pytest.fixture
async def server(machine):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        server = llama.Server(machine.root, session)
        try:
            yield server
        finally:
            await server.kill()


def configure(machine, server, wire=CHAT):
    machine.config.write_text(
        f'model = "local/m"\n[providers.local]\nbase_url = "http://127.0.0.1:{server.port}/v1"\nwire = "{wire}"\n'
        f'upstream_idle = "10m"\nmodels.m.context_window = {llama.CONTEXT}\n'
    )


async def ask(machine, server, wire, prompt=STORY):
    configure(machine, server, wire)
    command = [sys.executable, Path(__file__).with_name("ask.py"), wire]
    return await machine.start("exec", "--provider", "local", "--", *command, stdin=prompt.encode())


async def crash_in_mid_answer(server):
    await server.has_written(5)
    await server.kill()
    await server.start()


def assert_one_turn_was_cut_and_then_whole(record):
    first, *_, last = (attempt for attempt in record["attempts"] if attempt["turn"] == 1)
    assert (first["cause"], first["ttft_seconds"] is not None) == ("disconnected", True)
    assert (last["cause"], record["outcome"]) == (None, "completed")


@pytest.mark.parametrize("wire", V1_WIRES)
async def test_an_sdk_gets_the_same_text_through_a_crash_of_the_server(machine, server, wire):
    await server.start()
    await server.answers_with(200)
    calm = await (await ask(machine, server, wire)).done()
    assert (calm.status, "lighthouse" in calm.out.lower(), (await machine.latest())["retries"]) == (0, True, 0), calm

    running = await ask(machine, server, wire)
    await crash_in_mid_answer(server)
    done = await running.done()
    assert (done.status, done.out) == (0, calm.out), done.err
    assert_one_turn_was_cut_and_then_whole(await machine.latest())


async def test_pi_finishes_through_a_crash_of_the_server(machine, server):
    configure(machine, server)
    await server.start()
    await server.answers_with(200)
    running = await machine.start("run", "In two sentences, what is a lighthouse?", "--agent", "pi", "--json")
    await crash_in_mid_answer(server)
    done = await running.done()
    assert (done.status, bool(done.record["answer"])) == (0, True), done.err
    assert_one_turn_was_cut_and_then_whole(done.record)


@pytest.mark.parametrize("wire", V1_WIRES)
async def test_a_context_overflow_is_passed_on_at_once(machine, server, wire):
    await server.start()
    await server.answers_with(200)
    done = await (await ask(machine, server, wire, "tide " * 2 * llama.CONTEXT)).done()
    assert (done.status, "BadRequestError" in done.err, "context size" in done.err) == (1, True, True), done.err
    assert [attempt["cause"] for attempt in (await machine.latest())["attempts"]] == ["context_overflow"]


async def test_a_call_waits_for_a_model_that_is_still_loading(machine, server):
    """This model loads in a moment, so the server is first held there by a file whose opening blocks."""
    os.mkfifo(never := machine.root / "never.gguf")
    await server.start(never)
    await server.answers_with(503)
    running = await ask(machine, server, CHAT)
    await running.says("Loading model")
    await server.kill()
    await server.start()
    done = await running.done()
    first, *_, last = (await machine.latest())["attempts"]
    assert (first["status"], first["cause"], first["message"]) == (503, "overloaded", "Loading model")
    assert (done.status, last["cause"], "lighthouse" in done.out.lower()) == (0, None, True)
