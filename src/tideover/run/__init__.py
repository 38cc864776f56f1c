"""A run from start to end, for any agent or command.

::

    agent ──events──▶ ┐                                  ┌──▶ launch, tell, stop the agent
    proxy ─verdicts─▶ ├─▶ machine(RunState, event, now) ─┼──▶ run the check; take a checkpoint
    timers, user ───▶ ┘            │                     └──▶ finish
                                   ▼
                            state.json on disk

To follow a run, read these in order:

``spec``        what the user asked for.
``state``       where the run stands. ``resume``, a crash and a move to another machine all load it and go on.
``agent_run``   prepares the folder and the agents, opens the lease, and starts the driver.
``machine``     decides each step, with no I/O.
``supervisor``  its ear on the agent: finds hangs, loops, caps and limits in the one stream of ``agents.events``.
``remedies``    the table of what is done about each trouble.
``driver``      turns the world into events, and carries out the machine's commands.
``finish``      ends the processes, saves the work and books the ending: on every path, and again after a SIGKILL.

``exec`` and ``tideover.proxy`` share ``lifecycle`` and ``finish`` with it, and need no machine.

The lease owns the deadline. ``tideover extend`` can move it, so nothing keeps a copy: all ask ``lease_client``.
Nothing that can hang is awaited without a bound, so a run is over within 5 s of its deadline or of a signal.
A deliberate stop is booked in the ledger before the agent is interrupted. The error that the interruption causes
can then never be taken for a provider's fault and retried.
"""
