"""Who gets in, and what goes out: P14."""

import asyncio
import json
import ssl
import subprocess

import pytest
from aiohttp import web

from tests.support.lab import CHAT, KEY, MESSAGES, RESPONSES, lab, sending, serving, whole
from tests.support.virtual import virtual
from tideover.lease_messages import LeaseRequest
from tideover.ledger import secrets


async def status_without_a_body(url, path, token, length=1000):
    """Sends the headers alone. Whatever answers has not waited for the body."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    bearer = f"authorization: Bearer {token}\r\n" if token else ""
    writer.write(f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n{bearer}\r\n".encode())
    try:
        return int((await asyncio.wait_for(reader.readline(), 5)).split()[1])
    finally:
        writer.close()


@virtual
async def test_bad_tokens_are_refused_before_the_body_is_read():
    async with lab(admin="the-admin-token") as it:
        lease_service = it.proxy.lease_service
        expired, revoked = (
            await lease_service.open(LeaseRequest(provider="lab", lease_seconds=1)),
            await lease_service.open(LeaseRequest(provider="lab")),
        )
        await lease_service.revoke(revoked.id)
        await asyncio.sleep(2)
        for path in ("/v1/messages", "/v1/messages/count_tokens", "/lease/children"):
            for token, status in [
                (None, 401),
                (KEY, 401),
                (secrets.mint(), 401),
                ("the-admin-token", 401),
                (it.grant.harness_key, 401),
                (expired.token, 400),
                (revoked.token, 400),
            ]:
                assert await status_without_a_body(it.url, path, token) == status
        for path in ("/admin/leases", "/harness/report", "/harness/finish"):
            for token in (None, "wrong", it.grant.token):
                assert await status_without_a_body(it.url, path, token) == 401
        assert await status_without_a_body(it.url, "/v1/responses", it.grant.token, length=2**26 + 1) == 413
        assert it.provider.requests == []


@virtual
async def test_a_malformed_request_is_refused_and_not_quoted_in_the_log(caplog):
    async with lab() as it:
        assert await status_without_a_body(it.url, f"/v1/models?key={it.grant.token}&\x01", None) == 400
    assert caplog.text == ""


@virtual
async def test_our_errors_have_the_routes_own_shape():
    async with lab(max_turns=1) as it:
        await it.call()
        chat, messages = await it.call(CHAT), await it.call(MESSAGES)
    assert (chat.status, chat.error["code"], list(json.loads(chat.raw))) == (400, "limit_reached", ["error"])
    assert (json.loads(messages.raw)["type"], messages.error["type"]) == ("error", "invalid_request_error")


@virtual
async def test_the_provider_gets_its_key_the_query_and_the_end_to_end_headers():
    sent = {"anthropic-beta": "a,b", "cookie": "c", "accept-encoding": "zstd", "connection": "x-hop", "x-hop": "1"}
    async with lab() as it:
        body = b'{ "model" : "m",\n"stream":true}'
        await it.call(
            MESSAGES, query="?beta=true&x=a%2Fb", data=body, token="stale", headers=sent | {"x-api-key": it.grant.token}
        )
        await it.call(CHAT)
    messages, chat = it.provider.requests
    assert (messages.raw, messages.url) == (body, "/v1/messages?beta=true&x=a/b")
    assert (messages.headers["x-api-key"], messages.headers["anthropic-beta"]) == (KEY, "a,b")
    assert messages.headers["accept-encoding"] == "gzip, deflate"
    assert not {"authorization", "cookie", "x-hop"} & messages.headers.keys()
    assert chat.headers["authorization"] == f"Bearer {KEY}"
    assert it.grant.token not in str([messages.headers, chat.headers])


@pytest.mark.parametrize(("suffix", "query"), [("/v1/", {"api-version": "1"}), ("/v1?api-version=1", {})])
@virtual
async def test_a_provider_like_azure(suffix, query):
    def entry(port):
        azure = {"api_key_header": "api-key", "query": query, "headers": {"X-Team": "blue"}}
        return {"base_url": f"http://127.0.0.1:{port}{suffix}", **azure}

    async with lab(entry=entry) as it:
        await it.call(RESPONSES, query="?a=b")
    [request] = it.provider.requests
    assert request.url == "/v1/responses?api-version=1&a=b"
    assert (request.headers["api-key"], request.headers["x-team"]) == (KEY, "blue")
    assert "authorization" not in request.headers


@virtual
async def test_a_redirect_is_neither_followed_nor_offered():
    seen = []

    async def handler(request):
        seen.append(request.path)
        raise web.HTTPTemporaryRedirect("/elsewhere")

    async with lab(handler=handler) as it:
        reply = await it.call()
    assert (seen, reply.status, "location" in reply.headers) == (["/v1/chat/completions"], 400, False)
    assert "redirect" in reply.error["message"]


@virtual
async def test_the_routes_beside_the_wires():
    async with lab(max_turns=1) as it:
        lease = {"x-api-key": it.grant.token}

        async def status(method, path, **headers):
            async with it.session.request(method, it.url + path, headers=headers, data=b"{}") as response:
                return response.status

        assert await status("POST", "/v1/messages/count_tokens?beta=true", **lease) == 200
        assert await status("GET", "/v1/models", **lease) == 200
        assert await status("GET", "/v1/models") == 401
        assert await status("GET", "/healthz") == 200
        assert await status("GET", "/v1/responses", upgrade="websocket", **lease) == 426
        for path in ("/v1/files", "/v1/embeddings", "/v1/responses/x", "/v1/messages/batches"):
            assert await status("POST", path, **lease) == 404
        assert await status("GET", "/admin/runs", authorization="Bearer ") == 401  # closed, since none is set
        assert (await it.call()).status == 200  # none of them spent the turn


@pytest.fixture
def tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    names = "subjectAltName=IP:127.0.0.1,DNS:provider.test"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext {names}"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    return context, certificate


async def test_a_failed_tls_check_is_not_retried(tls):
    async with serving(sending(whole(CHAT, 1)), tls[0]) as port:
        async with lab(entry={"base_url": f"https://127.0.0.1:{port}/v1"}) as it:
            assert "TLS check failed" in (await it.call()).error["message"]
            assert await it.causes() == ["rejected"]


async def test_https_proxy_and_the_systems_authorities_are_used(tls, machine):
    tunnels = []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split(b" HTTP")[0])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    async with serving(sending(whole(CHAT, 1)), tls[0]) as port, await asyncio.start_server(tunnel, "127.0.0.1") as hop:
        machine.config.write_text('[providers.far]\nbase_url = "https://provider.test/v1"\n')
        env = {"HTTPS_PROXY": f"http://127.0.0.1:{hop.sockets[0].getsockname()[1]}", "SSL_CERT_FILE": str(tls[1])}
        curl = 'curl -s -H "x-api-key: $TIDEOVER_TOKEN" -d \'{"stream":true}\' $OPENAI_BASE_URL/chat/completions'
        done = await machine.tideover("exec", "--provider", "far", "--", "sh", "-c", curl, env=env)
    assert (done.out, tunnels) == (whole(CHAT, 1).decode(), [b"CONNECT provider.test:443"])
