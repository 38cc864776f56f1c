"""``resume --from``: goes on with a run from its ``--output`` folder, on another machine.

The folder is data. It chooses no address, config file or place to write, and its commands are shown before they run.
"""

import re
import shlex
import shutil
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tideover.agents import travel
from tideover.agents.registry import agent_name
from tideover.config import load
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.leases import steering
from tideover.records import RunRecord, is_run_id
from tideover.run import folders, lineup, notices, output
from tideover.run.agent_run import run_agent
from tideover.run.connection import ProxyConnection
from tideover.run.lifecycle import Run
from tideover.run.listener import ProgressListener
from tideover.run.output import Luggage
from tideover.run.resume import Amendments
from tideover.run.spec import RunSpec
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store, parse
from tideover.verdicts import Outcome
from tideover.workspace.git import Git

Number = TypeVar("Number", int, float)
# An agent's other arguments can name an address or a file. These only say what its tools may do.
_PERMISSION_OPTIONS = {
    *("--permission-mode", "--allowedTools", "--allowed-tools", "--disallowedTools", "--disallowed-tools", "--tools"),
    *("--approval-mode", "--sandbox", "-s", "--no-auto", "--no-tools"),
}


def read(source: Path) -> Luggage:
    file = source / output.RESUME / output.STATE
    try:
        luggage = parse(_contents(file), Luggage)
        msgspec.json.encode((luggage.spec.prompts, luggage.log, luggage.state.queue))  # half a character raises
    except (ValueError, RecursionError) as error:
        raise TideoverError(f"{file} is damaged, or from a newer tideover: {error}") from None
    queue, numbers = luggage.state.queue, {entry.number for entry in luggage.log if entry.prompt is not None}
    named = {*queue.waiting, *queue.told, *queue.begun, *queue.open, *queue.unanswered, *queue.undelivered}
    if (
        not is_run_id(luggage.state.id)
        or not luggage.spec.prompts
        or not re.fullmatch("[0-9a-f]*", luggage.base_commit or "")
        or 0 not in (queue.begun if luggage.state.hand_off else (*queue.begun, *queue.waiting))
        or {n for n in named if isinstance(n, int)} - numbers
    ):
        raise TideoverError(f"{file} is damaged; go on from an earlier copy, or start a new run")
    return luggage


def _contents(file: Path) -> bytes:
    """A pipe or a device would never end."""
    try:
        if stat.S_ISREG(file.stat().st_mode):
            return file.read_bytes()
        problem = "it is not a file"
    except OSError as error:
        problem = str(error.strerror)
    raise TideoverError(f"cannot read {file}: {problem}; --from takes the --output folder of a run")


async def resume_from(
    source: Path,
    directory: Path,
    amendments: Amendments,
    request: LeaseRequest,
    stop_signal: StopSignal,
    listener: ProgressListener,
    *,
    ends_at: float | None = None,
    connection: ProxyConnection | None = None,
    limits: Mapping[str, float] | None = None,
) -> RunRecord:
    luggage = read(source)
    state, old, ending = luggage.state, luggage.spec, luggage.state.ending
    if ending and ending.outcome is Outcome.COMPLETED and not (amendments.instruction or "until" in amendments.options):
        raise TideoverError(f"run {state.id} completed, so there is nothing to resume; give it a new instruction")
    arguments, dropped = _permissions_among(old.arguments)
    spec = RunSpec(
        directory=str(directory),
        worktree=old.in_worktree,
        base=luggage.base_commit if old.in_worktree else None,
        branch=old.branch,
        output=str(source),
        prompts=old.prompts,
        agent=old.agent and agent_name(old.agent),
        model=old.model,
        provider=old.provider,
        thinking=old.thinking,
        arguments=arguments,
        fallback_agents=list(map(agent_name, old.fallback_agents)),
        setup=old.setup,
        until=old.until,
        may_change=old.may_change,
    )
    if state.agent not in spec.agents:
        raise TideoverError(f"{source} is damaged: its agent is none of the run's")
    if luggage.base_commit and directory.is_dir():
        await _compare_base(luggage.base_commit, directory, spec.in_worktree, listener)
    run_id = state.id if await _is_free(state.id) else Store.new(spec).state.id
    state = replace(state, id=run_id, place=None, scratch=None, is_set_up=False)
    store = Store(spec, state, luggage.log)
    state.queue.heard, store.dialogue.unsaved = 0, luggage.log
    amendments.apply(store)
    for name, command in (("set-up", store.spec.setup), ("check", store.spec.until)):
        if command is not None:
            listener.warn(f"The {name} of this run, which will be run here: {command}")
    if arguments:
        listener.warn(f"The agent's arguments, which will be used here: {shlex.join(arguments)}")
    if dropped:
        listener.warn(f"warning: these arguments of the agent's are not taken from {source}: {' '.join(dropped)}")

    async def arrive(run: Run) -> None:
        await _bring_files(run, source)
        await _bring_session(run, source)

    request = replace(
        request,
        lease_seconds=request.lease_seconds or luggage.lease_seconds,
        max_turns=_cap(request.max_turns, luggage.turns_left),
        max_cost=_cap(request.max_cost, luggage.cost_left),
    )
    config = load(store.spec.config)
    return await run_agent(
        store,
        request,
        config,
        stop_signal,
        listener,
        ends_at=ends_at,
        arrive=arrive,
        connection=connection,
        limits=limits,
    )


async def _compare_base(base: str, directory: Path, in_worktree: bool, listener: ProgressListener) -> None:
    """The patch holds only what came after the commit that the run began at."""
    git = Git(directory)
    if in_worktree and await git.commit_of(base) is None:
        raise TideoverError(
            f"the run began at commit {base}, which {directory} does not have. Give a clone of its repository with -C; "
            "if this is one, push that commit from the first machine, and fetch it"
        )
    if not in_worktree and await git.commit_of("HEAD") != base:
        listener.warn(f"warning: the run began at commit {base}, which is not the one checked out in {directory}.")


async def _bring_files(run: Run, source: Path) -> None:
    async def addresses() -> list[object]:
        plans = [await lineup.plan_for(run, name, is_new=False) for name in run.store.spec.agents]
        return [(each.request.name, each.request.base_url) for plan in plans for each in plan.destinations]

    before = await addresses()
    await run.workspace.apply(_contents(source / output.PATCH))
    run.has_foreign_files = True
    if await addresses() != before:
        raise TideoverError(f"the patch in {source} changes where the agent's calls go; read it, and take that out")


async def _bring_session(run: Run, source: Path) -> None:
    store, state, transcript = run.store, run.store.state, source / output.TRANSCRIPT
    if transcript.is_file() and not transcript.is_symlink():
        shutil.copyfile(transcript, store.transcript)
    if state.session is not None:
        (folder := store.agents_folder(state.agent)).mkdir(mode=0o700, parents=True, exist_ok=True)
        state.session = await travel.unpack(state.agent, source / output.RESUME, folder=folder, directory=run.directory)
    if state.session is not None:
        store.dialogue.say(notices.MOVED)
    elif state.queue.begun and state.hand_off is None:
        state.begin_session(state.agent, "the run moved to another machine, without its session")


async def _is_free(run_id: str) -> bool:
    """Whether no run here has that id, as one does that comes back to where it began."""
    async with steering.connect(None) as runs:
        try:
            await runs.details(run_id)
        except TideoverError:
            return not folders.folder_of(run_id).exists()
    return False


def _permissions_among(arguments: list[str]) -> tuple[list[str], list[str]]:
    kept: list[str] = []
    others: list[str] = []
    into = others
    for word in arguments:
        if word.startswith("-"):
            into = kept if word.partition("=")[0] in _PERMISSION_OPTIONS else others
        into.append(word)
    return kept, others


def _cap(given: Number | None, left: Number | None) -> Number | None:
    if given is None and left is not None and left <= 0:
        raise TideoverError("that run reached its cap; give it a new --max-turns or --max-cost")
    return left if given is None else given
