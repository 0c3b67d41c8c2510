"""Write a benchmark's results.json, results.md and results.png."""

import re
from pathlib import Path
from statistics import mean

from hyperpeft._utils.atomic_write import write_atomically

from ..files import write_json
from .plot import save_plot
from .results import Results, Row, format_overrides, format_title, get_task_groups

REPORT_FILENAMES = ("results.json", "results.md", "results.png")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~]|\b_|_\b")


def write_report(results: Results, output_directory: Path, with_plot: bool) -> None:
    json_path, markdown_path, plot_path = (output_directory / name for name in REPORT_FILENAMES)
    write_json(json_path, results)
    with write_atomically(markdown_path) as temporary_path:
        temporary_path.write_text(format_markdown(results), encoding="utf-8")
    if with_plot:
        with write_atomically(plot_path) as temporary_path:
            save_plot(results, temporary_path)
    else:  # The plot of a previous table would not match this one.
        plot_path.unlink(missing_ok=True)


def format_markdown(results: Results) -> str:
    plan = results["plan"]
    groups = get_task_groups(plan)
    score_columns = [*plan["tasks"], *groups, "Mean"]
    lines = [f"# {format_title(results)}", ""]
    lines.append(_format_table_row(["", *score_columns, "Trainable", "Seconds"]))
    lines.append("|---" + "|--:" * (len(score_columns) + 2) + "|")
    for row in results["rows"]:
        scores = [_format_score(row, column) for column in score_columns]
        lines.append(_format_table_row([row["name"], *scores, *_format_costs(row)]))
    legend = (
        f"Percent: mean ± standard deviation over seeds {plan['seeds']}. Mean is the mean of the "
        f"{'group means' if groups else 'tasks'}. Trainable parameters include the head; they and the "
        "seconds of training are means per run."
    )
    lines += ["", legend, ""]
    lines += _format_tuning_table(results) if plan["tune"] else ["No setting was tuned."]
    return "\n".join(lines) + "\n"


def _format_tuning_table(results: Results) -> list[str]:
    tasks = results["plan"]["tasks"]
    lines = ["Chosen on validation data:", ""]
    lines += [_format_table_row(["", *tasks]), "|---" * (len(tasks) + 1) + "|"]
    for row in results["rows"]:
        chosen_values = [format_overrides(cell["chosen"]) for cell in row["tasks"].values()]
        lines.append(_format_table_row([row["name"], *chosen_values]))
    return lines


def _format_score(row: Row, column: str) -> str:
    score = row.get("scores", {}).get(column)
    if score is None:
        return "diverged" if column in row["tasks"] else ""
    return f"{score['mean']:.1f}" + ("" if score["std"] is None else f" ± {score['std']:.1f}")


def _format_costs(row: Row) -> list[str]:
    """The mean count of trainable parameters and the mean training time, over the runs that finished."""
    runs = [run for cell in row["tasks"].values() for run in cell["runs"] if not run["diverged"]]
    if not runs:
        return ["", ""]
    parameter_count = mean(run["trainable_parameters"] or 0 for run in runs)
    seconds = mean(run["train_seconds"] or 0 for run in runs)
    return [f"{parameter_count:,.0f}", f"{seconds:,.0f}"]


def _format_table_row(cells: list[str]) -> str:
    single_line_cells = (" ".join(cell.split()) for cell in cells)
    escaped_cells = (_MARKDOWN_SYNTAX.sub(r"\\\g<0>", cell) for cell in single_line_cells)
    return f"| {' | '.join(escaped_cells)} |"
