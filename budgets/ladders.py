"""The budgets of Zhou et al., "A Model or 603 Exemplars" (ICLR 2023), in exact bytes.

Each budget is the size of a reference model plus 2,000 raw images. The paper states rounded MiB values,
which do not reproduce its exemplar counts.
"""

LADDERS = {
    "cifar100": (7_998_016, 13_018_240, 16_906_880, 20_795_520, 24_684_160),
    "imagenet100": (345_762_048, 516_910_848, 792_822_528, 914_687_744, 1_237_581_568, 1_335_409_408),
}
LADDER_LABELS = {
    "cifar100": ("7.6MiB", "12.4MiB", "16.0MiB", "19.8MiB", "23.5MiB"),
    "imagenet100": ("329MiB", "493MiB", "755MiB", "872MiB", "1180MiB", "1273MiB"),
}
"""The paper's name for each budget of `LADDERS`."""
