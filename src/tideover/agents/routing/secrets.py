"""Finds the credentials in an agent's environment and settings, so that they can be blanked from its transcript."""

import os
import re
from collections.abc import Iterator

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SIGNS = {"key", "apikey", "token", "secret", "password", "authorization"}
_NOT_THE_VALUE = {"file", "path", "dir", "url", "id", "helper", "descriptor"}
# A shorter one is a local server's placeholder, such as lm-studio. Blanking it would mangle ordinary words.
_SHORTEST = 12
_REFERENCE = re.compile(r"[A-Z]+(_[A-Z0-9]+)+|[$!{].*")
"""A variable's name, or a way to fetch the value."""


def found_in(settings: object, name: str = "") -> Iterator[str]:
    """The texts at any depth whose names say that they are credentials."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from found_in(value, str(key))
    elif isinstance(settings, str) and name.endswith("_HEADERS"):
        yield from found_in(dict(re.findall(r"([\w-]+)\s*[:=]([^,\n]+)", settings)))
    elif isinstance(settings, str) and _names_a_credential(name):
        yield from plausible(settings)


def plausible(text: str) -> list[str]:
    """The credential without a scheme such as ``Bearer``, if the text can be one."""
    value = text.strip().rpartition(" ")[2]
    is_other = len(value) < _SHORTEST or _REFERENCE.fullmatch(text.strip()) or os.path.exists(value)  # noqa: PTH110
    return [] if is_other else [value]


def _names_a_credential(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    return name in ("access", "refresh") or (not _SIGNS.isdisjoint(words) and words[-1] not in _NOT_THE_VALUE)
