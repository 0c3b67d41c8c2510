"""Check for optional dependencies."""

from importlib.util import find_spec


def require_packages(*packages: str, extra: str = "recipes") -> None:
    """Raise an ImportError that names the missing `packages` and the `extra` that installs them."""
    if missing_packages := [name for name in packages if find_spec(name) is None]:
        raise ImportError(
            f"missing packages: {', '.join(missing_packages)}. In your clone, run: pip install '.[{extra}]'"
        )
