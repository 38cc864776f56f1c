"""Random nights against the run's machine alone, each checked against P19.

Each agent has passing troubles, and may have a lasting one. A lasting trouble strikes every launch from some moment on,
until the one remedy that cures it is tried. The check knows the cures, and nothing of the table.
"""

import random
from collections import Counter

from tests.run.conversation import CUT, DIED, EPOCH, TASK, Conversation, limit, refusal
from tideover.agents import events as agent
from tideover.budgets import DAY, HOUR, MINUTE
from tideover.run import commands, notices
from tideover.verdicts import Cause

STEPS = 12
MOST_CALLS = 150
"""For each agent: its work, its passing troubles, and every remedy of a lasting one."""
CURES = {
    "overflow": "fresh session",
    "refused session": "fresh session",
    "loop": "being told",
    "deaf loop": "fresh session",
    "idle": "fresh session",
    "hopeless loop": None,
    "picture in every session": None,
    "crashes": None,
    "login": None,
    "weekly limit": None,
    "paid usage": None,
    "limit": "a wait",
}


class Night:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        names = ["claude", "codex", "pi"][: chance.randint(1, 3)]
        self.run = Conversation(lease=DAY, fallback_agents=names[1:], until="make test", deltas=chance.random() < 0.5)
        self.lasting = {name: chance.choice([None, *CURES]) for name in names}
        self.drawn, self._strikes_at = dict(self.lasting), chance.randint(1, STEPS - 1)
        self.done, self.calls, self._struck, self._in_a_row = 0, Counter(), {}, 0

    def play(self):
        run = self.run
        while run.ending is None:
            match run.step:
                case commands.RunCheck():
                    run.check(self.done >= STEPS)
                case commands.Wait(seconds):
                    run.advance(seconds)
                case commands.Launch(name, session, text):
                    assert session is not None or text.startswith(TASK), "a new session was not given the task"
                    self.calls[name] += 1
                    assert self.calls[name] <= MOST_CALLS, "a remedy is tried for ever"
                    self._call(name, text)

    def _call(self, name, prompt):
        run, trouble = self.run, self.lasting[name] if self.done >= self._strikes_at else None
        if notices.TOOLS_OFF in [each.reason for each in run.done if isinstance(each, commands.TurnToolsOff)]:
            run.answer("My write-up.")
        elif trouble is not None and not self._is_cured(name, trouble, prompt):
            self._strike(name, trouble)
        elif self._in_a_row < 3 and self.chance.random() < 0.3:
            self._in_a_row += 1
            passing = self.chance.choice([CUT, DIED, refusal(Cause.OVERLOADED), limit(2 * MINUTE), "hang"])
            self._hang() if passing == "hang" else run.hear(passing)
        elif self.done < STEPS:
            self.done, self._in_a_row = self.done + 1, 0
            run.tool(f"step {self.done}", writes=True, seconds=self.chance.choice([0, 0, 9 * MINUTE]))
        else:
            run.answer()

    def _is_cured(self, name, trouble, prompt):
        run = self.run
        session, at = self._struck.setdefault(name, (len(run.state.sessions), run.time))
        cured = {
            "fresh session": len(run.state.sessions) > session,
            "being told": notices.LOOP in (*run.notices.values(), prompt),
            "a wait": run.time >= at + HOUR,
        }.get(CURES[trouble])
        if cured:
            self.lasting[name] = None
        return cured

    def _strike(self, name, trouble):
        run, since = self.run, self._struck[name][1]
        match trouble:
            case "loop" | "deaf loop" | "hopeless loop":
                run.tool("make", "error")
            case "idle":
                run.answer()
            case "picture in every session":
                run.tool("open picture") if not run.state.session_turns else run.hear(refusal())
            case "paid usage":
                assert name not in run.state.limits, "a paid call was made before the reset"
                step = run.step
                run.hear(agent.PaidUsageSeen(EPOCH + 7 * DAY))
                if run.step is step:
                    run.tool("ls")
            case "limit" | "weekly limit":
                run.hear(limit(since + HOUR - run.time if trouble == "limit" else 7 * DAY))
            case _:
                causes = {"overflow": Cause.CONTEXT_OVERFLOW, "login": Cause.UNAUTHORIZED}
                run.hear(DIED if trouble == "crashes" else refusal(causes.get(trouble, Cause.REJECTED)))

    def _hang(self):
        launches, step = len(self.run.launches), self.run.step
        while self.run.step is step and len(self.run.launches) == launches:
            self.run.advance(MINUTE / 4)


def p19_no_run_ends_early_with_a_remedy_untried(night):
    run = night.run
    # A new agent's first session is as fresh as can be, so a refusal there has no cure.
    first = next(iter(night.drawn))
    hopeless = {"overflow", "refused session"}
    can_finish = [
        name
        for name, trouble in night.drawn.items()
        if trouble is None or (CURES[trouble] and (name == first or trouble not in hopeless))
    ]
    if run.ending.outcome == "completed":
        assert night.done == STEPS
    else:
        assert not can_finish, f"it ended ({run.ending.error}) though {can_finish} could have finished"
        assert set(night.calls) == set(night.drawn), "an agent was never tried"


def play_nights(seeds):
    seen = Counter()
    for seed in seeds:
        night = Night(seed)
        try:
            night.play()
            p19_no_run_ends_early_with_a_remedy_untried(night)
        except Exception as error:
            error.add_note(f"seed {seed}: {night.drawn}")
            raise
        seen.update(["nights", night.run.ending.outcome, *filter(None, (night.drawn[name] for name in night.calls))])
    return seen
