"""A run's learning curves, as a picture and as TensorBoard events."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hyperpeft._utils.atomic_write import write_atomically

from ..files import TENSORBOARD_DIRECTORY_NAME
from ..training.best_epoch import CurvePoint

# The title and the curves of the panel beside the loss.
_SCORE_PANELS = {
    "single-label": ("Accuracy (%)", ("train_accuracy", "val_accuracy", "val_balanced_accuracy")),
    "multi-label": ("Score (%)", ("train_accuracy", "val_accuracy", "val_mean_average_precision")),
    "regression": ("Mean absolute error", ("train_mae", "val_mae")),
}
_MAX_MARKED_POINTS = 50


def save_curves(curves: Sequence[CurvePoint], task: str, saved_epoch: int, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [("Loss", ("train_loss", "val_loss")), _SCORE_PANELS[task], ("Learning rate", ("lr",))]
    figure = Figure((12, 3.6))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.14, top=0.9, wspace=0.24)
    for axes, (title, keys) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for key in keys:
            if points := [(point["epoch"], point[key]) for point in curves if key in point]:
                marker = "." if len(points) <= _MAX_MARKED_POINTS else ""
                axes.plot(*zip(*points, strict=True), marker=marker, label=key.replace("_", " "))
        axes.axvline(saved_epoch, color="gray", linestyle=":", label=f"saved: epoch {saved_epoch}")
        axes.set(title=title, xlabel="Epoch")
        axes.locator_params(nbins=6)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        if len(keys) > 1:
            axes.legend(fontsize=9)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png")


@contextmanager
def open_tensorboard_log(
    run_directory: Path, curves: Sequence[CurvePoint], is_enabled: bool = True
) -> Iterator[Callable[[CurvePoint], None]]:
    """Log the finished epochs in `curves`, and yield the function that logs another."""
    if not is_enabled:
        yield lambda point: None
        return
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides the events of an interrupted or overwritten run in the same directory.
    with SummaryWriter(str(run_directory / TENSORBOARD_DIRECTORY_NAME), purge_step=1) as writer:

        def log_point(point: CurvePoint) -> None:
            for key, value in point.items():
                split, _, metric = key.partition("_")
                if key != "epoch":
                    writer.add_scalar(f"{metric}/{split}" if metric else key, value, point["epoch"])
            writer.flush()

        for point in curves:
            log_point(point)
        yield log_point


def write_tensorboard_log(run_directory: Path, curves: Sequence[CurvePoint]) -> None:
    with open_tensorboard_log(run_directory, []) as log_point:
        for point in curves:
            log_point(point)
