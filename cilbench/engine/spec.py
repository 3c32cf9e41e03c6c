"""The inputs of a run, apart from its data, seed and hardware."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cilbench.budgets.encodings import Encodings
from cilbench.budgets.memory_budget import MemoryBudget
from cilbench.data.stream import ScenarioName
from cilbench.registry import discovery
from cilbench.registry.options import configure_strategy_class
from cilbench.runtime.device import Hardware
from cilbench.training.context import RunContext, ScenarioInfo
from cilbench.training.recipes import Recipe
from cilbench.training.strategy import Strategy


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """One strategy at one budget. It can be sent to a worker process."""

    source: discovery.Origin
    """The name, class or file from which a worker loads the strategy."""
    strategy_name: str
    options: dict[str, Any]
    variant: str
    backbone: str
    encodings: Encodings
    recipe: Recipe
    memory_budget: MemoryBudget
    image_shape: tuple[int, int, int]
    """Channels, height and width."""
    image_counts: Sequence[Sequence[int]]
    """The number of training images of each class of each task."""
    trials: int = 0
    """The number of validation runs that chose the options, if they were tuned."""
    scenario_name: ScenarioName = "class-incremental"
    input_size: int | None = None
    """The side in pixels to which a timm backbone resizes images, or None for its own."""

    @property
    def class_count(self) -> int:
        """The number of distinct classes in the stream."""
        has_domains = self.scenario_name == "domain-incremental"
        return len(self.image_counts[0]) if has_domains else sum(map(len, self.image_counts))

    def load_strategy_class(self) -> type[Strategy]:
        """Return the strategy's class. For a user's file, this also installs its local imports."""
        [strategy_class] = (
            found for found in discovery.resolve(self.source) if found.name == self.strategy_name
        )
        return configure_strategy_class(strategy_class, self.options)

    def make_context(self, hardware: Hardware, pretrained_digest: str = "") -> RunContext:
        """Return the configuration that the run's tasks share on `hardware`."""
        scenario = ScenarioInfo(
            name=self.scenario_name,
            class_count=self.class_count,
            image_shape=self.image_shape,
            task_count=len(self.image_counts),
            image_count=sum(map(sum, self.image_counts)),
        )
        return RunContext(
            scenario=scenario,
            backbone=self.backbone,
            recipe=self.recipe,
            hardware=hardware,
            memory_budget=self.memory_budget,
            encodings=self.encodings,
            pretrained_digest=pretrained_digest,
            input_size=self.input_size,
        )
