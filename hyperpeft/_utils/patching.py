"""Add a mixin to a module by replacing its class, and restore the original class.

Hooks would be simpler, but torch.compile reuses an unmodified model's graph for a hooked one. A class
is also preserved by deep copies, pickles and DataParallel replicas.
"""

from typing import Any, ClassVar, NoReturn, SupportsIndex

from torch import nn


class ModuleMixin(nn.Module):
    """Base class of the mixins. A patched module is an instance of its mixins and of its original class.

    A mixin's `forward` must also work after `unpatch`, since a wrapper such as accelerate's autocast keeps
    calling the bound method that it found.
    """

    original_class: ClassVar[type[nn.Module]]
    mixins: ClassVar[tuple[type[ModuleMixin], ...]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and not issubclass(value, ModuleMixin):
            # Another library is replacing the class of this module. Apply the mixins to the new class.
            value = _get_patched_class(self.mixins, value)
        if name == "forward" and _is_class_forward(self, value):
            vars(self).pop("forward", None)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if "mixins" not in vars(type(self)):  # Another library has subclassed the patched class.
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was created at run time, so it is created again from its bases.
        return _create_instance, (self.mixins, self.original_class), self.__getstate__()

    def __prepare_scriptable__(self) -> NoReturn:
        raise ValueError(
            "cannot script a model with adapters: TorchScript compiles only unmodified blocks. "
            "Call merge_arc first, or use torch.export or ONNX."
        )

    def remove_mixin_attributes(self) -> None:
        """Delete the instance attributes and hooks that the mixin added. `unpatch` calls this."""


_PATCHED_CLASSES: dict[tuple[type, ...], type[ModuleMixin]] = {}


def _get_patched_class(mixins: tuple[type[ModuleMixin], ...], cls: type[nn.Module]) -> type[ModuleMixin]:
    bases = (*mixins, cls)
    if bases not in _PATCHED_CLASSES:
        namespace = {"original_class": cls, "mixins": mixins, "__module__": cls.__module__}
        _PATCHED_CLASSES[bases] = type(cls.__name__, bases, namespace)
    return _PATCHED_CLASSES[bases]


def _create_instance(mixins: tuple[type[ModuleMixin], ...], cls: type[nn.Module]) -> ModuleMixin:
    return object.__new__(_get_patched_class(mixins, cls))


def _is_class_forward(module: nn.Module, function: object) -> bool:
    """Whether `function` is `type(module).forward` bound to `module`, as accelerate's hook removal leaves."""
    is_bound = getattr(function, "__self__", None) is module
    return is_bound and getattr(function, "__func__", None) is type(module).forward


def has_wrapped_forward(module: nn.Module) -> bool:
    """Whether an instance attribute replaces the `forward` of the module's class."""
    return "forward" in module.__dict__ and not _is_class_forward(module, module.__dict__["forward"])


def patch(module: nn.Module, mixin: type[ModuleMixin]) -> None:
    if isinstance(module, mixin):
        return
    if not has_wrapped_forward(module):
        vars(module).pop("forward", None)  # The bound method would hide the mixin's forward.
    cls = type(module)
    if isinstance(module, ModuleMixin) and "mixins" in vars(cls):
        module.__class__ = _get_patched_class((mixin, *module.mixins), module.original_class)
    else:
        module.__class__ = _get_patched_class((mixin,), cls)


def unpatch(module: nn.Module) -> None:
    while isinstance(module, ModuleMixin):
        module.remove_mixin_attributes()
        object.__setattr__(module, "__class__", module.original_class)


def get_original_class(module: nn.Module) -> type[nn.Module]:
    return getattr(type(module), "original_class", type(module))
