"""Keep transformers' `save_pretrained` and `from_pretrained` from dropping unmerged adapters.

`from_pretrained` ignores the tensors that the model's class lacks. `save_pretrained` cannot refuse them,
since the Trainer writes its checkpoints with it. It therefore writes all tensors, and a config.json that
`from_pretrained` rejects, with or without hyperpeft.
"""

import inspect
import json
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn

from .._utils.module_tree import InjectedModule

# The value of `transformers_weights`. It is not a file name, so from_pretrained quotes it in a ValueError.
_REFUSAL = (
    "this checkpoint has unmerged hyperpeft adapters, which from_pretrained would drop. To restore them, "
    "load the base model, repeat the call of hyperpeft.inject, and pass the tensors of this directory to "
    "load_state_dict. Then use hyperpeft.save_adapter, or hyperpeft.merge_arc and save_pretrained."
)


def install_pretrained_guard() -> None:
    """Wrap `PreTrainedModel.save_pretrained`, if transformers is in use.

    A mixin would not suffice: `inject(model.vision_model)` cannot reach `model`.
    """
    if (module := sys.modules.get("transformers.modeling_utils")) is None:
        return
    method = module.PreTrainedModel.save_pretrained
    if not hasattr(method, "is_hyperpeft_guard"):
        module.PreTrainedModel.save_pretrained = _guard_method(method)


def _guard_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        _update_wrapper_class_count(model)
        if not _has_adapter_parameters(model):
            return method(model, *args, **kwargs)
        call = inspect.signature(method).bind(model, *args, **kwargs)
        call.apply_defaults()
        if call.arguments["push_to_hub"]:
            raise ValueError(
                "cannot use push_to_hub=True with unmerged adapters, which from_pretrained would drop. "
                "Call merge_arc first, or upload the file of save_adapter."
            )
        if "save_original_format" in call.arguments:
            # That format renames the keys, and the Trainer would not find the adapters when it resumes.
            call.arguments["save_original_format"] = False
        result = method(*call.args, **call.kwargs)
        config_path = Path(call.arguments["save_directory"], "config.json")
        is_writer = getattr(model, "should_save_on_this_rank", bool)(call.arguments["is_main_process"])
        if is_writer and config_path.is_file():
            config = json.loads(config_path.read_text(encoding="utf-8")) | {"transformers_weights": _REFUSAL}
            config_path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        return result

    vars(save_pretrained)["is_hyperpeft_guard"] = True
    return save_pretrained


def _update_wrapper_class_count(model: Any) -> None:
    """`load_adapter` may have resized the classifier of the timm model inside a TimmWrapper."""
    class_count = getattr(getattr(model, "timm_model", None), "num_classes", 0)
    if class_count and vars(model).get("num_labels", class_count) != class_count:
        model.config.num_labels = model.num_labels = class_count


def _has_adapter_parameters(model: nn.Module) -> bool:
    return any(isinstance(module, InjectedModule) and list(module.parameters()) for module in model.modules())
