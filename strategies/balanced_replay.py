from cilbench.strategies.replay import Replay


class BalancedReplay(Replay):
    """Replay with logit adjustment (Menon et al., 2021), also known as balanced softmax."""

    name = "balanced-replay"
    version = 1
    scenarios = ("class-incremental", "domain-incremental")
    first_task = "cross-entropy"
    logit_adjustment: bool = True
