"""Plot a benchmark's scores, with one panel for each task and one for the mean."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from .results import Results, Row, format_overrides, format_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_GRID_COLUMNS = 5


def save_plot(results: Results, path: Path) -> None:
    """Plot accuracy against the number of shots if every row sets it, otherwise accuracy by row."""
    from matplotlib.figure import Figure

    score_columns, rows = [*results["plan"]["tasks"], "Mean"], results["rows"]
    is_few_shot = all("shots" in row["values"] for row in rows)
    grid_columns = min(_MAX_GRID_COLUMNS, len(score_columns))
    grid_rows = math.ceil(len(score_columns) / _MAX_GRID_COLUMNS)
    panel_height = 3 if is_few_shot else min(12, 1 + 0.3 * len(rows))
    figure = Figure((2 + 2.4 * grid_columns, 0.5 + panel_height * grid_rows), layout="constrained")
    figure.suptitle(format_title(results))
    panels = figure.subplots(grid_rows, grid_columns, squeeze=False, sharey=not is_few_shot).flatten()
    plot_panel = _plot_by_shots if is_few_shot else _plot_by_row
    for column, panel in zip(score_columns, panels, strict=False):
        panel.set_title(column, parse_math=False)
        panel.grid(alpha=0.3)
        plot_panel(panel, rows, column)
    for unused_panel in panels[len(score_columns) :]:
        unused_panel.set_axis_off()

    first_panel = panels[0]
    if is_few_shot:
        first_panel.set_ylabel("accuracy (%)")
        _, legend_labels = first_panel.get_legend_handles_labels()
        if legend_labels:
            first_panel.legend(fontsize="small", loc="upper left")
    else:
        first_panel.set_yticks(range(len(rows)), [row["name"] for row in rows], parse_math=False)
        first_panel.set_ylim(len(rows) - 0.5, -0.5)
    figure.savefig(path, dpi=120)


def _plot_by_row(panel: Axes, rows: list[Row], column: str) -> None:
    for row_index, row in enumerate(rows):
        if score := row.get("scores", {}).get(column):
            panel.errorbar(score["mean"], row_index, xerr=score["std"] or 0, fmt="o", color="C0")
    panel.set_xlabel("accuracy (%)")


def _plot_by_shots(panel: Axes, rows: list[Row], column: str) -> None:
    """Rows that differ only in their number of shots form one curve."""
    points_by_label: dict[str, list[tuple[int, float, float]]] = {}
    for row in rows:
        if score := row.get("scores", {}).get(column):
            overrides = dict(row["values"])
            point = (overrides.pop("shots"), score["mean"], score["std"] or 0)
            points_by_label.setdefault(format_overrides(overrides), []).append(point)
    for label, points in points_by_label.items():
        shots, means, deviations = zip(*sorted(points), strict=True)
        panel.errorbar(shots, means, deviations, marker="o", label=label.replace("$", r"\$"))
        panel.set_xscale("log", base=2)
        panel.set_xticks(shots, map(str, shots))
    panel.set_xlabel("shots")
