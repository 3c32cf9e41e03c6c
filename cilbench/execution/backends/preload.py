"""Imported once by the fork server, so that no worker process imports torch or Avalanche again."""

import atexit
import importlib
import os
import sys

from cilbench.quiet import import_avalanche

# The effect of `runtime.threads.limit_spin_wait`, without its idle threads in every worker.
if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "100")
importlib.import_module("cilbench.execution.backends.processes")
import_avalanche()
# The server has nothing to flush, and tearing down torch would hold the command's output open for a second.
atexit.register(os._exit, 0)
