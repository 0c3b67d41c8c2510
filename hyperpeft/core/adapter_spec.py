"""Validate the arguments of `inject`, before any module is built."""

import inspect
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch import nn

from .._utils.validation import validate_choice
from ..adapters import ARCAdapter, HyperAdapter, TokenAdapter
from ..adapters.protocols import SupportsSharing

ADAPTER_CLASSES: dict[str, type[nn.Module] | None] = {
    "hyper": HyperAdapter,
    "arc": ARCAdapter,
    "token": TokenAdapter,
    "none": None,
}
SITES = ("attn", "mlp")
PLACEMENTS = ("parallel", "pre", "post")
SHARING_MODES = ("none", "site", "all")
# Constructor parameters that `inject` derives from the model for each site.
_SITE_PARAMETERS = ("prefix_tokens", "share", "bias_first")


@dataclass(frozen=True)
class AdapterSpec:
    """The arguments of one `inject` call, with every default filled in."""

    adapter_class: type[nn.Module] | None  # None is a linear probe.
    placement: str
    sites: tuple[str, ...]
    blocks: tuple[int, ...] | None
    options: dict[str, Any]

    @property
    def kind(self) -> str:
        """The key in `ADAPTER_CLASSES`, or `module:Class` for a user's class."""
        for kind, built_in_class in ADAPTER_CLASSES.items():
            if built_in_class is self.adapter_class:
                return kind
        assert self.adapter_class is not None
        return f"{self.adapter_class.__module__}:{self.adapter_class.__qualname__}"


def create_adapter_spec(
    adapter: object,
    placement: object,
    sites: object,
    blocks: object,
    options: dict[str, Any],
    block_count: int,
) -> AdapterSpec:
    if not isinstance(adapter, type):
        adapter_class = ADAPTER_CLASSES[validate_choice("adapter", adapter, tuple(ADAPTER_CLASSES))]
    elif is_adapter_class(adapter):
        adapter_class = adapter
    else:
        raise TypeError(f"adapter={adapter.__name__} must be an nn.Module subclass with a `delta` method")
    if placement is None:
        placement = getattr(adapter_class, "default_placement", "parallel")
    placement = validate_choice("placement", placement, PLACEMENTS)
    requested_sites = {validate_choice("site", site, SITES) for site in _iterate_values("sites", sites)}
    if adapter_class is None and (
        placement != "parallel" or blocks is not None or requested_sites != set(SITES)
    ):
        raise ValueError("adapter='none' trains only the head: omit placement, sites and blocks")
    block_indices = None
    if blocks is not None:
        indices = {_normalize_block_index(index, block_count) for index in _iterate_values("blocks", blocks)}
        block_indices = tuple(sorted(indices))
    ordered_sites = tuple(site for site in SITES if site in requested_sites)
    return AdapterSpec(
        adapter_class, placement, ordered_sites, block_indices, _resolve_options(adapter_class, options)
    )


def is_adapter_class(cls: type) -> bool:
    return issubclass(cls, nn.Module) and callable(getattr(cls, "delta", None))


def validate_adapter_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^.\s]{1,100}", name):
        raise ValueError(f"name must have 1 to 100 characters without dots or spaces, got {name!r}")
    if hasattr(nn.ModuleDict(), name):
        raise ValueError(f"name={name!r} is reserved, as an attribute of nn.ModuleDict: choose another name")


def _iterate_values(parameter: str, values: object) -> Iterator[object]:
    """Iterate over one value or several. Lazily, so that an invalid huge range fails at its first error."""
    is_empty = True
    for value in values if isinstance(values, Iterable) and not isinstance(values, str) else [values]:
        is_empty = False
        yield value
    if is_empty:
        raise ValueError(
            f"{parameter} is empty, so nothing would be adapted. For a linear probe, pass adapter='none'."
        )


def _normalize_block_index(value: object, block_count: int) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"blocks must be integers, such as range(6) or [0, -1], got {value!r}")
    index = operator.index(value)
    if not -block_count <= index < block_count:
        raise ValueError(f"block {index} does not exist: the model has blocks 0 to {block_count - 1}")
    return index % block_count


def supports_sharing(cls: type[nn.Module]) -> bool:
    return issubclass(cls, SupportsSharing) and "share" in get_constructor_parameters(cls)


def _resolve_options(cls: type[nn.Module] | None, options: dict[str, Any]) -> dict[str, Any]:
    """Validate the option names, and add the defaults of those that are not given."""
    parameters = get_constructor_parameters(cls) if cls else {}
    defaults = {
        name: parameter.default for name, parameter in parameters.items() if name not in _SITE_PARAMETERS
    }
    has_sharing = cls is not None and supports_sharing(cls)
    if has_sharing:
        defaults["sharing"] = "site"
    for name in options:
        if name in _SITE_PARAMETERS and name in parameters:
            raise TypeError(f"inject sets {name!r} for each site, from the model: omit it")
        if name not in defaults:
            owner = cls.__name__ if cls else "adapter 'none'"
            raise TypeError(f"{owner} has no option {name!r}. It takes: {', '.join(defaults) or 'none'}")
    resolved = {
        name: value for name, value in defaults.items() if value is not inspect.Parameter.empty
    } | options
    if has_sharing:
        validate_choice("sharing", resolved["sharing"], SHARING_MODES)
    return resolved


def get_constructor_parameters(cls: type[nn.Module]) -> dict[str, inspect.Parameter]:
    """The named parameters after `dim`. A constructor with `**kwargs` is assumed to pass them to its base."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        if "__init__" not in vars(base):
            continue
        declared = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
        named = {p.name: p for p in declared if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        parameters = named | parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in declared):
            break
    return parameters
