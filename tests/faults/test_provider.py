"""The scripted provider, as the vendors' own SDKs see it with no proxy between."""

import asyncio
import contextlib
import json
import time

import aiohttp
import anthropic
import botocore.session
import pytest
from botocore.exceptions import ClientError
from google import genai

from tests.support.virtual import virtual
from tideover.faults import script
from tideover.faults.model import ANSWER, Answer, runs
from tideover.faults.provider import ScriptedProvider
from tideover.faults.sigv4 import AwsKeys

KEYS = AwsKeys("AKIAMADEUP", "made-up-secret")
TASK = [{"role": "user", "content": "Do the task."}]
PROFILE = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/made-up"


@contextlib.asynccontextmanager
async def scripted(*faults, **options):
    provider = ScriptedProvider(script.parse(*faults), **options)
    async with provider.listening() as port:
        yield provider, f"http://127.0.0.1:{port}"


async def ask_gemini(url):
    async with genai.Client(api_key="made-up", http_options={"base_url": url}).aio as client:
        return [chunk async for chunk in await client.models.generate_content_stream(model="g", contents="Go.")]


async def ask_claude(client, model="m"):
    async with client, client.messages.stream(model=model, max_tokens=100, messages=TASK) as stream:
        return await stream.get_final_message()


async def ask_bedrock(url, model="m", secret=KEYS.secret_key, region=KEYS.region):
    """The text of a streamed answer, as botocore signs for it and reads it."""

    def ask():
        client = botocore.session.Session().create_client(
            "bedrock-runtime", region, endpoint_url=url, aws_access_key_id=KEYS.access_key, aws_secret_access_key=secret
        )
        with contextlib.closing(client):
            frames = client.invoke_model_with_response_stream(modelId=model, body=json.dumps({"messages": TASK}))
            events = [json.loads(frame["chunk"]["bytes"]) for frame in frames["body"]]
        return "".join(event.get("delta", {}).get("text", "") for event in events)

    return await asyncio.to_thread(ask)


async def test_the_gemini_sdk_reads_text_a_tool_call_and_usage():
    async with scripted(model=runs("ls")) as (provider, url):
        chunks = await ask_gemini(url)
    [call] = [call for chunk in chunks for call in chunk.function_calls or []]
    assert (call.name, call.args) == ("bash", {"command": "ls"})
    assert chunks[-1].usage_metadata.total_token_count == 1170
    assert [(request.wire, request.model) for request in provider.requests] == [("gemini", "g")]


@pytest.mark.parametrize(("fault", "code"), [("error", 503), ("overload", 503), ("rate-limit", 429), ("overflow", 400)])
async def test_the_gemini_sdk_raises_on_an_error(fault, code):
    async with scripted(fault) as (_, url):
        with pytest.raises(genai.errors.APIError) as raised:
            await ask_gemini(url)
    assert raised.value.code == code


@pytest.mark.parametrize("model", ["us.anthropic.claude-haiku-4-5-20251001-v1:0", PROFILE])
async def test_the_bedrock_sdk_reads_a_signed_call(model):
    async with scripted(aws_keys=KEYS) as (provider, url):
        assert await ask_bedrock(url, model) == ANSWER
    assert [(request.wire, request.model) for request in provider.requests] == [("bedrock-invoke", model)]


async def test_the_bedrock_sdk_raises_on_an_exception_frame():
    async with scripted("error") as (_, url):
        with pytest.raises(ClientError, match="serviceUnavailableException"):
            await ask_bedrock(url)


@pytest.mark.parametrize(("wrong", "reason"), [({"secret": "other"}, "does not match"), ({"region": "x"}, "scoped")])
async def test_a_wrong_signature_is_refused(wrong, reason):
    async with scripted(aws_keys=KEYS) as (provider, url):
        with pytest.raises(ClientError, match=reason):
            await ask_bedrock(url, **wrong)
    assert (provider.requests, len(provider.bad_signatures)) == ([], 1)


async def test_a_signature_holds_only_for_its_own_host_path_and_body():
    async with scripted(aws_keys=KEYS) as (provider, url), aiohttp.ClientSession() as session:
        await ask_bedrock(url)
        [first] = provider.requests

        async def status(path=first.url, body=first.raw, **headers):
            async with session.post(url + path, data=body, headers=first.headers | headers) as response:
                return response.status

        assert await status() == 200
        assert await status(host="localhost") == 403
        assert await status(path=f"/prefix{first.url}") == 403
        assert await status(body=first.raw.replace(b"task", b"work")) == 403
        assert await status(**{"x-amz-date": "20200101T000000Z"}) == 403
        assert "expired" in provider.bad_signatures[-1]


async def test_messages_are_served_at_vertex_paths_and_under_a_prefix():
    async with scripted() as (provider, url):
        vertex = anthropic.AsyncAnthropicVertex(region="r", project_id="p", access_token="t", base_url=f"{url}/v1")
        gateway = anthropic.AsyncAnthropic(api_key="made-up", base_url=f"{url}/team/anthropic")
        answers = [await ask_claude(vertex, "claude@1"), await ask_claude(gateway)]
    assert [answer.content[0].text for answer in answers] == [ANSWER, ANSWER]
    assert [request.model for request in provider.requests] == ["claude@1", "m"]


async def post(session, url):
    async with session.post(f"{url}/v1/responses", json={"model": "m"}) as response:
        return response.status, await response.json()


@virtual
async def test_a_usage_limit_lasts_until_the_time_that_it_names():
    async with scripted("usage-limit:1h") as (_, url), aiohttp.ClientSession() as session:
        _, body = await post(session, url)
        await asyncio.sleep(body["error"]["resets_at"] - time.time() - 10)
        status, later = await post(session, url)
        assert (status, later["error"]["resets_at"]) == (429, body["error"]["resets_at"])
        await asyncio.sleep(10)
        assert (await post(session, url))[0] == 200


@virtual
async def test_a_limited_provider_takes_only_so_many_calls_a_second():
    async with scripted(per_second=3) as (_, url), aiohttp.ClientSession() as session:
        for _ in range(2):
            assert [(await post(session, url))[0] for _ in range(5)] == [200, 200, 200, 429, 429]
            await asyncio.sleep(1)


@virtual
async def test_a_limit_that_names_no_time_is_lifted_later():
    async with scripted("untimed-limit:1h") as (_, url), aiohttp.ClientSession() as session:
        status, body = await post(session, url)
        assert (status, any(map(str.isdigit, json.dumps(body)))) == (403, False)
        await asyncio.sleep(3590)
        assert (await post(session, url))[0] == 403
        await asyncio.sleep(10)
        assert (await post(session, url))[0] == 200


@pytest.mark.parametrize(
    ("fault", "path", "header", "value"),
    [
        ("extra-usage", "messages", "anthropic-ratelimit-unified-status", "rejected"),
        ("overage-in-use", "messages", "anthropic-ratelimit-unified-overage-in-use", "true"),
        ("extra-usage", "responses", "x-codex-primary-used-percent", "100"),
    ],
)
@virtual
async def test_paid_usage_shows_only_in_the_headers_and_until_the_reset(fault, path, header, value):
    async with scripted(f"{fault}:1h") as (_, url), aiohttp.ClientSession() as session:
        for expected in (value, value, None):
            async with session.post(f"{url}/v1/{path}", json={"model": "m"}) as response:
                assert (response.status, response.headers.get(header)) == (200, expected)
                assert ANSWER in json.dumps(await response.json())
            await asyncio.sleep(1900)


@pytest.mark.parametrize(
    "ask", [ask_gemini, ask_bedrock, lambda url: ask_claude(anthropic.AsyncAnthropic(api_key="made-up", base_url=url))]
)
async def test_a_model_refuses_a_request_by_what_it_holds(ask):
    def model(prompt):
        return Answer(ANSWER, refusal="bad-request" if unreadable in prompt.raw else None)

    async with scripted(model=model) as (_, url):
        unreadable = b"picture"
        assert await ask(url)
        unreadable = b"user"
        with pytest.raises((genai.errors.ClientError, ClientError, anthropic.BadRequestError), match="image"):
            await ask(url)
