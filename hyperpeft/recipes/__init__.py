"""Training and the papers' protocols. Each command of the command line is a function here."""

from importlib import import_module
from typing import TYPE_CHECKING

from .dependencies import require_packages
from .settings import Settings

if TYPE_CHECKING:
    from .benchmarking.runner import benchmark
    from .commands.embed import embed
    from .commands.evaluate import evaluate
    from .commands.explain import explain
    from .commands.export import export
    from .commands.predict import predict
    from .commands.train import train
    from .inference.predictor import Predictor

__all__ = ["Predictor", "Settings", "benchmark", "embed", "evaluate", "explain", "export", "predict", "train"]

_MODULE_BY_NAME = {
    "train": "commands.train",
    "evaluate": "commands.evaluate",
    "predict": "commands.predict",
    "embed": "commands.embed",
    "explain": "commands.explain",
    "export": "commands.export",
    "benchmark": "benchmarking.runner",
    "Predictor": "inference.predictor",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `--help` does not import torch.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_packages("tqdm")
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
