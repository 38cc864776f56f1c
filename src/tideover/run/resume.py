"""``tideover resume``: load a run's state, change what the user asks to change, and go on."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from tideover.agents.registry import agent_name
from tideover.config import load
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.leases import steering
from tideover.records import RunRecord
from tideover.run import notices
from tideover.run.agent_run import run_agent
from tideover.run.connection import ProxyConnection
from tideover.run.lifecycle import Run
from tideover.run.listener import ProgressListener
from tideover.run.spec import RunSpec, check_prompt
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store

_ADDED_TO = ("may_change", "allow_write")


@dataclass(frozen=True, kw_only=True)
class Amendments:
    """What is given anew. ``options`` replace fields of the spec, but add to its lists of paths."""

    instruction: str | None = None
    agent: str | None = None
    options: dict[str, object] = field(default_factory=dict)
    by_user: bool = True
    """If not, nobody can have lifted a usage limit, so the known ones stand."""

    def changed(self, spec: RunSpec) -> RunSpec:
        new = replace(spec, **self.options)
        lists = {name: list(dict.fromkeys(getattr(spec, name) + getattr(new, name))) for name in _ADDED_TO}
        return replace(new, **lists)

    def apply(self, store: Store) -> None:
        state, dialogue, queue = store.state, store.dialogue, store.state.queue
        state.renew(keep_limits=not self.by_user)
        spec = self.changed(store.spec)
        if spec.in_worktree != store.spec.in_worktree:
            raise TideoverError(f"--setup is for a worktree, and run {state.id} has none; run the command yourself")
        state.is_set_up &= spec.setup == store.spec.setup
        if spec.until != store.spec.until:
            state.check, state.checked_before = None, False
        if self.agent is not None and (name := agent_name(self.agent)) != state.agent:
            if name != spec.agents[0]:  # the model and the arguments were for the first agent
                spec = replace(spec, agent=name, model=None, provider=None, thinking=None, arguments=[])
            state.begin_session(name, "resumed with --agent")
        store.spec = spec

        if state.warned:  # the request for a write-up may be among the notices that were never delivered
            queue.undelivered = [notices.MORE_TIME, *(each for each in queue.undelivered if isinstance(each, int))]
        if self.instruction is not None:
            check_prompt(self.instruction)
            number = dialogue.add(self.instruction)
            if queue.begun:
                dialogue.begin(number)
                state.answered = False
            else:
                queue.waiting.insert(1, number)
        elif not state.answered and (go_on := state.go_on or (state.warned and notices.FROM_THERE)):
            dialogue.say(go_on)
        state.warned, state.go_on, state.denied_tools = False, None, []


async def resume(
    store: Store,
    amendments: Amendments,
    request: LeaseRequest,
    stop_signal: StopSignal,
    listener: ProgressListener,
    *,
    ends_at: float | None = None,
    arrive: Callable[[Run], Awaitable[None]] | None = None,
    connection: ProxyConnection | None = None,
    limits: Mapping[str, float] | None = None,
) -> RunRecord:
    spec, run_id = store.spec, store.state.id
    if not spec.prompts:
        raise TideoverError(f"run {run_id} was a command; only a `tideover run` can be resumed")
    if spec.provider is None:  # the first format kept a run's provider and model only in the ledger
        async with steering.connect(spec.proxy) as runs:
            earlier = (await runs.details(run_id)).run
        if spec.agent is None:
            amendments.options.update(provider=earlier.provider, model=earlier.model)
    gives_work = amendments.instruction is not None or "until" in amendments.options
    request = replace(request, resume=run_id, resume_completed=gives_work)
    config = load(replace(spec, **amendments.options).config)
    amend = amendments.apply
    return await run_agent(
        store,
        request,
        config,
        stop_signal,
        listener,
        ends_at=ends_at,
        amend=amend,
        arrive=arrive,
        connection=connection,
        limits=limits,
    )
