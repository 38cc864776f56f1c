"""Tokens and cost as an agent reports them. On a direct route there is no other account."""

from msgspec import Struct
from msgspec.structs import astuple

from tideover.wires.payloads import obj


class Spend(Struct, frozen=True):
    """``input`` includes cache reads and writes."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cost_usd: float = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def __sub__(self, other: "Spend") -> "Spend":
        return Spend(*(mine - theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def at_least(self, other: "Spend") -> "Spend":
        return Spend(*map(max, astuple(self), astuple(other)))


def tokens(usage: object, *names: str) -> int:
    """The sum of those counts that ``usage`` has."""
    return sum(value for name in names if type(value := obj(usage).get(name)) is int and value > 0)


def positive(value: object) -> float:
    return value if isinstance(value, int | float) and value > 0 else 0
