"""The settings of a run that stay constant from task to task."""

from dataclasses import dataclass

from cilbench.budgets.encodings import DEFAULT_ENCODINGS, Encodings
from cilbench.budgets.memory_budget import UNLIMITED_BUDGET, MemoryBudget
from cilbench.budgets.pretrained_weights import PretrainedWeights, open_weights
from cilbench.networks.backbones import Backbone, make_backbone
from cilbench.networks.timm_models import get_placeholder_weights, is_timm_name
from cilbench.runtime.device import Hardware
from cilbench.training.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class ScenarioInfo:
    """The size of the whole stream, which a strategy may know in advance."""

    image_shape: tuple[int, int, int]
    """Channels, height and width."""
    task_count: int = 1
    image_count: int = 0
    """Training images in all tasks."""
    class_count: int = 0
    """Classes in all tasks."""
    name: str = "class-incremental"
    """The value of the suite key `scenario`."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The configuration that every task of a run shares."""

    scenario: ScenarioInfo
    backbone: str
    recipe: Recipe
    hardware: Hardware
    memory_budget: MemoryBudget = UNLIMITED_BUDGET
    encodings: Encodings = DEFAULT_ENCODINGS
    pretrained_digest: str = ""
    """Identifies the cached weights that the first task's backbone starts from, if any."""
    input_size: int | None = None
    """The side in pixels to which a timm backbone resizes images. None selects the model's own."""
    is_dry_run: bool = False
    """Whether the tasks are noise, from which a plan learns the strategy's size."""

    @property
    def timm_weights(self) -> PretrainedWeights | None:
        """The checkpoint of a timm backbone, or None for another backbone. A dry run has placeholders."""
        if not is_timm_name(self.backbone):
            return None
        if self.is_dry_run:
            return get_placeholder_weights(self.backbone, self.input_size)
        if not self.pretrained_digest:
            raise ValueError(f"pretrained_digest is empty; expected that of the weights of {self.backbone}")
        return open_weights(self.pretrained_digest)

    def make_backbone(self) -> Backbone:
        """Return a new instance of the backbone on the CPU. A timm backbone has `timm_weights`."""
        return make_backbone(self.backbone, self.scenario.image_shape, self.input_size, self.timm_weights)
