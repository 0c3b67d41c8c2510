"""Decide whether a stored run and a requested run are the same run."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import hyperpeft

from ..settings import EXECUTION_FLAGS, OPTIONAL_SETTINGS, TABLE_SETTINGS, Settings
from . import baselines

_ADAPTER_CLASSES = {
    "hyper": hyperpeft.HyperAdapter,
    "arc": hyperpeft.ARCAdapter,
    "token": hyperpeft.TokenAdapter,
}
_PARAMETERS_SET_BY_INJECT = ("dim", "prefix_tokens", "share", "bias_first")
# Apart from the adapter's options.
_RELEASE_DEPENDENT_SETTINGS = ("batch_size", "optimizer", "lr", "head_lr", "label_smoothing", "consistency")


class RunRecord(TypedDict):
    """The keys that resume.pt and result.json have in common."""

    format: int
    settings: dict[str, Any]
    processes: int
    data: str
    classes: list[str]
    fingerprints: dict[str, str]  # Of each split, and of the backbone's weights.
    overlap: dict[str, int]  # Absent from the files of 0.4.0.


def get_default_options(adapter: str) -> dict[str, object]:
    """The options of an adapter or baseline, with their default values."""
    if adapter not in _ADAPTER_CLASSES:
        return dict(baselines.OPTIONS.get(adapter, {}))
    parameters = inspect.signature(_ADAPTER_CLASSES[adapter]).parameters
    defaults = {
        name: parameter.default
        for name, parameter in parameters.items()
        if name not in _PARAMETERS_SET_BY_INJECT
    }
    if adapter == "arc":
        defaults["sharing"] = "site"  # An option of `inject`, not of the constructor.
    return defaults


def remove_inert_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the settings that affect no result, and the optional ones that have their default value."""
    return {
        name: value
        for name, value in settings.items()
        if name not in (*EXECUTION_FLAGS, "tensorboard")
        and not (name in OPTIONAL_SETTINGS and not value)
        and (name, value) != ("task", "single-label")
    }


def canonicalize_settings(settings: Mapping[str, Any]) -> dict[str, object]:
    """The settings that affect a run's result, without options at their default and with 2 for 2.0."""
    defaults = get_default_options(settings.get("adapter", "none"))
    options = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in settings.get("options", {}).items()
        if name not in defaults or value != defaults[name]
    }
    specified = {
        name: value
        for name, value in remove_inert_settings(settings).items()
        if value is not None and name != "workers"
    }
    return specified | {"options": options}


def adopt_stored_defaults(
    settings: Settings, changes: Mapping[str, object], stored: Mapping[str, Any]
) -> Settings:
    """`settings`, with the `stored` value of each release-dependent default that `changes` leaves unset."""
    requested = Settings().apply_changes(changes)
    values: dict[str, Any] = {
        name: stored[name] for name in _RELEASE_DEPENDENT_SETTINGS if getattr(requested, name) is None
    }
    adapter = requested.adapter or "hyper"  # The default of formats 1 and 2.
    return replace(settings, **values, adapter=adapter, options=stored["options"] | requested.options)


def find_run_differences(stored: Mapping[str, Any], requested: RunRecord) -> list[str]:
    """Describe what would give the two runs different results. The fingerprints stand for the paths."""
    before, now = canonicalize_settings(stored["settings"]), canonicalize_settings(requested["settings"])
    differences = [
        f"{name} was {before.get(name)!r}, now {now.get(name)!r}"
        for name in requested["settings"]
        if name not in ("checkpoint", *TABLE_SETTINGS) and before.get(name) != now.get(name)
    ]
    if stored["processes"] != requested["processes"]:
        differences.append("the number of processes changed")
    if stored["classes"] != requested["classes"]:
        differences.append("the classes changed")

    fingerprints = dict(requested["fingerprints"])
    if "overlap" not in stored:  # Written by 0.4.0, which had no fingerprint of a model directory.
        fingerprints.pop("backbone", None)
        if "trainer" not in stored and any(requested["overlap"].values()):
            differences.append(f"its scores include images that it had seen ({requested['overlap']})")
    if stored["fingerprints"] != fingerprints:
        differences.append("the data or weights changed")
    return differences
