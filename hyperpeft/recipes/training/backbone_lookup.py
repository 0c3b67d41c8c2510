"""Decide where the backbone of an adapter file is loaded from.

An adapter file is untrusted input, and a timm `config.json` decides what is built. Without `--backbone`, a
file can therefore select only timm's registry, the main branch of a repository of the `timm` organization,
or, if the file itself is local, an absolute path that was recorded on this machine.
"""

import re
from pathlib import Path, PurePath
from typing import NamedTuple

from timm.models import parse_model_name

from ..files import RESULT_FILENAME, read_json

# Anyone can open a pull request on a Hub repository, and its commits can be addressed by ref or by hash.
_TRUSTED_REPOSITORY = re.compile(r"timm/\w[\w.-]*(@main)?", re.ASCII)


class BackboneSource(NamedTuple):
    """The values of `--model` and `--checkpoint`."""

    model: str
    checkpoint: str | None


def remove_directories(backbone: BackboneSource) -> BackboneSource:
    """Reduce each local path to its last component, for a file that may be shared."""
    scheme, identifier = parse_model_name(backbone.model)
    model = f"local-dir:{PurePath(identifier).name}" if scheme == "local-dir" else backbone.model
    return BackboneSource(model, PurePath(backbone.checkpoint).name if backbone.checkpoint else None)


def locate_backbone(recorded: BackboneSource, adapter_source: str, override: str | None) -> BackboneSource:
    """The source to load, given the one `recorded` in the adapter file and the value of `--backbone`."""
    scheme, _ = parse_model_name(recorded.model)
    is_local_adapter = not adapter_source.startswith("hf-hub:")
    run_directory = Path(adapter_source).expanduser().resolve().parent if is_local_adapter else None
    checkpoint = _find_checkpoint(recorded.checkpoint, run_directory)
    if override and override.startswith(("hf-hub:", "local-dir:")):
        # If the run combined a config with a checkpoint, `override` replaces only the config.
        return BackboneSource(override, checkpoint if scheme else None)
    if override:
        if not Path(override).is_file():
            raise FileNotFoundError(
                f"--backbone must be a checkpoint file, local-dir:PATH or hf-hub:OWNER/REPO, got {override!r}"
            )
        checkpoint = override

    model = _find_model(recorded.model, run_directory)
    if model is None and override and Path(override).with_name("config.json").is_file():
        model = f"local-dir:{Path(override).parent}"
    if model is None:
        raise _create_model_error(recorded.model, adapter_source, has_checkpoint_override=bool(override))
    if recorded.checkpoint and checkpoint is None:
        raise FileNotFoundError(
            f"backbone checkpoint {recorded.checkpoint!r}, recorded in {adapter_source}, was not found. "
            "Pass its current path as --backbone."
        )
    return BackboneSource(model, checkpoint)


def _create_model_error(model: str, adapter_source: str, has_checkpoint_override: bool) -> Exception:
    alternative = ", or put its config.json beside the checkpoint" if has_checkpoint_override else ""
    if parse_model_name(model)[0] == "local-dir":
        return FileNotFoundError(
            f"backbone {model!r}, recorded in {adapter_source}, was not found. "
            f"Pass its current path as --backbone local-dir:PATH{alternative}."
        )
    return ValueError(
        f"{adapter_source} requests the backbone {model!r}, which is not the main branch of a timm "
        f"repository. If you trust it, pass it as --backbone{alternative}."
    )


def _find_model(model: str, run_directory: Path | None) -> str | None:
    """A name that timm can load, or None if `model` is an untrusted repository or a missing directory."""
    scheme, identifier = parse_model_name(model)
    if scheme is None:
        return model
    if scheme == "hf-hub":
        return model if _TRUSTED_REPOSITORY.fullmatch(identifier) else None
    if run_directory is None:
        return None
    path_in_result = str(read_json(run_directory / RESULT_FILENAME).get("backbone"))
    for path in _list_candidate_paths(identifier, path_in_result.removeprefix("local-dir:")):
        if (path / "config.json").is_file():
            return f"local-dir:{path}"
    return None


def _find_checkpoint(checkpoint: str | None, run_directory: Path | None) -> str | None:
    if not checkpoint or run_directory is None:
        return None
    settings = read_json(run_directory / RESULT_FILENAME).get("settings")
    path_in_result = str(settings.get("checkpoint")) if isinstance(settings, dict) else ""
    candidates = _list_candidate_paths(checkpoint, path_in_result)
    candidates.append(run_directory / PurePath(checkpoint).name)  # Unlike a config, it supplies only tensors.
    return next((str(path) for path in candidates if path.is_file()), None)


def _list_candidate_paths(path_in_adapter: str, path_in_result: str) -> list[Path]:
    """Those of the two paths that are absolute and end in the recorded name.

    A relative path would select files in the working directory, and a UNC path a network host.
    """
    name = PurePath(path_in_adapter).name
    paths = [Path(path_in_adapter), Path(path_in_result)]
    return [
        path
        for path in paths
        if path.name == name and path.is_absolute() and not path.as_posix().startswith("//")
    ]
