"""Reads a run that release 0.1 stored: a job file, and either ``session.json`` or pi's own session."""

from pathlib import Path

import msgspec

from tideover.agents.lines import records
from tideover.agents.spend import Spend
from tideover.errors import TideoverError
from tideover.records import Check, Session
from tideover.run import notices
from tideover.run.dialogue import Entry, Queue
from tideover.run.spec import RunSpec
from tideover.run.state import RunState
from tideover.wires.payloads import Json, load, obj, objects

_PI_SESSION = "session.jsonl"
_TIME_IS_UP = ("[tideover] Time is nearly up", "[tideover] The work must stop now")


class _Session(msgspec.Struct):
    id: str | None = None
    told: list[str] = []
    undelivered: list[str] = []
    turns: int = 0
    last_said: str | None = None
    answer: str | None = None
    """Set while the session ends on an answer."""
    cut_short: bool = False
    spend: Spend = Spend()


def read(folder: Path) -> tuple[RunSpec, RunState, list[Entry]]:
    """Raises ``OSError`` or ``ValueError`` for files that cannot be read."""
    if not (folder / "job.json").exists():
        raise TideoverError(f"no session of run {folder.name} is kept; only a `tideover run` can be resumed")
    job = obj(load((folder / "job.json").read_bytes()))
    # Its base was the commit for the patch, which the checkpoints now know.
    spec = msgspec.convert(job | {"arguments": job.get("pi_arguments", []), "base": None}, RunSpec)
    own = folder / "session.json"
    old = msgspec.json.decode(own.read_bytes(), type=_Session) if own.exists() else _of_pi(folder / _PI_SESSION)

    begun = 0
    for text in old.told:
        begun += spec.prompts[begun : begun + 1] == [text]
    latest = [begun - 1] if begun else []
    lost = [number for number in range(begun) if spec.prompts[number] in old.undelivered]
    waiting = list(range(begun, len(spec.prompts)))
    queue = Queue(waiting=waiting, begun=list(range(begun)), open=latest, undelivered=[*lost], unanswered=lost)
    warned = next((text for text in reversed(old.told) if text != notices.EMPTY), "").startswith(_TIME_IS_UP)
    poor = old.answer == "" or old.cut_short
    answered = bool(old.answer) and not (poor or warned)
    state = RunState(
        id=folder.name,
        agent=spec.agents[0],
        session=old.id,
        session_turns=old.turns,
        session_spend=old.spend,
        sessions=[Session(spec.agents[0], "start")],
        queue=queue,
        answered=answered or not begun,
        warned=warned,
        go_on=notices.GO_ON if poor and not warned else None,
        last_said=old.last_said,
        checked_before=bool(begun),
        check=(spec.until and Check(spec.until, False, msgspec.convert(job.get("check_rounds", 0), int))) or None,
    )
    return spec, state, [Entry(number, answer=old.answer) for number in latest if answered]


def move_session(folder: Path, pis_folder: Path) -> None:
    """pi may now write only to a folder of its own. A link leaves the old run whole until the new state is saved."""
    if (folder / _PI_SESSION).exists() and not (pis_folder / _PI_SESSION).exists():
        pis_folder.mkdir(parents=True, exist_ok=True)
        (pis_folder / _PI_SESSION).hardlink_to(folder / _PI_SESSION)


def _of_pi(file: Path) -> _Session:
    session = _Session(id=file.name if file.exists() else None)
    for entry in records(file.read_bytes()) if file.exists() else ():
        message = entry | {"role": "user"} if entry.get("type") == "custom_message" else obj(entry.get("message"))
        text, role, reason = _text_of(message), message.get("role"), message.get("stopReason")
        if role == "user" and text:
            session.told.append(text)
        if role == "assistant" and reason not in ("error", "aborted"):
            session.turns, session.last_said = session.turns + 1, text.strip() or session.last_said
        if role in ("assistant", "toolResult") or (role == "user" and text):
            session.answer, session.cut_short = (
                text.strip() if reason in ("stop", "length") else None,
                reason == "length",
            )
    return session


def _text_of(message: Json) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    return "\n".join(str(part.get("text")) for part in objects(content) if part.get("type") == "text")
