"""Export a trained model to a file that runs without hyperpeft, and verify the file before keeping it."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from timm.models import parse_model_name
from torch import Tensor

import hyperpeft
from hyperpeft._utils.atomic_write import write_atomically

from ..dependencies import require_packages
from ..errors import summarize_error
from ..files import PathLike, check_output_available, resolve_adapter_path
from ..settings import Settings
from ..training.backbone import resolve_model_arguments
from ..training.trained_model import TrainedModel, load_trained_model

LOGIT_TOLERANCE = 1e-3  # Relative to the largest logit, or absolute if that is below 1.
MAX_ONNX_WEIGHT_BYTES = 2_000_000_000  # An ONNX file is one protobuf message, which is limited to 2 GiB.

type ForwardFunction = Callable[[Tensor], Tensor]


def export(
    adapter: PathLike, output: PathLike, *, overwrite: bool = False, backbone: str | None = None
) -> dict[str, Any]:
    """Write a merged timm checkpoint (.safetensors) or an ONNX model (.onnx), by the suffix of `output`.

    The file is kept only if, read back, it gives the trained model's logits at two batch sizes.
    """
    path = Path(output)
    write_model = {".safetensors": _write_timm_checkpoint, ".onnx": _write_onnx_model}.get(path.suffix)
    if write_model is None:
        raise ValueError(f"--output must end in .safetensors (timm) or .onnx, got {str(path)!r}")
    if path.resolve() == Path(resolve_adapter_path(adapter)).resolve():
        raise ValueError(f"{path} is the adapter file itself. Choose another --output.")
    check_output_available(path, overwrite)
    trained = load_trained_model(adapter, backbone)
    _check_backbone_is_preserved(path, trained.settings)

    input_shape = (4, *trained.preprocessing.input_shape)
    pixels = torch.randint(256, input_shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs = trained.preprocessing.normalize(pixels)
    metadata: dict[str, object] = {"task": trained.task, "preprocessing": trained.preprocessing.to_dict()}
    if path.suffix == ".safetensors":
        metadata["create_model"] = _get_standalone_arguments(trained)
    stored_metadata = {key: json.dumps(value) for key, value in metadata.items()}
    stored_metadata["classes"] = json.dumps(trained.classes)  # Not returned: there may be thousands.

    with torch.no_grad(), torch.random.fork_rng(devices=[]), write_atomically(path) as temporary_path:
        expected = trained.model(inputs)
        run_exported = write_model(trained, temporary_path, stored_metadata)
        actual = torch.cat([run_exported(inputs[:1]), run_exported(inputs[1:])])
        logit_error = (actual - expected).abs().max().item()
        if not logit_error <= LOGIT_TOLERANCE * max(1, expected.abs().max().item()):
            raise ValueError(
                f"the exported logits differ from the model's by {logit_error:.3g}, so {path} was not written"
            )
    return {"path": str(path), "max_logit_error": logit_error} | metadata


def _check_backbone_is_preserved(path: Path, settings: Settings) -> None:
    """Raise if writing `path` would replace, or take precedence over, the weights that the adapter needs."""
    scheme, identifier = parse_model_name(settings.model)
    if settings.checkpoint:
        is_conflict = path.resolve() == Path(settings.checkpoint).resolve()
    else:
        is_in_directory = scheme == "local-dir" and path.parent.resolve() == Path(identifier).resolve()
        is_conflict = is_in_directory and path.suffix == ".safetensors"
    if is_conflict:
        raise ValueError(f"{path} would replace the backbone's weights. Choose another --output.")


def _get_standalone_arguments(trained: TrainedModel) -> dict[str, object]:
    """The arguments of `timm.create_model` for the export. They need neither a local path nor the Hub."""
    arguments = resolve_model_arguments(trained.settings) | trained.constructor_options
    del arguments["pretrained_cfg"]
    arguments.pop("pretrained_model_args", None)
    if parse_model_name(trained.settings.model)[0] is None:
        arguments["model_name"] = trained.settings.model  # With its tag, which selects the pretrained config.
    channel_count = trained.preprocessing.input_shape[0]
    if channel_count != 3:
        arguments["in_chans"] = channel_count
    return arguments | {"num_classes": len(trained.classes)}


def _write_timm_checkpoint(trained: TrainedModel, path: Path, metadata: dict[str, str]) -> ForwardFunction:
    if trained.info["adapter"] not in ("arc", "none"):
        raise ValueError(
            f"a {trained.info['adapter']} adapter is not linear and cannot be merged. Export to .onnx."
        )
    state_dict = hyperpeft.merge_arc(trained.model).state_dict()
    try:
        # safetensors rejects tensors that share storage.
        save_file({key: tensor.contiguous().clone() for key, tensor in state_dict.items()}, path, metadata)
    except SafetensorError as error:  # Raised for I/O errors, such as a full disk.
        raise OSError(summarize_error(error)) from error
    reloaded_model = timm.create_model(**json.loads(metadata["create_model"]))
    reloaded_model.load_state_dict(load_file(path))
    return reloaded_model.eval()


def _write_onnx_model(trained: TrainedModel, path: Path, metadata: dict[str, str]) -> ForwardFunction:
    require_packages("onnx", "onnx_ir", "onnxruntime", "onnxscript")
    import onnx_ir
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model = trained.model
    weight_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if weight_bytes > MAX_ONNX_WEIGHT_BYTES:
        raise ValueError(
            f"an ONNX file holds at most {MAX_ONNX_WEIGHT_BYTES / 1e9:g} GB of weights, and the model has "
            f"{weight_bytes / 1e9:.3g} GB. Call torch.onnx.export with external_data=True."
        )
    with suppress(ValueError):  # An adapter that cannot be merged is exported as part of the graph.
        hyperpeft.merge_arc(model)
    for module in model.modules():
        # The exporter supports fused attention only on 4-D inputs, unlike those of Hiera, SAM and NesT.
        if hasattr(module, "fused_attn"):
            module.fused_attn = False  # type: ignore[assignment]
    try:
        program = torch.onnx.export(
            model,
            (torch.zeros(2, *trained.preprocessing.input_shape),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize_error(error.__cause__ or error)
        raise ValueError(f"torch cannot export {trained.settings.model} to ONNX: {cause}") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Each node carries a stack trace with local paths.
    program.model.metadata_props.update(metadata)
    onnx_ir.save(program.model, path)  # Above 1.5 GiB, `program.save` moves the weights to a second file.
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {"images": inputs.numpy()})[0])
