"""A list of tasks under one deadline: a run whose work is to start one child run for each task."""
