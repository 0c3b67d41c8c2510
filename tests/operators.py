"""Record the ATen operators that code dispatches."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class OperatorTrace(TorchDispatchMode):
    """Records operators. Like a CUDA graph, `replay` repeats them on the same tensors and Python scalars."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def count_operators(self):
        return sum(not operator.is_view for operator, *_ in self.calls)

    def find_host_transfers(self):
        """The operators that combine tensors of two devices."""
        return [
            operator
            for operator, *values in self.calls
            if len({leaf.device for leaf in tree_leaves(values) if torch.is_tensor(leaf)}) > 1
        ]

    @torch.no_grad()
    def replay(self):
        replacements = {}
        for operator, args, kwargs, recorded_result in self.calls:
            assert operator is not torch.ops.aten._local_scalar_dense.default
            if operator.namespace == "profiler":
                continue
            args, kwargs = tree_map_only(
                torch.Tensor, lambda tensor: replacements.get(id(tensor), tensor), (args, kwargs)
            )
            results = tree_leaves(operator(*args, **kwargs))
            for recorded, result in zip(tree_leaves(recorded_result), results, strict=True):
                replacements[id(recorded)] = result
