"""One turn of one task: an ordinary run, in the batch's process and under its lease. Then what its ending leads to."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import asdict, replace

from tideover.batch import branches, worktrees
from tideover.batch.state import BatchState
from tideover.errors import TideoverError
from tideover.lease_messages import LeaseRequest
from tideover.records import LOST, Ending, RunRecord, shortened
from tideover.run import moving
from tideover.run.agent_run import run_agent
from tideover.run.lifecycle import Run
from tideover.run.listener import ProgressListener
from tideover.run.output import Luggage
from tideover.run.resume import Amendments, resume
from tideover.run.spec import RunSpec
from tideover.run.state import Phase
from tideover.run.stop_signal import StopSignal
from tideover.run.store import Store
from tideover.verdicts import Outcome
from tideover.workspace.git import Git, GitError
from tideover.workspace.left_out import listed
from tideover.workspace.workspace import Workspace

_EARLIER_TOLD = 8
_ANSWER_TOLD = 200
_CAUGHT_UP = "[tideover] Other tasks were done meanwhile, and their work has been merged into your folder."
_GIVEN_ANEW = ("extra_usage", "allow_write", "output", "proxy", "config")


class Tasks:
    def __init__(self, batch: BatchState, parent: Run) -> None:
        self._batch, self._plan, self._parent = batch, batch.plan, parent
        self.git = Git(Path(batch.plan.spec.directory or ""))

    async def tip(self) -> str:
        """Where a task starts now."""
        return (self._plan.branch and await branches.tip_of(self.git, self._plan.branch)) or self._plan.base

    async def take_turn(
        self, number: int, seconds: float, stop_signal: StopSignal, listener: ProgressListener, amendments: Amendments
    ) -> RunRecord:
        """Raises what ``run_agent`` does, and ``GitError`` or ``OSError``."""
        plan, parent, task = self._plan, self._parent, self._batch.tasks[number]
        request = LeaseRequest(
            parent_key=parent.lease.grant.harness_key,
            title=plan.tasks[number].title,
            lease_seconds=seconds,
            delivery=plan.delivery,
            fallbacks=[] if _has_other_agent(plan.spec, plan.tasks[number].agent) else plan.fallbacks,
        )
        spec, limits, connection = spec_for(self._batch, number), parent.store.state.limits, parent.connection
        # What a cap leaves must go with the task's own output, for the next machine.
        capped = replace(request, max_turns=parent.request.max_turns, max_cost=parent.request.max_cost)
        own = capped if plan.only else request
        if task.run is not None:
            child = Store.load(task.run)
            await branches.unshelve(self.git, _branch_of(child), task.run)
            await worktrees.give_back(self._batch, child, _branch_of(child))
            self._batch.save_shared()
            said = [*self._batch.shared.told[task.heard :], *filter(None, [amendments.instruction])]
            options = {name: getattr(spec, name) for name in _GIVEN_ANEW}
            options |= {"until": child.spec.until, **amendments.options, "on_end": ""}  # `until` lets any run go on
            amendments = Amendments(instruction="\n\n".join(said) or None, agent=amendments.agent, options=options)
            go_on = partial(resume, child, amendments, own, arrive=partial(self._catch_up, number))
            return await go_on(stop_signal, listener, connection=connection, limits=limits)

        task.start = await self.tip()
        spec = replace(spec, base=task.start, prompts=[self._prompt(number), *spec.prompts])
        if plan.only and (luggage := _earlier_output(spec)) is not None:
            listener.warn(f"{spec.output} holds work on this task, so it goes on from there.")
            task.start, options = luggage.base_commit, asdict(spec) | {"base": luggage.base_commit}
            agent = None if luggage.state.agent in spec.agents else spec.agents[0]
            source, directory = Path(spec.output or ""), self.git.folder
            go_on = partial(moving.resume_from, source, directory, Amendments(agent=agent, options=options), request)
            return await go_on(stop_signal, listener, connection=connection, limits=limits)
        child = Store.new(spec)
        worktrees.give_spare(self._batch, child)
        self._batch.save_shared()
        return await run_agent(child, own, parent.config, stop_signal, listener, connection=connection, limits=limits)

    async def settle(self, number: int, note: Callable[[str], None]) -> Store:
        """Put the work of a task that has ended where it belongs. It can be repeated after a crash."""
        task, title = self._batch.tasks[number], self._plan.tasks[number].title
        assert task.run is not None
        child = Store.load(task.run)
        os.close(await child.lock(note))  # after a crash, its clean-up may be saving it
        child = Store.load(task.run)
        is_done = child.state.phase is Phase.DONE  # or else a power cut came before its files were committed
        ending, task.branch = (is_done and child.state.ending) or Ending.of(LOST), _branch_of(child)
        changes = []
        try:
            changes = await Workspace(child.place).changes()
            if is_done:
                await worktrees.take_back(self._batch, child)
                await self._place_work(number, child, ending, changed=bool(changes))
        except (GitError, OSError) as error:
            note(f"Task {number} stays on {task.branch}, since {error}.")
        task.outcome, task.did = ending.outcome, f"{title}: not done ({ending.outcome}), so its work is not here."
        if ending.outcome is Outcome.COMPLETED and task.branch in (None, self._plan.branch):
            said = shortened(" ".join(self._parent.blank(ending.answer or "").split()), _ANSWER_TOLD)
            files = listed([each.path for each in changes]) if changes else "nothing"
            task.did = f"{title}: done, and changed {files}. {said}"
        self._batch.save_shared()
        self._batch.save_task(number)
        return child

    async def _place_work(self, number: int, child: Store, ending: Ending, *, changed: bool) -> None:
        git, shared, task, own = self.git, self._plan.branch, self._batch.tasks[number], _branch_of(child)
        folder, tip = Path(child.place.worktree or ""), shared and await branches.tip_of(git, shared)
        head = await branches.tip_of(git, own)
        assert task.start is not None
        if head is not None and head != tip and await branches.differ(git, task.start, head):
            if ending.outcome is not Outcome.COMPLETED:
                return
            body = await git.text("show", "-s", "--no-show-signature", "--format=%b", head)
            if f"Work of tideover run {task.run}." not in body:  # the agent has committed by itself
                body = f"{self._parent.blank(ending.answer or '')}\n\nWork of tideover run {task.run}.".strip()
            head = await branches.squash(git, own, task.start, self._plan.tasks[number].title, body.strip())
            if shared is not None:
                if task.start != (tip or self._plan.base):
                    raise GitError(f"it does not merge cleanly with {shared}")
                await branches.advance(git, shared, tip or None, head)
            task.start = head
        is_saved = ending.outcome is Outcome.COMPLETED or str(folder) in self._batch.shared.spare
        if is_saved and not (changed and shared is None):
            await branches.shelve(git, folder, own, child.state.id)
            task.branch = shared if changed else None

    async def _catch_up(self, number: int, run: Run) -> None:
        """Merge in what the batch's branch has gained, so that the task's check is of the two together."""
        task, tip = self._batch.tasks[number], await self.tip()
        if self._plan.branch is not None and tip != task.start and await branches.merge_into(run.workspace.top, tip):
            await run.workspace.checkpoint("other tasks merged", by="user")
            task.start = tip
            self._batch.save_task(number)
            run.store.dialogue.say(_CAUGHT_UP)

    def _prompt(self, number: int) -> str:
        plan, told = self._plan, self._batch.shared.told
        parts = [plan.preamble, plan.tasks[number].prompt]
        if told:
            parts += ["[tideover] Since the batch began, the user has said this to all its tasks:", *told]
        earlier = [f"- {task.did}" for task in self._batch.tasks.values() if task.did]
        if plan.branch is None and not plan.only and len(plan.tasks) > 1:
            parts.append("[tideover] This is one task of a batch. The others are done apart, in other folders.")
        elif earlier:
            which = f"The last {_EARLIER_TOLD} tasks" if len(earlier) > _EARLIER_TOLD else "The tasks"
            about = f"[tideover] This is one task of a batch. Do only this one. {which} before it:"
            parts.append("\n".join([about, *earlier[-_EARLIER_TOLD:]]))
        return "\n\n".join(filter(None, parts))


def spec_for(batch: BatchState, number: int) -> RunSpec:
    """A task's options, without its own prompt and its base."""
    plan, task = batch.plan, batch.plan.tasks[number]
    spec, until = plan.spec, task.until or plan.spec.until
    if _has_other_agent(spec, task.agent):  # the model and the arguments are for the batch's own agent
        spec = replace(spec, agent=task.agent, model=None, provider=None, thinking=None, arguments=[])
    branch = None if plan.branch or not spec.branch else spec.branch if plan.only else f"{spec.branch}-{number}"
    return replace(
        spec,
        worktree=True,
        branch=branch,
        until=until,
        may_change=spec.may_change if until else [],
        output=spec.output if plan.only else spec.output and str(Path(spec.output, f"task-{number}")),
        on_end="",
    )


def _has_other_agent(spec: RunSpec, agent: str | None) -> bool:
    return agent not in (None, spec.agents[0])


def _branch_of(child: Store) -> str:
    return Workspace(child.place).branch or ""


def _earlier_output(spec: RunSpec) -> Luggage | None:
    """What a pod that was evicted has left of this very task."""
    with contextlib.suppress(TideoverError):
        if spec.output and (luggage := moving.read(Path(spec.output))).spec.prompts == spec.prompts:
            return luggage
    return None
