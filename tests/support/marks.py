"""Which cases are left to ``make test-agents``, so that ``make test`` stays under ten minutes on a slow machine."""

import pytest

from tests.support.lab import CHAT, MESSAGES, RESPONSES


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.agents)


WIRES_AND_DELIVERIES = [
    (CHAT, "hold"),
    slow(CHAT, "live"),
    slow(RESPONSES, "hold"),
    slow(RESPONSES, "live"),
    slow(MESSAGES, "hold"),
    (MESSAGES, "live"),
]
