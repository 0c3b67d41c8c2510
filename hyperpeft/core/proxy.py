"""Run a module's own `forward` with a proxy as `self`, which overrides some of the module's attributes."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._utils.module_tree import has_call_overrides
from .._utils.patching import ModuleMixin, get_original_class, patch
from .._utils.torch_internals import get_children
from ..backbones.library import ModelLibrary
from ..backbones.spec import InterceptionPoint, Interceptor

# By attribute name: a replacement, a `ProxyMethod`, or the `Substitutes` of the child of that name.
type Substitutes = dict[str, Any]


class ProxyMethod(NamedTuple):
    """A method of the module, to be bound to the proxy so that it sees the substitutes too."""

    function: Callable[..., Any]


class ModuleProxy:
    """Replaces a module for one call."""

    _module: nn.Module
    _overrides: dict[str, Any]

    def __init__(self, module: nn.Module, interceptors: list[Interceptor], substitutes: Substitutes) -> None:
        overrides: dict[str, Any] = {}
        object.__setattr__(self, "_module", module)
        object.__setattr__(self, "_overrides", overrides)
        own_interceptors, interceptors_by_child = _group_interceptors(interceptors)
        for name, substitute in substitutes.items():
            if isinstance(substitute, dict):
                interceptors_by_child.setdefault(name, [])
            elif isinstance(substitute, ProxyMethod):
                overrides[name] = partial(substitute.function, self)
            else:
                overrides[name] = substitute
        for name, child_interceptors in interceptors_by_child.items():
            child = getattr(module, name)
            overrides[name] = ModuleProxy(child, child_interceptors, substitutes.get(name, {}))
        for (name, is_output, _), transform in own_interceptors:
            # If the user removed the layer, the interceptor never runs, which `run_block` reports.
            function: Any = overrides[name] if name in overrides else getattr(module, name, None)
            if is_output:
                overrides[name] = partial(_transform_output, function, transform)
            else:
                overrides[name] = partial(_transform_input, function, transform, module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return get_original_class(self._module).forward(self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        overrides = self._overrides
        return overrides[name] if name in overrides else getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        forward = get_original_class(module).forward
        if isinstance(module, InterceptedModuleMixin) and has_call_overrides(module):
            return module(*args, hyperpeft_forward=partial(forward, self), **kwargs)
        return forward(self, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter([self.__getattr__(name) for name in get_children(self._module)])

    def release(self) -> None:
        """Break the reference cycle through bound methods, so that intercepted tensors are freed at once."""
        self._overrides.clear()


class SubclassProxy(ModuleProxy):
    """For a forward that calls `super()`, which checks `__class__`. Dynamo cannot trace this class."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return get_original_class(self._module)


def needs_module_call(module: nn.Module, library: ModelLibrary) -> bool:
    """Whether a proxy would omit something that a call of `module` does."""
    return has_call_overrides(module) and ("forward" in vars(module) or not library.has_idle_hooks(module))


def _group_interceptors(
    interceptors: list[Interceptor],
) -> tuple[list[Interceptor], dict[str, list[Interceptor]]]:
    """Those for a module's own attributes, and those for each child, with paths relative to the child."""
    own_interceptors = []
    interceptors_by_child: dict[str, list[Interceptor]] = {}
    for interceptor in interceptors:
        point = interceptor.point
        if "." in point.path:
            name, path = point.path.split(".", 1)
            nested = Interceptor(InterceptionPoint(path, point.is_output), interceptor.transform)
            interceptors_by_child.setdefault(name, []).append(nested)
        else:
            own_interceptors.append(interceptor)
    return own_interceptors, interceptors_by_child


def _transform_input(
    function: Callable[..., Any],
    transform: Callable[[Tensor], Tensor],
    owner: nn.Module,
    name: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if args:
        return function(transform(args[0]), *args[1:], **kwargs)
    original = getattr(owner, name)
    keyword = next(iter(inspect.signature(getattr(original, "forward", original)).parameters))
    return function(**kwargs | {keyword: transform(kwargs[keyword])})


def _transform_output(
    function: Callable[..., Any], transform: Callable[[Tensor], Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    output = function(*args, **kwargs)
    return (transform(output[0]), *output[1:]) if isinstance(output, tuple) else transform(output)


class InterceptedModuleMixin(ModuleMixin):
    """A submodule that contains an interception point. Its proxy calls it as a module, so its hooks run."""

    def forward(self, *args: Any, hyperpeft_forward: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        if hyperpeft_forward is None:
            return get_original_class(self).forward(self, *args, **kwargs)
        return hyperpeft_forward(*args, **kwargs)


def patch_intercepted_modules(block: nn.Module, point: InterceptionPoint) -> None:
    """Patch the submodules that lie between `block` and `point`."""
    module = block
    for name in point.path.split(".")[:-1]:
        module = module.get_submodule(name)
        if not isinstance(module, nn.ModuleList):
            patch(module, InterceptedModuleMixin)
