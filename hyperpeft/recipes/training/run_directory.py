"""The output directory of a run: its lock, its checkpoint, and the migration of older formats."""

import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from hyperpeft._utils.atomic_write import write_atomically

from ..files import (
    ADAPTER_FILENAME,
    CHECKPOINT_FILENAME,
    CURVES_FILENAME,
    RESULT_FILENAME,
    check_output_available,
    read_json,
)
from ..settings import Settings
from .distributed import all_reduce_sum, get_process_rank
from .run_identity import RunRecord, adopt_stored_defaults, find_run_differences
from .trainer import Trainer

RUN_FORMAT = 3
_RECORD_TYPES = {"settings": dict, "processes": int, "classes": list, "fingerprints": dict, "curves": list}
_TRAINER_STATE_TYPES = {"tensors": list, "optimizer": dict, "scaler": dict}
_ZIP_DIRECTORY_ATTRIBUTE = 0x10

type StoredRun = dict[str, Any]  # The contents of resume.pt, which has the key "trainer", or of result.json.


class InvalidCheckpointError(FileExistsError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(
            f"cannot resume from {path}, which is damaged or not a checkpoint of this run: {reason}. "
            "Choose another --output, or pass --overwrite to train from the start."
        )


@contextmanager
def lock_output_directory(directory: Path, device: torch.device) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if get_process_rank() == 0:
            try:
                stack.enter_context(FileLock(directory / ".lock", timeout=0))
            except Timeout:
                raise FileExistsError(
                    f"another run is writing to {directory}. Choose another --output."
                ) from None
        yield
        # A barrier: no process returns before rank 0 has written the files.
        all_reduce_sum(torch.zeros(1, device=device)).item()


def match_stored_run(
    directory: Path, stored: StoredRun | None, record: RunRecord, overwrite: bool
) -> StoredRun | None:
    """`stored` if it is the run that `record` describes, or None to train from the start.

    Raises FileExistsError if `directory` holds anything else, unless `overwrite` is set. Deletes nothing.
    """
    if stored is not None:
        differences = find_run_differences(stored, record)
        if not differences and ("trainer" in stored or (directory / ADAPTER_FILENAME).exists()):
            return stored
        if differences and not overwrite:
            raise FileExistsError(
                f"{directory} holds another run: {'; '.join(differences)}. "
                "Choose another --output, or pass --overwrite to replace it."
            )
    for filename in (ADAPTER_FILENAME, RESULT_FILENAME, CHECKPOINT_FILENAME, CURVES_FILENAME):
        check_output_available(directory / filename, overwrite)
    return None


def find_migrated_settings(
    stored: StoredRun | None, record: RunRecord, changes: Mapping[str, object]
) -> Settings | None:
    """The settings that resume a checkpoint of an earlier format, whose recipe had other defaults.

    None if `stored` is no such checkpoint, or if the user's `changes` describe another run.
    """
    if stored is None or "trainer" not in stored or stored["format"] == RUN_FORMAT:
        return None
    try:
        settings = adopt_stored_defaults(Settings(**record["settings"]), changes, stored["settings"])
    except LookupError, TypeError, ValueError:
        return None
    return None if find_run_differences(stored, record | {"settings": asdict(settings)}) else settings


def save_checkpoint(directory: Path, checkpoint: Mapping[str, object]) -> None:
    # torch.save reports a failed write as a RuntimeError without its cause, so it writes to memory.
    buffer, computes_checksums = io.BytesIO(), torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, buffer)
    finally:
        torch.serialization.set_crc32_options(computes_checksums)
    with write_atomically(directory / CHECKPOINT_FILENAME) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def restore_trainer(trainer: Trainer, checkpoint: StoredRun, directory: Path) -> None:
    """Load the trainer's state from `checkpoint`, or raise InvalidCheckpointError if it does not fit."""
    state = checkpoint["trainer"]
    try:
        _validate_trainer_state(state, trainer)
        if trainer.settings.keep_best:
            _validate_tensors(checkpoint["best_tensors"], trainer)
        trainer.load_state_dict(state)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidCheckpointError(directory / CHECKPOINT_FILENAME, error) from None


def read_stored_run(directory: Path, overwrite: bool) -> StoredRun | None:
    """The checkpoint in `directory`, or else its result. With `overwrite`, only an intact checkpoint."""
    checkpoint_path = directory / CHECKPOINT_FILENAME
    if checkpoint_path.exists():
        try:
            return _read_checkpoint(checkpoint_path)
        except Exception as error:  # zipfile and the unpickler raise many exception types.
            if overwrite:
                return None
            raise InvalidCheckpointError(checkpoint_path, str(error).partition("\n")[0]) from None
    if overwrite:
        return None
    try:
        result = _migrate_and_validate(read_json(directory / RESULT_FILENAME))
    except TypeError, ValueError:
        return None
    return result if "train_seconds" in result and "trainer" not in result else None


def _read_checkpoint(path: Path) -> StoredRun:
    # torch.save writes a zip archive with a CRC-32 for each member, but torch.load does not verify them.
    with zipfile.ZipFile(path) as archive:
        if damaged_member := archive.testzip():
            raise ValueError(f"the checksum of {damaged_member} does not match")
        # torch.load would leave the tensor of a member that is flagged as a directory uninitialized.
        if any(member.external_attr & _ZIP_DIRECTORY_ATTRIBUTE for member in archive.infolist()):
            raise ValueError("its zip index is invalid")
    checkpoint = _migrate_and_validate(torch.load(path, map_location="cpu", weights_only=True))
    _validate_types(checkpoint.get("trainer"), _TRAINER_STATE_TYPES)
    curves = checkpoint["curves"]
    for point in curves:
        _validate_types(point, {"epoch": int, "seconds": float})
    epochs = [point["epoch"] for point in curves]
    if epochs != list(range(1, len(epochs) + 1)) or not 1 <= len(epochs) <= checkpoint["settings"]["epochs"]:
        raise ValueError("'curves' does not have one entry for each finished epoch")
    return checkpoint


def _migrate_and_validate(stored: StoredRun) -> StoredRun:
    _validate_types(stored, {"format": int} | _RECORD_TYPES)
    _validate_types(stored["settings"], {"adapter": str, "options": dict})
    if not 1 <= stored["format"] <= RUN_FORMAT:
        raise ValueError(f"its format is {stored['format']}, and this version reads 1 to {RUN_FORMAT}")
    if stored["format"] == 1:
        stored = _migrate_format_1(stored)
    return _migrate_format_2(stored) if stored["format"] == 2 else stored


def _migrate_format_1(stored: StoredRun) -> StoredRun:
    """Format 1 always used AdamW without label smoothing, and recorded neither setting."""
    settings = {"optimizer": "adamw", "label_smoothing": 0.0} | stored["settings"]
    if "trainer" in stored:
        stored["trainer"]["optimizer"] = stored["trainer"].pop("adamw")
    return stored | {"format": 2, "settings": settings}


def _migrate_format_2(stored: StoredRun) -> StoredRun:
    """Format 2 had no consistency loss, and one learning rate. "format" stays 2, for its former defaults."""
    settings = stored["settings"]
    head_lr = settings.get("lr") if settings.get("optimizer") == "muon" else None
    return stored | {"settings": {"consistency": 0.0, "head_lr": head_lr} | settings}


def _validate_types(values: object, expected_types: Mapping[str, type]) -> None:
    for key, expected_type in expected_types.items():
        if not isinstance(values, dict) or not isinstance(values.get(key), expected_type):
            raise ValueError(f"{key!r} is missing or not of type {expected_type.__name__}")


def _validate_tensors(tensors: Sequence[torch.Tensor], trainer: Trainer) -> None:
    if [(saved.shape, saved.dtype) for saved in tensors] != [
        (tensor.shape, tensor.dtype) for tensor in trainer.tensors
    ]:
        raise ValueError("its tensors differ from the model's in number, shape or dtype")
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise ValueError("its tensors are not finite")


def _validate_trainer_state(state: Mapping[str, Any], trainer: Trainer) -> None:
    """Check what loading does not: `copy_` broadcasts, and optimizers accept an empty state."""
    _validate_tensors(state["tensors"], trainer)
    optimizer_state = state["optimizer"]["state"]
    if not optimizer_state and not trainer.scaler.is_enabled():  # A loss scaler may have skipped every step.
        raise ValueError("its optimizer state is empty")
