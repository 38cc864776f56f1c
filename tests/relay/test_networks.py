"""Forward proxies and private certificate authorities. Each forward proxy here leads only to the test's own server."""

import asyncio
import contextlib
import os
import ssl
import subprocess

import pytest
from yarl import URL

from tests.relay.test_relayed import relay, send
from tests.relay.test_routes import tls  # noqa: F401
from tests.support.lab import CHAT, lab, sending, serving, whole
from tests.support.services import free_port
from tideover.providers.network import path_to
from tideover.providers.routes import RouteRequest, open_route

FAR = {"base_url": "https://provider.test/v1"}
QUICK = {"first_contact": "50ms", "ladder": ["30ms"]}


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@contextlib.asynccontextmanager
async def forward_proxy(port=None, status=200, ssl=None):
    """Speaks HTTP and SOCKS5. Yields its address and the targets that it was asked for."""
    asked = []

    async def pump(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        first, head = await reader.readexactly(1), b""
        if first == b"\x05":
            await reader.readexactly((await reader.readexactly(1))[0])
            writer.write(b"\x05\x00")
            length = (await reader.readexactly(5))[4]
            asked.append((await reader.readexactly(length + 2))[:-2].decode())
            writer.write(b"\x05" + (b"\x00" if status == 200 else b"\x02") + b"\x00\x01" + bytes(6))
        else:
            head = first + await reader.readuntil(b"\r\n\r\n")
            asked.append(head.split()[1].decode())
            if status != 200 or head.startswith(b"CONNECT"):
                head = b""
                writer.write(b"HTTP/1.1 %d X\r\ncontent-length: 0\r\n\r\n" % status)
        if status != 200:
            writer.close()
            return
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        far_writer.write(head)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1", ssl=ssl) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", asked


@pytest.mark.parametrize(
    ("variable", "scheme", "target"),
    [
        ("ALL_PROXY", "http://", "provider.test:443"),
        ("https_proxy", "", "provider.test:443"),
        ("all_proxy", "socks5://", "provider.test"),
        ("HTTPS_PROXY", "socks5h://", "provider.test"),
    ],
)
async def test_a_forward_proxy_and_nodes_extra_authorities_are_used(monkeypatch, tls, variable, scheme, target):  # noqa: F811
    async with serving(sending(whole(CHAT, 1)), tls[0]) as port, forward_proxy(port) as (address, asked):
        monkeypatch.setenv(variable, scheme + address)
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(tls[1]))
        async with lab(entry=FAR) as it:
            assert ((await it.call()).body, asked) == (whole(CHAT, 1), [target])


@pytest.mark.parametrize("scheme", ["https", "socks5"])
async def test_the_real_command_goes_through_each_kind_of_forward_proxy(machine, tls, scheme):  # noqa: F811
    """The command runs on uvloop, whose TLS is not asyncio's."""
    machine.config.write_text(f'[providers.far]\nbase_url = "{FAR["base_url"]}"\n')
    curl = 'curl -s -H "x-api-key: $TIDEOVER_TOKEN" -d \'{"stream":true}\' $OPENAI_BASE_URL/chat/completions'
    async with serving(sending(whole(CHAT, 1)), tls[0]) as port:
        async with forward_proxy(port, ssl=tls[0] if scheme == "https" else None) as (address, asked):
            env = {"ALL_PROXY": f"{scheme}://{address}", "NODE_EXTRA_CA_CERTS": str(tls[1])}
            done = await machine.tideover("exec", "--provider", "far", "--", "sh", "-c", curl, env=env)
    assert (done.out, len(asked)) == (whole(CHAT, 1).decode(), 1), done.err


async def test_a_relayed_route_uses_the_agents_own_forward_proxy_and_authorities(tls):  # noqa: F811
    async with serving(sending(whole(CHAT, 1)), tls[0]) as port, forward_proxy(port) as (address, asked), lab() as it:
        network = {"HTTPS_PROXY": address, "NODE_EXTRA_CA_CERTS": str(tls[1])}
        base = await relay(it, FAR["base_url"], network=network)
        assert ((await send(it, f"{base}/chat/completions"))[1], asked) == (whole(CHAT, 1), ["provider.test:443"])


async def test_a_ca_file_that_is_missing_is_named_and_stops_nothing(monkeypatch, tls, caplog):  # noqa: F811
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(tls[1].with_name("gone.pem")))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls[1]))
    async with serving(sending(whole(CHAT, 1)), tls[0]) as port:
        async with lab(entry={"base_url": f"https://127.0.0.1:{port}/v1"}) as it:
            assert (await it.call()).status == 200
    assert "gone.pem is ignored: No such file" in caplog.text


@pytest.mark.parametrize(
    ("scheme", "base_url", "status", "words"),
    [
        ("http", "https://provider.test/v1", 407, "wants a user and password"),
        ("http", "http://provider.test/v1", 407, "wants a user and password"),
        ("http", "https://provider.test/v1", 403, "refuses this host"),
        ("http", "https://provider.test/v1", 502, "could not connect"),
        ("socks5", "https://provider.test/v1", 403, "not allowed"),
        ("http", "https://provider.test/v1", None, "no connection through"),
        ("socks5", "https://provider.test/v1", None, "does not answer"),
    ],
)
async def test_a_forward_proxys_fault_names_it_but_not_its_password(monkeypatch, scheme, base_url, status, words):
    async with forward_proxy(status=status) as (address, _):
        address = address if status else f"127.0.0.1:{free_port()}"
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:a-made-up-password@{address}")
        async with lab(entry={"base_url": base_url}, budgets=QUICK) as it:
            message, story = (await it.call()).error["message"], await it.story()
    assert f"the forward proxy {address} (ALL_PROXY)" in message
    assert words in message
    assert "a-made-up-password" not in f"{message}{story}"
    assert status != 407 or "base_url" not in message


@pytest.mark.parametrize(
    ("listed", "exempt", "not_exempt"),
    [
        ("*.corp.test", "gw.corp.test", "notcorp.test"),
        ("a.test, .CORP.test", "corp.test", "corp.test.example"),
        ("a.test corp.test:443", "gw.corp.test", "gw.corp.test:8443"),
        ("10.0.0.0/8", "10.1.2.3:4000", "11.1.2.3"),
        ("[fd00::1],", "[fd00::1]", "[fd00::2]"),
    ],
)
def test_no_proxy_is_read_as_companies_write_it(listed, exempt, not_exempt):
    def is_direct(host, no_proxy):
        return path_to(URL(f"https://{host}"), {"HTTPS_PROXY": "hop.test", "NO_PROXY": no_proxy}).forward_proxy is None

    assert (is_direct(exempt, listed), is_direct(not_exempt, listed), is_direct(not_exempt, "*")) == (True, False, True)


async def test_calls_to_a_shared_proxy_go_through_the_forward_proxy(monkeypatch):
    async with lab() as it, forward_proxy(int(it.url.rpartition(":")[2])) as (address, asked):
        monkeypatch.setenv("HTTP_PROXY", address)
        request = RouteRequest(name="lab", mode="kept")
        assert await open_route("http://tideover.test", it.grant.token, request) == "http://tideover.test"
        assert await open_route(it.url, it.grant.token, request) == it.url  # loopback is always direct
    assert asked == ["http://tideover.test/lease/routes"]


async def test_a_company_ca_from_plain_openssl_is_accepted_though_python_is_strict(monkeypatch, tmp_path):
    """It has no key usage. Python 3.13 and later refuse that by default, and this test makes any Python do so."""

    def strict(*args, usual=ssl.create_default_context):
        context = usual(*args)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    for command in (
        f"req -x509 {key} -subj /CN=company -keyout ca.key -out ca.pem",
        f"req {key} -subj /CN=gateway -keyout key.pem -out request.pem",
        "x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 1 -extfile names -out certificate.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    monkeypatch.setattr(ssl, "create_default_context", strict)
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(tmp_path / "ca.pem"))
    async with serving(sending(whole(CHAT, 1)), server) as port:
        async with lab(entry={"base_url": f"https://127.0.0.1:{port}/v1"}) as it:
            assert (await it.call()).body == whole(CHAT, 1)
