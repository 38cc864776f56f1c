"""A run from start to end, for any agent or command.

``run``, ``exec`` and ``tideover.proxy`` share one lifecycle, and differ only in the work that they do inside it::

    prepare ──────────▶ open the lease ──▶ work ──▶ close ─────────────────────────▶ report
    proxy, worktree,                                end every process, save the      last lines, --output,
    routes                                          files, book the ending           --on-end

Until the lease is open, a mistake or a signal leaves nothing behind. After that, the run is closed on every path:
by ``lifecycle`` when the work returns or raises, and by the ``standby`` process when tideover is killed.

The lease owns the deadline. ``tideover extend`` can move it, so nothing keeps a copy: all ask ``LeaseClient``.
Nothing that can hang is awaited without a bound, so a run is over within 5 s of its deadline or of a signal.

A deliberate stop is booked in the ledger before the agent is interrupted. The error that the interruption causes
can then never be taken for a provider's fault and retried.

``lifecycle``     the steps above, for a ``job``, through a ``link`` to a proxy.
``lease_client``  sends ``marks`` to the ledger, and brings back verdicts, extensions and stops.
``closing``       saves the work (``salvage``, ``worktree``) and books the ending.
``processes``     starts each command under a ``keeper``, which ends all that it leaves behind.
``command``       the work of ``exec``: wait for one command.
``run``           the work of ``run``: drive an agent, which it knows only through ``agents.protocol``.
``conductor``     the order of that work: prompts, the ``check`` of ``--until``, the warning and the write-up.
``recovery``      carries one prompt to its answer. After each error, ``judge`` decides what follows, without I/O.
"""
