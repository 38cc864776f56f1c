"""All that the harness ever says to the model."""

from tideover.agents.pi.transcript import Transcript, text_of
from tideover.budgets import format_duration

_WARNING = "[tideover] Time is nearly up"
_FINALE = "[tideover] The work must stop now"

TOOLS_OFF = "Tools are off: this run is over. Reply with your write-up, as text only."
GO_ON = "[tideover] Your last reply was empty or cut short. Go on with the task, in smaller steps if need be."
RESUMED = (
    "[tideover] You have been given more time, and your tools work again. "
    "Go on with the task from where you stopped. Check the state of anything that was cut short."
)


def warning(left: float) -> str:
    return (
        f"{_WARNING}: your tools stop in less than {format_duration(left)}. "
        "Start nothing long. Leave the files in a sound state, and give your answer."
    )


def finale(why: str) -> str:
    return (
        f"{_FINALE}: {why}. Tools are off, so do not call any. Write up for the user what you did, "
        "what state the work is in, and what is left to do."
    )


def to_resume(so_far: Transcript) -> str | None:
    """What a resumed session must be told. With nothing, it goes on in mid-turn."""
    if so_far.told[-1].startswith((_WARNING, _FINALE)):
        return RESUMED
    reason = so_far.last.get("stopReason")
    return GO_ON if reason == "length" or (reason == "stop" and not text_of(so_far.last).strip()) else None
