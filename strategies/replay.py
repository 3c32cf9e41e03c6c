from typing import ClassVar

from cilbench.training.strategy import Rehearsal


class Replay(Rehearsal):
    """Cross-entropy on the new data and on exemplars selected by herding."""

    name = "replay"
    version = 1
    scenarios: ClassVar[tuple[str, ...]] = ("class-incremental", "domain-incremental", "online")
    first_task = "cross-entropy"
