"""Takes credentials out of what is kept. Some providers quote what they were sent, and a model can print anything."""

import re
from collections.abc import Sequence

_BLANK = "[redacted]"
_EXCERPT = 300
_SEARCHED = 20 * _EXCERPT  # so that a long token which starts inside the excerpt is still seen whole
# Keys that we did not send, or that the provider has partly masked: vendors' prefixes, bearer values and JWTs.
_LOOKS_SECRET = re.compile(
    r"\b(?:sk|gsk|xai|pplx|hf|ghp|gho|ghu)[-_][\w*.-]{8,}|\b(?:AIza|AKIA|ASIA|ya29\.|eyJ)[\w.-]{12,}"
    r"|(?<=[Bb]earer )[\w*.~+/=-]{16,}"
)
_CLAUDE_LOGIN = re.compile(rb"sk-ant-(?:oat|ort|api)\d\d-[\w-]{16,}")
"""A model can print one that tideover never read."""


def without(secrets: Sequence[bytes], data: bytes) -> bytes:
    for secret in secrets:
        data = data.replace(secret, _BLANK.encode())
    return _CLAUDE_LOGIN.sub(_BLANK.encode(), data)


def excerpt(words: str | None, secrets: Sequence[bytes]) -> str | None:
    """The start of a provider's words, on one line and safe to store."""
    text = without(secrets, (words or "").encode(errors="replace")).decode(errors="replace")
    text = _LOOKS_SECRET.sub(_BLANK, text[:_SEARCHED])
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())[:_EXCERPT] or None
