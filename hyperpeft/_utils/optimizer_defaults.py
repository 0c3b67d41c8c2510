"""The default recipe's optimizer settings. The command line reads them without importing torch."""

from typing import NamedTuple

ALGORITHMS = ("muon", "adamw")
DEFAULT_WEIGHT_DECAY = 1e-4
DEFAULT_CONSISTENCY_WEIGHT = 0.03
_MAX_HEAD_LR = 2.5e-3
_MAX_ADAMW_LR = 3e-3  # Training with AdamW collapses at Muon's learning rates.


class OptimizerDefaults(NamedTuple):
    algorithm: str
    lr: float


# docs/accuracy.md gives the measurements behind these values.
_DEFAULTS_BY_METHOD = {
    "hyper": OptimizerDefaults("muon", 1e-2),
    "arc": OptimizerDefaults("muon", 2e-2),
    "token": OptimizerDefaults("muon", 1e-2),
    "none": OptimizerDefaults("adamw", 3e-3),
    "lora": OptimizerDefaults("muon", 1e-2),
    "full": OptimizerDefaults("adamw", 3e-4),
}


def get_optimizer_defaults(method: str, algorithm: str | None = None) -> OptimizerDefaults:
    """The values for `method`, under `algorithm` if given. A user's adapter class gets those of "token"."""
    defaults = _DEFAULTS_BY_METHOD.get(method, _DEFAULTS_BY_METHOD["token"])
    lr = min(defaults.lr, _MAX_ADAMW_LR) if algorithm == "adamw" else defaults.lr
    return OptimizerDefaults(algorithm or defaults.algorithm, lr)


def get_default_head_lr(method: str, lr: float) -> float:
    """The classifier's rate under Muon, given the rate `lr` of `method`."""
    return lr if method in ("none", "full") else min(lr, _MAX_HEAD_LR)
