"""A list of tasks under one deadline: a run whose work is to start one child run for each task.

``task_file``  reads the tasks.
``state``      what was asked for, and where each task stands, on disk.
``schedule``   decides which task is next and for how long, with no I/O.
``start``      begins a batch, or resumes it or one of its tasks.
``driver``     starts the tasks' runs, and passes the user's orders on to them.
``tasks``      one turn of one task, and what follows from its ending.
``branches``   makes one commit of a task, and adds it to the batch's branch.
``worktrees``  hands a worktree from task to task.
"""
