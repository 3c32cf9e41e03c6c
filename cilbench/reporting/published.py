"""The published results on the budget ladders: Zhou et al., ICLR 2023, and their survey (arXiv 2302.03648).

They are single runs. CIFAR-100 at the largest budget is from the survey's Table 3. The rest is read from its
plot, to about 0.3 points.
"""

from dataclasses import dataclass

from cilbench.budgets.ladders import LADDERS
from cilbench.records.schema import Protocol, Record
from cilbench.records.versions import RECIPE_VERSIONS
from cilbench.reporting.protocols import find_differing_keys

NOTE = (
    "Published figures are single runs on {} by Zhou et al. (2023), most of them read from a plot to about "
    "0.3 points."
)


@dataclass(frozen=True, kw_only=True)
class PublishedResults:
    """The published accuracies of one protocol.

    Attributes:
        title: The data set's name in the paper.
        protocol: The protocol of the built-in suite that reproduces it. An empty `data_digest` matches any
            data, since copies of the data set differ.
        budgets: The ladder, in bytes.
        backbone: The backbone of the strategies that do not expand.
        expanding_backbones: The backbone of `der` and `memo` at each budget.
        options: The options of the strategies that do not run with their defaults.
        average_accuracy: Each strategy's percentage at each budget.
        last_accuracy: Likewise.
    """

    title: str
    protocol: Protocol
    budgets: tuple[int, ...]
    backbone: str
    expanding_backbones: tuple[str, ...]
    options: dict[str, dict[str, bool]]
    average_accuracy: dict[str, tuple[float, ...]]
    last_accuracy: dict[str, tuple[float, ...]]

    def get_curve(self, strategy: str, metric: str) -> dict[int, float]:
        """Return `metric` of `strategy` by budget. It is empty if the paper does not have the strategy."""
        return dict(zip(self.budgets, getattr(self, metric).get(strategy, ()), strict=False))

    def get_value(self, record: Record, metric: str) -> float | None:
        """Return the published `metric` of the configuration of `record`, or None if it is another one."""
        budget = record.budget_bytes or 0
        backbones = dict(zip(self.budgets, self.expanding_backbones, strict=True))
        backbone = backbones.get(budget) if record.strategy in ("der", "memo") else self.backbone
        expected = backbone, self.options.get(record.strategy, {}), ""
        if (record.backbone, record.options, record.pretrained) != expected:
            return None
        return self.get_curve(record.strategy, metric).get(budget)


def _make_protocol(**settings: object) -> Protocol:
    common = {
        "class_order": 1993,
        "validation": 0,
        "accounting": "paper",
        "recipe": "paper",
        "precision": "fp32",
        "exemplars": "raw",
        "weights": "fp32",
        "trainer_version": RECIPE_VERSIONS["paper"],
    }
    return Protocol.model_validate(common | settings)


CIFAR100 = PublishedResults(
    title="CIFAR-100",
    protocol=_make_protocol(
        data="cifar100",
        data_digest="5e4b615457e88b89",
        image_shape=(3, 32, 32),
        tasks=[10] * 10,
        overrides={},
    ),
    budgets=LADDERS["cifar100"],
    backbone="resnet32",
    expanding_backbones=("convnet2", "resnet14", "resnet20", "resnet26", "resnet32"),
    options={},
    average_accuracy={
        "replay": (58.5, 64.7, 67.1, 68.9, 69.97),
        "icarl": (63.5, 67.3, 68.5, 69.9, 70.94),
        "der": (53.8, 68.5, 70.5, 71.0, 71.47),
        "memo": (54.8, 69.1, 70.3, 71.6, 72.37),
        "wa": (65.4, 67.6, 68.0, 69.3, 69.55),
        "bic": (62.4, 65.9, 68.3, 69.9, 70.69),
        "podnet": (55.2, 58.4, 60.2, 61.0, 60.80),
        "foster": (66.5, 68.8, 70.3, 71.9, 72.28),
    },
    last_accuracy={
        "replay": (41.3, 48.9, 51.5, 54.4, 55.61),
        "icarl": (48.5, 53.1, 54.8, 57.3, 58.52),
        "der": (40.7, 57.2, 59.7, 60.3, 60.26),
        "memo": (40.9, 56.9, 59.5, 61.8, 61.98),
        "wa": (51.8, 55.2, 56.6, 58.1, 59.26),
        "bic": (40.6, 50.3, 52.7, 57.9, 59.60),
        "podnet": (36.9, 41.7, 44.1, 45.4, 45.38),
        "foster": (53.3, 56.2, 56.8, 59.0, 59.39),
    },
)
IMAGENET100 = PublishedResults(
    title="ImageNet-100",
    protocol=_make_protocol(
        data="imagenet100",
        data_digest="",
        image_shape=(3, 224, 224),
        tasks=[50] + [5] * 10,
        overrides={"augmentation": ["resized-crop", "flip"]},
    ),
    budgets=LADDERS["imagenet100"],
    backbone="resnet18",
    expanding_backbones=("convnet4", "resnet10", "resnet18", "resnet26-bottleneck", "resnet34", "resnet50"),
    options={"memo": {"freeze_shallow": True}},
    average_accuracy={
        "replay": (45.2, 52.1, 61.0, 59.8, 65.9, 66.6),
        "icarl": (54.2, 61.5, 65.9, 64.7, 68.6, 70.0),
        "der": (63.5, 74.0, 76.4, 73.8, 76.6, 75.4),
        "memo": (64.6, 74.9, 77.3, 75.2, 79.3, 77.4),
        "wa": (64.3, 68.1, 70.7, 72.1, 73.5, 74.0),
        "bic": (46.8, 53.3, 63.3, 68.2, 71.6, 71.9),
        "podnet": (71.1, 73.2, 74.9, 75.0, 75.8, 76.1),
        "foster": (64.2, 64.9, 67.0, 68.5, 71.3, 72.1),
    },
    last_accuracy={
        "replay": (35.6, 43.0, 51.3, 51.9, 57.1, 58.9),
        "icarl": (44.8, 51.4, 57.3, 56.4, 61.9, 62.7),
        "der": (56.2, 67.4, 70.3, 67.4, 70.7, 68.6),
        "memo": (57.7, 68.6, 71.6, 68.3, 73.7, 71.7),
        "wa": (52.0, 57.8, 61.7, 63.1, 67.0, 67.2),
        "bic": (29.4, 37.4, 50.1, 56.0, 63.9, 61.8),
        "podnet": (60.8, 64.4, 66.5, 66.9, 68.9, 69.1),
        "foster": (56.6, 56.6, 58.9, 60.9, 64.2, 65.0),
    },
)
PUBLISHED_SUITES = {"cifar100-paper": CIFAR100, "imagenet100-paper": IMAGENET100}


def find_published_results(protocol: Protocol) -> PublishedResults | None:
    """Return the results that were published for exactly `protocol`, at any version of our recipe."""
    for results in PUBLISHED_SUITES.values():
        ignored_keys = {"recipe_version"} if results.protocol.data_digest else {"recipe_version", "data"}
        if ignored_keys.issuperset(find_differing_keys(protocol, results.protocol)):
            return results
    return None
