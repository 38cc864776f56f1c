"""git, checkpoints and worktrees: the files of a run. Nothing here knows an agent or a lease."""
