"""Lease tokens and harness keys. The ledger keeps only their hashes."""

import hashlib
import json
import re
import secrets
from typing import TypeVar

import msgspec

from tideover.providers import redaction

S = TypeVar("S", bound=msgspec.Struct)
_SECRET = re.compile("tdv_[0-9a-f]{48}")


def mint() -> str:
    return f"tdv_{secrets.token_hex(24)}"


def is_ours(text: str) -> bool:
    return _SECRET.fullmatch(text) is not None


def digest(secret: str) -> str:
    """A plain hash is enough, since the secret is 192 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def storable(text: str, keys: list[str]) -> str:
    """``text`` without tokens, Claude logins or ``keys``, and without the characters that a database refuses."""
    blanked = redaction.without([key.encode(errors="replace") for key in keys], text.encode(errors="replace"))
    return _SECRET.sub("[redacted]", blanked.decode()).replace("\0", "\N{REPLACEMENT CHARACTER}")


def storable_struct(struct: S, keys: list[str]) -> S:
    """A copy without tokens or ``keys`` in any of its text, for a JSON column."""
    text = json.dumps(msgspec.to_builtins(struct), ensure_ascii=False)
    return msgspec.json.decode(storable(text, keys), type=type(struct))
