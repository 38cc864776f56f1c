"""git, checkpoints and worktrees: the files of a run. Nothing here knows an agent or a lease.

A checkpoint is the state of the run's folder, byte for byte, in a git repository of its own outside that folder
(``store``). ``scan`` takes one. Each says who made the changes since the one before, and from that ``history`` tells
the agent's work from the user's edits and the check's litter. ``export`` turns the work into what git would commit,
``saving`` puts it on a ref or a branch, and ``undo`` takes it back. ``workspace`` is the one way in for a run.
"""
