"""The golden cases: short runs on digits that use the public API only.

Rounding differs between CPUs. Training amplifies the differences, and a near tie in herding turns them into
other exemplars. Cases therefore have few steps and images, and seeds without such ties. Check that a new case
also passes with `ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_CBWR=COMPATIBLE`.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Case:
    """One run. `options` are the strategy's, and `settings` override the keys of suite.toml."""

    strategy: str
    budget: str
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    is_pretrained: bool = False
    """Whether the backbone is the tiny transformer of the tests, whose weights are not billed."""


BUDGETS = {
    "auto": "12KiB",
    "balanced-replay": "12KiB",
    "bic": "12KiB",
    "dark-replay": "12KiB",
    "der": "26KiB",
    "der-pruned": "16KiB",
    "er-ace": "12KiB",
    "ewc": "32KiB",
    "feature-replay": "12KiB",
    "fecam": "12KiB",
    "fetril": "12KiB",
    "finetune": "12KiB",
    "foster": "12KiB",
    "gdumb": "12KiB",
    "icarl": "12KiB",
    "joint": "12KiB",
    "latent-replay": "16KiB",
    "lwf": "12KiB",
    "memo": "20KiB",
    "parallel-streams": "32KiB",
    "pnc": "16KiB",
    "podnet": "16KiB",
    "ranpac": "12KiB",
    "replay": "12KiB",
    "routed": "20KiB",
    "routed-ensemble": "14KiB",
    "routed-head": "12KiB",
    "simplecil": "12KiB",
    "slda": "12KiB",
    "wa": "12KiB",
}
# The size of an encoded exemplar depends on Pillow's version, so cases with a codec keep every image.
UNLIMITED_BUDGET = "1MiB"
TRANSFORMER_BUDGETS = {
    "aper": "64KiB",
    "coda-prompt": "96KiB",
    "dualprompt": "48KiB",
    "ease": "96KiB",
    "l2p": "32KiB",
    "slca": "1200KiB",
}
ROTATIONS = {"scenario": "domain-incremental", "rotations": [0, 90], "class_order": [3, 5, 7], "tasks": None}
PAPER = {"recipe": "paper", "accounting": "paper"}

CASES = {name: Case(strategy=name, budget=budget) for name, budget in BUDGETS.items()} | {
    "auto": Case(strategy="auto", budget=BUDGETS["auto"], settings={"exemplars": "raw"}),
    # With this seed, the candidate block is accepted in the first task.
    "auto-growth": Case(
        strategy="auto",
        budget=UNLIMITED_BUDGET,
        settings={"backbone": "small2", "seed": 8, "validation": 0.0},
    ),
    # L-BFGS converges within its iteration limit under this penalty, so CPUs agree on the logits.
    "feature-replay": Case(
        strategy="feature-replay", budget=BUDGETS["feature-replay"], options={"penalty": 3000.0}
    ),
    "routed-head": Case(strategy="routed-head", budget=BUDGETS["routed-head"], settings={"seed": 4}),
    "routed-pooled": Case(strategy="routed", budget="20KiB", options={"router": "pooled"}),
    "exits-plain": Case(strategy="replay", budget="14KiB", options={"exits": "plain"}),
    **{
        f"exits-{fusion}": Case(
            strategy="replay",
            budget="16KiB",
            options={"exits": "imitation", "exit_fusion": fusion},
            settings={"seed": seed},
        )
        for fusion, seed in {"average": 6, "concatenation": 6, "attention": 1, "sequential": 6}.items()
    },
    "exits-memo": Case(strategy="memo", budget="22KiB", options={"exits": "plain", "exit_freezing": True}),
    "exemplars-png": Case(strategy="replay", budget=UNLIMITED_BUDGET, settings={"exemplars": "png"}),
    "exemplars-jpeg": Case(strategy="replay", budget=UNLIMITED_BUDGET, settings={"exemplars": "jpeg"}),
    # Rounding to fp16 amplifies differences between CPUs, and gdumb never resumes from rounded weights.
    "weights-fp16": Case(strategy="gdumb", budget="8KiB", settings={"weights": "fp16"}),
    "weights-int8": Case(strategy="replay", budget="6KiB", settings={"weights": "int8"}),
    "backbone-parnet": Case(strategy="finetune", budget="32KiB", settings={"backbone": "parnet2"}),
    "backbone-grouped": Case(strategy="replay", budget="8KiB", settings={"backbone": "small2-g2", "seed": 4}),
    **{
        name: Case(
            strategy=name,
            budget=budget,
            options={"alignment_samples": 8} if name == "slca" else {},
            settings={"learning_rate": 0.01},
            is_pretrained=True,
        )
        for name, budget in TRANSFORMER_BUDGETS.items()
    },
    "fecam-low-rank": Case(strategy="fecam", budget="8KiB", is_pretrained=True),
    "ranpac-adapters": Case(
        strategy="ranpac",
        budget="24KiB",
        options={"adapter_rank": 2},
        settings={"learning_rate": 0.01},
        is_pretrained=True,
    ),
    "feature-replay-ridge": Case(
        strategy="feature-replay",
        budget="16KiB",
        options={"classifier": "ridge", "width": 50, "encoding": "fp16"},
        is_pretrained=True,
    ),
    "feature-replay-pq": Case(
        strategy="feature-replay",
        budget="40KiB",
        options={"classifier": "ridge", "width": 50, "encoding": "pq", "code_bytes": 4},
        is_pretrained=True,
    ),
    "online-replay": Case(
        strategy="replay", budget="12KiB", settings={"scenario": "online", "tasks": [2, 2]}
    ),
    "domains-replay": Case(strategy="replay", budget="12KiB", settings=ROTATIONS),
    "long-tail-replay": Case(strategy="replay", budget="9KiB", settings={"imbalance_ratio": 4}),
    "paper-replay": Case(strategy="replay", budget="9KiB", settings=PAPER),
    "paper-icarl": Case(strategy="icarl", budget="9KiB", settings=PAPER),
    "paper-memo": Case(strategy="memo", budget="16KiB", settings=PAPER),
    "paper-foster": Case(strategy="foster", budget="9KiB", settings=PAPER),
    "paper-podnet": Case(strategy="podnet", budget="9KiB", settings=PAPER),
    "paper-ewc": Case(strategy="ewc", budget="32KiB", settings=PAPER),
    "paper-der": Case(strategy="der", budget="21KiB", settings=PAPER),
}
