"""Several routes to a lease, and where each credential may go: P14 and P15."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

import pytest
from aiohttp import web
from yarl import URL

from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES, lab, sending, serving, whole
from tests.support.virtual import virtual
from tideover.config import Provider
from tideover.errors import TideoverError
from tideover.faults import script
from tideover.faults.provider import ScriptedProvider
from tideover.lease_messages import LeaseRequest
from tideover.leases.steering import Extension, LedgerSteering
from tideover.providers.credentials import Outgoing, address
from tideover.providers.routes import Destination, RouteRequest, open_route
from tideover.records import Route
from tideover.relay.server import Proxy

OWN = "own-made-up-credential-0123456789"
CUSTOM = "custom-made-up-credential-012345"
IN_QUERY = "query-made-up-credential-012345"
HEADERS = {"authorization": f"Bearer {OWN}", "x-gateway": CUSTOM, "cookie": "a=b", "user-agent": "agent/1"}
BODY = json.dumps({"model": "m", "stream": True, "messages": []})


def relay(it, base_url, token=None, name="gateway", **options):
    request = RouteRequest(name=name, mode="relayed", base_url=base_url, **options)
    return open_route(it.url, token or it.grant.token, request)


def keep(it, name, token=None, **options):
    return open_route(it.url, token or it.grant.token, RouteRequest(name=name, mode="kept", **options))


async def send(it, url, method="POST", headers=HEADERS, data=BODY):
    async with it.session.request(
        method, URL(url, encoded=True), headers=headers, data=data, allow_redirects=False
    ) as response:
        return response.status, await response.read(), response.headers


@contextlib.asynccontextmanager
async def gateway(*faults):
    provider = ScriptedProvider(script.parse(*faults))
    async with provider.listening() as port:
        yield provider, f"http://127.0.0.1:{port}"


@contextlib.asynccontextmanager
async def recorder(answer=None):
    """An upstream that notes each request exactly as it came."""
    seen = []

    async def handler(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen.append((request.method, request.raw_path, headers, await request.read()))
        return await answer(request) if answer else web.json_response({"ok": True})

    async with serving(handler) as port:
        yield seen, f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("wire", "base", "path"),
    [
        (CHAT, "/openai/deployments/m", "/chat/completions?api-version=1&x=a%2Fb"),
        (RESPONSES, "/backend-api/codex", "/responses"),
        (MESSAGES, "/team/a%20b", "/v1/messages?beta=true"),
        (MESSAGES, "/v1", "/projects/p/locations/r/publishers/anthropic/models/m@1:streamRawPredict"),
    ],
)
@virtual
async def test_a_relayed_call_reaches_the_upstream_as_it_would_alone_and_its_faults_are_hidden(wire, base, path):
    async def cut_twice(request):
        return await sending(whole(wire, 1)[: 300 if len(seen) in (2, 3) else None])(request)

    async with lab() as it, recorder(cut_twice) as (seen, url):
        headers = HEADERS | {"accept-encoding": "gzip, deflate", "x-forwarded-for": "a"}
        await send(it, url + base + path, headers=headers)
        status, body, _ = await send(it, await relay(it, url + base) + path, headers=headers)
        assert (status, body) == (200, whole(wire, 1))
        assert [(each.provider, each.cause) for each in await it.attempts()] == [
            *[("gateway", "truncated")] * 2,
            ("gateway", None),
        ]
    alone, *relayed = seen
    assert relayed == [alone] * 3


@virtual
async def test_our_token_never_goes_to_a_relayed_address():
    async with lab() as it, recorder() as (seen, url):
        token = it.grant.token
        headers = {"x-api-key": token, "x-other": f"a {token}", **HEADERS}
        await send(it, await relay(it, f"{url}/v1?tenant=7") + f"/embeddings?key={token}&a=b", headers=headers)
    [(_, path, headers, _)] = seen
    assert (path, headers["authorization"]) == ("/v1/embeddings?tenant=7&a=b", f"Bearer {OWN}")
    assert token not in str(seen)
    assert KEY not in str(seen)


@virtual
async def test_a_long_login_token_is_taken():
    async with lab() as it:
        headers = {"authorization": "Bearer " + "x" * 20_000}
        assert (await send(it, f"{it.url}/v1/responses", headers=headers | {"x-api-key": it.grant.token}))[0] == 200


@virtual
async def test_each_401_goes_back_so_that_the_agent_can_refresh_its_login():
    async with lab() as it, gateway("ok", "unauthorized", "unauthorized") as (provider, url):
        base, statuses = await relay(it, f"{url}/v1"), []
        for login in ("first", "first", "first", "refreshed"):
            headers = {"authorization": f"Bearer {login}", "user-agent": "codex_exec/0.177.3"}
            statuses.append((await send(it, f"{base}/responses", headers=headers))[0])
    assert statuses == [200, 401, 401, 200]
    assert [each.headers["authorization"] for each in provider.requests] == ["Bearer first"] * 3 + ["Bearer refreshed"]


@virtual
async def test_other_paths_below_a_relayed_address_are_forwarded_once():
    async def answer(request):
        if request.path.endswith("moved"):
            raise web.HTTPFound("there")
        return web.Response(status=503 if request.path.endswith("search") else 200, body=b"theirs")

    async with lab(max_turns=3) as it, recorder(answer) as (seen, url):
        base = await relay(it, f"{url}/api")
        asked = [("POST", "/alpha/search"), ("POST", "/responses/compact"), ("GET", "/models?v=1"), ("DELETE", "/f/1")]
        replies = [(await send(it, base + path, method))[:2] for method, path in asked]
        assert replies == [(503, b"theirs"), *[(200, b"theirs")] * 3]
        assert [(method, path) for method, path, *_ in seen] == [(method, f"/api{path}") for method, path in asked]
        assert (await send(it, f"{base}/moved", data="{}"))[2]["location"] == f"{url}/api/there"
        assert (await send(it, f"{base}/responses", "GET", {"upgrade": "websocket"}))[0] == 426
        assert (await it.causes(), (await it.call()).status) == (["overloaded", None], 200)


@virtual
async def test_a_forwarded_stream_flows_and_its_cut_is_not_hidden():
    async with lab() as it, recorder(sending(b"first", 5, lambda request: request.transport.abort())) as (_, url):
        async with it.session.post(await relay(it, url) + "/audio/speech") as response:
            assert await response.content.readany() == b"first"
            with pytest.raises(Exception, match="not completed"):
                await response.read()


@virtual
async def test_a_relayed_route_reaches_nothing_above_its_address_and_ends_with_its_lease():
    async with lab() as it, recorder() as (seen, url):
        base = await relay(it, f"{url}/api")
        for wrong in (
            f"{base}/../admin",
            f"{base}/%2e%2E/admin",
            f"{base}/a%2f..%2f..",
            f"{base}x/a",
            f"{it.url}/r/0/a",
        ):
            assert (await send(it, wrong))[0] == 404
        await it.proxy.lease_service.revoke(it.grant.id)
        assert [(await send(it, base + path))[0] for path in ("/responses", "/models")] == [400, 400]
    assert seen == []


@virtual
async def test_a_fallback_gets_its_own_key_and_nothing_of_a_relayed_credential():
    async with lab(fallbacks=["lab/m"]) as it, gateway("no-credit") as (_, url):
        base = await relay(it, f"{url}/tenant/{IN_QUERY}?sig={IN_QUERY}")
        status, body, _ = await send(it, f"{base}/team/v1/chat/completions?code={IN_QUERY}")
    [request] = it.provider.requests
    assert (status, body, request.url) == (200, whole(CHAT, 1), "/v1/chat/completions")
    assert (request.headers["authorization"], request.headers["user-agent"]) == (f"Bearer {KEY}", "agent/1")
    assert "credential" not in str(request.headers)
    assert "cookie" not in request.headers


@pytest.mark.parametrize("mode", ["kept", "relayed"])
@virtual
async def test_a_route_falls_back_on_its_own_other_models_with_its_own_credential(mode):
    async with lab("3xoverload") as it:
        models = {"fallback_models": ["maker/other,1"]}
        if mode == "kept":
            await it.call(url=await keep(it, "lab", **models))
        else:
            await send(it, await relay(it, it.proxy.shared.config.provider("lab").base_url, **models) + "/responses")
    assert [request.model for request in it.provider.requests] == ["m", "m", "m", "maker/other,1"]
    assert it.provider.requests[-1].headers["authorization"] == f"Bearer {KEY if mode == 'kept' else OWN}"


@pytest.mark.parametrize(
    ("host", "path", "asked"),
    [
        ("bedrock-runtime.us-east-1.amazonaws.com", "/inference-profiles", "bedrock.us-east-1.amazonaws.com"),
        ("bedrock-runtime.us-east-1.amazonaws.com", "/model/m/invoke", "bedrock-runtime.us-east-1.amazonaws.com"),
        ("bedrock-runtime.gateway.test", "/inference-profiles", "bedrock-runtime.gateway.test"),
    ],
)
def test_bedrocks_list_of_models_is_asked_of_the_host_that_has_it(host, path, asked):
    destination = Destination("bedrock", Provider(base_url=f"https://{host}"), relayed=True)
    assert str(address(destination, Outgoing("GET", path, "", {}, b""), {}).url) == f"https://{asked}{path}"


@virtual
async def test_a_relayed_credential_is_neither_stored_nor_shown(caplog):
    async def quoting(request):
        return web.json_response({"error": {"message": f"bad: {OWN} {CUSTOM} {IN_QUERY}"}}, status=401)

    async with lab() as it, recorder(quoting) as (_, url):
        base = await relay(it, f"{url}/{IN_QUERY}/v1?code={IN_QUERY}")
        answers = [await send(it, base + path) for path in ("/chat/completions", "/embeddings")]
        story = await it.story()
    assert [(status, body.count(b"[redacted]")) for status, body, _ in answers] == [(401, 3)] * 2
    assert base.endswith("/127.0.0.1/v1")
    stored = b"".join(file.read_bytes() for file in Path(os.environ["TIDEOVER_HOME"]).iterdir())
    assert b"gateway" in stored
    assert "made-up-credential" not in str([story, caplog.text, stored, base])


@virtual
async def test_routes_of_every_mode_share_one_lease_and_are_recorded_once():
    async with gateway() as (_, url), lab(max_turns=2) as it:
        bases = [await relay(it, f"{url}/v1") for _ in range(3)]
        assert len(set(bases)) == 1
        assert await keep(it, "lab") == it.url
        await it.call()
        assert [(await send(it, f"{bases[0]}/responses"))[0] for _ in range(2)] == [200, 400]
        routes = (await it.story()).run.routes
        assert [(route.name, route.mode) for route in routes] == [("lab", "kept"), ("gateway", "relayed")]
        assert routes[1].host == url.removeprefix("http://")

        free = await it.proxy.lease_service.open(LeaseRequest(kind="exec", provider=""))
        direct = RouteRequest(name="anthropic", mode="direct", base_url="https://u:p@api.anthropic.com/v1?key=1")
        assert await open_route(it.url, free.token, direct) == direct.base_url
        assert (await it.story(free.id)).run.routes == [
            Route(name="anthropic", host="api.anthropic.com", mode="direct")
        ]


@virtual
async def test_a_run_inside_a_run_is_not_relayed_twice():
    async with lab() as it, gateway() as (provider, url):
        child = await it.proxy.lease_service.open(LeaseRequest(provider="lab"))
        inner = await relay(it, await relay(it, f"{url}/v1?a=b"), child.token)
        assert (await send(it, f"{inner}/responses"))[0] == 200
        assert (len((await it.story(child.id)).bookings), await it.attempts()) == (1, [])
    assert [request.url for request in provider.requests] == ["/v1/responses?a=b"]


@virtual
async def test_a_lease_reaches_a_second_kept_provider_only_if_it_was_given_it(monkeypatch):
    monkeypatch.setenv("SECOND_KEY", "second-made-up-key")
    async with gateway() as (second, url):
        async with lab(others={"second": {"base_url": f"{url}/v1", "api_key_env": "SECOND_KEY"}}) as it:
            with pytest.raises(TideoverError, match="cannot use the provider second; its providers are: lab"):
                await keep(it, "second")
            assert (await it.call(url=f"{it.url}/p/second")).status == 404

            given = [RouteRequest(name="second", mode="kept").record(it.proxy.shared.config)]
            for ask in (LeaseRequest(provider="lab", routes=given), LeaseRequest(kind="exec", provider="")):
                token = (await it.proxy.lease_service.open(ask)).token
                assert (await it.call(url=await keep(it, "second", token), token=token)).status == 200
            assert "no provider was chosen" in (await it.call(token=token)).error["message"]
    assert [request.headers["authorization"] for request in second.requests] == ["Bearer second-made-up-key"] * 2
    assert it.provider.requests == []


@virtual
async def test_a_lease_token_cannot_send_a_kept_key_to_another_address():
    async with lab() as it, recorder() as (seen, url):
        with pytest.raises(TideoverError, match="takes only a provider's name"):
            await keep(it, "lab", base_url=url)
        await send(it, await relay(it, url, name="lab") + "/models", "GET", {"x-api-key": it.grant.token})
        own = await relay(it, it.proxy.shared.config.provider("lab").base_url, name="lab")
        await send(it, f"{own}/responses", headers={"x-api-key": it.grant.token})
        for path in ("/v1/files/messages", "/v1/models/..:countTokens/x", "/v1/model/%2e%2e/invoke", "/p/lab/v1/files"):
            assert (await send(it, it.url + path, headers={"x-api-key": it.grant.token}))[0] == 404
    assert (len(seen), len(it.provider.requests)) == (1, 1)
    assert KEY not in str([seen, it.provider.requests[0].headers])


@virtual
async def test_a_shared_proxy_takes_no_address_and_no_unlisted_provider_from_a_client():
    async with lab() as it, recorder() as (seen, url):
        free = await it.proxy.lease_service.open(LeaseRequest(kind="exec", provider=""))
        async with Proxy(it.proxy.shared.config, it.proxy.shared.database, own_proxy=False).listening() as it.url:
            with pytest.raises(TideoverError, match="a shared proxy calls only the providers in its own config"):
                await relay(it, url)
            with pytest.raises(TideoverError, match="cannot use the provider lab"):
                await keep(it, "lab", free.token)
            assert await keep(it, "lab") == it.url
    assert seen == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": f"https://user:{OWN}@gateway.test"}, "no user or password"),
        ({"base_url": f"file:///{OWN}"}, "must be an http"),
        ({"base_url": None}, "must be an http"),
        ({"base_url": "https://gateway.test", "name": "a\x1b[2J"}, "cannot name a route"),
        ({"base_url": "https://gateway.test", "network": {"HTTPS_PROXY": f"ftp://{OWN}"}}, "HTTPS_PROXY is not"),
        ({"base_url": "https://gateway.test", "token": "tdv_" + "0" * 48}, "token is unknown"),
    ],
)
@virtual
async def test_a_wrong_route_is_refused_without_quoting_a_credential(options, words):
    async with lab() as it:
        with pytest.raises(TideoverError, match=words) as raised:
            await relay(it, **options)
    assert OWN not in str(raised.value)


@virtual
async def test_a_kept_route_gives_codex_its_search_and_compaction():
    async with recorder() as (seen, url), lab(entry={"base_url": f"{url}/v1"}) as it:
        for path in ("/v1/alpha/search", "/v1/responses/compact"):
            status, body, _ = await send(it, it.url + path, headers={"authorization": f"Bearer {it.grant.token}"})
            assert (status, json.loads(body), seen[-1][1]) == (200, {"ok": True}, path)
            assert seen[-1][2]["authorization"] == f"Bearer {KEY}"
        assert await it.causes() == [None, None]


@virtual
async def test_a_kept_bedrock_key_goes_as_a_bearer_to_the_path_as_it_was_written():
    async with lab(entry=lambda port: {"base_url": f"http://127.0.0.1:{port}", "wire": "bedrock-invoke"}) as it:
        path = "/model/arn:aws:bedrock:us-east-1:1:profile%2Fm/invoke-with-response-stream"
        assert (await send(it, it.url + path, headers={"authorization": f"Bearer {it.grant.token}"}))[0] == 200
        assert [(each.wire, each.cause) for each in await it.attempts()] == [("bedrock-invoke", None)]
    [request] = it.provider.requests
    assert (request.url, request.headers["authorization"]) == (path, f"Bearer {KEY}")


@pytest.mark.parametrize("version", ["v1", "v1beta"])
@virtual
async def test_a_gemini_client_gives_its_token_as_a_header_or_in_the_query(version):
    async with recorder() as (seen, url), lab(entry={"base_url": f"{url}/v1beta", "wire": "gemini"}) as it:
        path = f"/{version}/models/m:countTokens"
        await send(it, f"{it.url}{path}?alt=json", headers={"x-goog-api-key": it.grant.token})
        await send(it, f"{it.url}{path}?key={it.grant.token}&alt=json", headers={})
        assert (await send(it, f"{it.url}{path}?key=wrong", headers={}))[0] == 401
    assert [(asked, headers["x-goog-api-key"]) for _, asked, headers, _ in seen] == [(f"{path}?alt=json", KEY)] * 2
    assert it.grant.token not in str(seen)


@virtual
async def test_a_call_in_flight_learns_that_its_lease_was_extended():
    async with lab("silence:45s", lease_seconds=30) as it:
        call = asyncio.create_task(it.call())
        await asyncio.sleep(28)
        await LedgerSteering(it.proxy.shared.database).order(it.grant.id, Extension(60))
        assert (await call).body == whole(CHAT, 1)


@pytest.mark.parametrize("cap", [{"max_turns": 3}, {"max_cost": 0.008}], ids=["turns", "cost"])
@pytest.mark.parametrize("path", ["/responses/compact", "/embeddings", "/completions", "/not/yet/invented"])
async def test_a_forwarded_call_that_runs_a_model_counts_under_a_cap(path, cap):
    async def answer(_):
        return web.json_response({"data": [0.5] * 50_000, "usage": {"prompt_tokens": 1000, "total_tokens": 1000}})

    async with lab(**cap) as it, recorder(answer) as (seen, url):
        base = await relay(it, url, name="lab")
        assert (await send(it, f"{base}/messages/count_tokens"))[0] == 200
        replies = await asyncio.gather(*(send(it, base + path) for _ in range(6)))
        assert (sorted(status for status, *_ in replies), len(seen)) == ([200] * 3 + [400] * 3, 4)
        run = (await it.story()).run
    assert (run.turns, run.usage.input_tokens, run.cost_usd) == (3, 3000, 0.009)


@pytest.mark.parametrize(
    ("settings", "hedged"),
    [({}, False), ({"budgets": {"hedge_after": "50s"}}, True), ({"entry": {"hedge_after": "1m"}}, True)],
)
@virtual
async def test_an_agents_own_local_server_is_hedged_only_if_the_user_asked(settings, hedged):
    async with lab(**settings) as it, recorder(sending(66, whole(CHAT, 1))) as (seen, url):
        status, body, _ = await send(it, await relay(it, url, name="lab") + "/chat/completions")
    assert (status, body.endswith(whole(CHAT, 1)), len(seen)) == (200, True, 1 + hedged)
