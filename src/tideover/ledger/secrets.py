"""Lease tokens and harness keys. The ledger keeps only their hashes."""

import hashlib
import json
import re
import secrets
from typing import TypeVar

import msgspec

S = TypeVar("S", bound=msgspec.Struct)
_SECRET = re.compile("tdv_[0-9a-f]{48}")
# A model can print a Claude login or key that tideover never read.
_BLANKED = re.compile(rf"{_SECRET.pattern}|sk-ant-(?:oat|ort|api)\d\d-[\w-]{{16,}}", re.ASCII)


def mint() -> str:
    return f"tdv_{secrets.token_hex(24)}"


def is_ours(text: str) -> bool:
    return _SECRET.fullmatch(text) is not None


def digest(secret: str) -> str:
    """A plain hash is enough, since the secret is 192 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def storable(text: str, keys: list[str]) -> str:
    """``text`` without tokens, Claude logins or ``keys``, and without the characters that a database refuses."""
    for key in keys:
        text = text.replace(key, "[redacted]")
    return _BLANKED.sub("[redacted]", text).replace("\0", "\N{REPLACEMENT CHARACTER}").encode(errors="replace").decode()


def storable_struct(struct: S, keys: list[str]) -> S:
    """A copy without tokens or ``keys`` in any of its text, for a JSON column."""
    text = json.dumps(msgspec.to_builtins(struct), ensure_ascii=False)
    return msgspec.json.decode(storable(text, keys), type=type(struct))
