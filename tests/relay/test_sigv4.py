"""The proxy signs each attempt for AWS. The keys are made up, and the scripted Bedrock checks every signature."""

import asyncio
import contextlib
import gzip
import hashlib
import json
import os
import subprocess
import sys

import pytest

from tests.relay.test_relayed import relay, send
from tests.support.lab import lab
from tests.support.machine import until
from tideover.errors import TideoverError
from tideover.faults import script
from tideover.faults import sigv4 as scripted
from tideover.faults.provider import ScriptedProvider
from tideover.providers import sigv4
from tideover.providers.routes import AwsKeys, SigV4

KEYS = ("AKIAMADEUPFORTESTS00", "made-up-secret-access-key", "made-up-session-token")
STALE = {
    "authorization": "AWS4-HMAC-SHA256 Credential=AKIAMADEUPFORTESTS00/signed-for-the-proxy",
    "x-amz-date": "20200101T000000Z",
    "x-amz-content-sha256": "0" * 64,
    "content-type": "application/json",
}
BODY = json.dumps({"model": "m", "stream": True, "anthropic_version": "bedrock-2023-05-31", "messages": []})
HERE = SigV4(region="us-east-1")


@pytest.fixture(autouse=True)
def credentials_file(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_CREDENTIAL_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


def profile(name, keys=KEYS):
    return "[{}]\naws_access_key_id = {}\naws_secret_access_key = {}\naws_session_token = {}\n".format(name, *keys)


@contextlib.asynccontextmanager
async def bedrock(terms, *faults):
    provider = ScriptedProvider(script.parse(*faults), aws_keys=scripted.AwsKeys(*KEYS))
    async with lab(budgets={"ladder": ["1ms"]}) as it, provider.listening() as port:
        base = await relay(it, f"http://127.0.0.1:{port}", name="bedrock", sigv4=terms)

        def call(path="/v1/messages", method="POST"):
            return send(it, base + path, method, STALE, BODY if method == "POST" else None)

        yield it, provider, call


@pytest.mark.parametrize("source", ["environment", "profile", "agent"])
async def test_each_attempt_is_signed_for_the_real_address(monkeypatch, credentials_file, source):
    terms = HERE
    if source == "environment":
        for name, value in zip(("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"), KEYS, strict=True):
            monkeypatch.setenv(f"AWS_{name}", value)
    else:
        credentials_file.write_text(profile("default", ("another", "account", "entirely")) + profile("work"))
        chosen = {"profile": "work"} if source == "profile" else {"keys": AwsKeys(*KEYS)}
        terms = SigV4(region="us-east-1", **chosen)
    async with bedrock(terms, "eof", "overload") as (it, provider, call):
        assert (await call())[0] == 200
        assert await it.causes() == ["truncated", "overloaded", None]
        assert (await call("/model/arn:aws:bedrock:us-east-1:1:profile%2Fus.m-v1%3A0/invoke"))[0] == 200
        assert (await call("/inference-profiles?type=SYSTEM_DEFINED&a=b%2Fc", "GET"))[0] == 200
        shown = str([await it.story(), terms])
    assert not any(secret in shown for secret in KEYS)
    assert provider.bad_signatures == []


async def test_credentials_that_are_renewed_on_disk_are_used_after_a_refusal(credentials_file):
    credentials_file.write_text(profile("default", (*KEYS[:2], "a-lapsed-token")))
    async with bedrock(HERE) as (_, _, call):
        assert (await call())[0] == 403
        credentials_file.write_text(profile("default"))
        assert (await call())[0] == 200


@pytest.mark.parametrize(
    ("terms", "words"),
    [(HERE, "no AWS credentials were found"), (SigV4(region="us-east-1", profile="gone"), "with the profile 'gone'")],
)
async def test_missing_credentials_are_named_and_nothing_is_sent(terms, words):
    async with bedrock(terms) as (_, provider, call):
        status, body, _ = await call()
    assert (status, provider.requests, provider.bad_signatures) == (400, [], [])
    assert words in json.loads(body)["error"]["message"]


async def test_a_credential_helper_that_hangs_holds_up_no_other_call(monkeypatch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (tmp_path / "aws").write_text(f"[default]\ncredential_process = cat {pipe}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    async with bedrock(HERE) as (it, _, call):
        waiting = asyncio.gather(*(call() for _ in range(40)))  # more than the event loop has threads
        await until(lambda: len(it.proxy.shared.calls) == 40)
        assert (await it.call(data=gzip.compress(b"{}"), headers={"content-encoding": "gzip"})).status == 200
        names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        await asyncio.to_thread(pipe.write_text, json.dumps({"Version": 1, **dict(zip(names, KEYS, strict=True))}))
        assert {status for status, *_ in await waiting} == {200}


async def test_without_the_extra_the_route_is_refused_with_the_way_to_get_it(monkeypatch):
    monkeypatch.setattr(sigv4, "available", lambda: False)
    with pytest.raises(TideoverError, match=r"install tideover again with \[aws\]"):
        async with bedrock(HERE):
            pass


def test_the_proxy_imports_botocore_and_socks_only_when_it_needs_them():
    code = "import sys, tideover.relay.server; print({'botocore', 'aiohttp_socks'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


async def test_a_profile_from_aws_login_signs(monkeypatch, tmp_path):
    session = "arn:aws:iam::000000000000:user/made-up"
    (tmp_path / "aws-config").write_text(f"[default]\nlogin_session = {session}\nregion = us-east-1\n")
    keys = dict(zip(("accessKeyId", "secretAccessKey", "sessionToken"), KEYS, strict=True))
    token = {"accessToken": {**keys, "accountId": "0" * 12, "expiresAt": "2999-01-01T00:00:00Z"}}
    token |= dict.fromkeys(("refreshToken", "dpopKey", "clientId"), "made-up")
    (tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(json.dumps(token))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")  # no refresh is due, and none could leave the machine
    async with bedrock(HERE) as (_, _, call):
        assert (await call())[0] == 200
