"""Training in threads with one CUDA stream each, since processes only time-slice a GPU."""

import threading
from pathlib import Path

from cilbench.execution.backends.in_process import InProcessWorker
from cilbench.execution.events import EventHandler
from cilbench.planning.jobs import Job
from cilbench.records.schema import Record
from cilbench.runtime.cuda_streams import make_run_stream, run_on_own_stream


class CudaStreamWorker(InProcessWorker):
    """Runs built-in strategies only, which have no class or module state for threads to share."""

    def start(self) -> None:
        self.stream = make_run_stream()

    def run(
        self, job: Job, checkpoint_path: Path, *, on_event: EventHandler, stop_event: threading.Event
    ) -> Record:
        with run_on_own_stream(self.stream):
            return super().run(job, checkpoint_path, on_event=on_event, stop_event=stop_event)
