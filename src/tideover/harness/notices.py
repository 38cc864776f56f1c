"""All that the harness ever says to the model."""

from tideover.budgets import format_duration

_WARNING = "[tideover] Time is nearly up"
_FINALE = "[tideover] The work must stop now"

TOOLS_OFF = "Tools are off: this run is over. Reply with your write-up, as text only."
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


def winds_down(text: str) -> bool:
    return text.startswith((_WARNING, _FINALE))
