"""One run: the task loop, the task boundary, evaluation and checkpoints."""
