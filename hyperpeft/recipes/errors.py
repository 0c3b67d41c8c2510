"""Build error messages of bounded length."""

from collections.abc import Sequence

_MAX_SUMMARY_LENGTH = 400
_MAX_LISTED_PROBLEMS = 20


def summarize_error(error: BaseException) -> str:
    """A library's error message as one line, without a final period."""
    single_line = " ".join(str(error).split())
    return single_line[:_MAX_SUMMARY_LENGTH].rstrip(".") or type(error).__name__


def raise_data_errors(problems: Sequence[str]) -> None:
    """Raise one ValueError for all `problems` of a dataset, if any, so that they can be fixed together."""
    if not problems:
        return
    lines = [f"{len(problems)} problem(s) in the data. Repair or remove each:"]
    lines += problems[:_MAX_LISTED_PROBLEMS]
    if len(problems) > _MAX_LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - _MAX_LISTED_PROBLEMS} more")
    raise ValueError("\n  ".join(lines))
