"""Record the HyperAdapters' routing matrices M, and compute their statistics."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.module_tracker import ModuleTracker

from ..adapters import HyperAdapter
from ..core.summary import summary
from .inspection import (
    NotApplicableError,
    compute_patch_layout,
    get_image_encoder,
    iterate_batches,
    raise_as_not_applicable,
    use_eval_mode,
    validate_images,
)

type Site = tuple[int, str]  # (block index in forward order, "attn" or "mlp")


class Routing(Mapping[Site, Tensor]):
    """M [images, patches, K] by (block, site), for every image recorded so far: float32, on the CPU.

    Images with fewer patches than the largest are padded. A row sums to one, or to zero if it is padding.
    """

    def __init__(self, sites: list[Site]) -> None:
        self._matrices: dict[Site, list[Tensor]] = {site: [] for site in sites}

    def __getitem__(self, site: Site) -> Tensor:
        if not self._matrices[site]:
            raise ValueError(
                f"no routing was recorded at {site}. Call the model inside `with record_routing(...)`."
            )
        return pad_sequence(self._matrices[site], batch_first=True)

    def __iter__(self) -> Iterator[Site]:
        return iter(self._matrices)

    def __len__(self) -> int:
        return len(self._matrices)

    def _record_batch(
        self, site: Site, adapter: HyperAdapter, args: tuple[Tensor, ...], kwargs: dict[str, Tensor | None]
    ) -> None:
        if ModuleTracker().is_bw:  # Gradient checkpointing repeats the forward pass during backward.
            return
        with torch.no_grad():
            matrices = adapter.routing(args[0], kwargs.get("mask"))
        self._matrices[site].extend(matrices.float().cpu())


@contextmanager
def record_routing(model: nn.Module) -> Iterator[Routing]:
    """Record M = softmax_k(cos(x_i, e_k) / tau) at each active HyperAdapter, for every call in the `with`.

    The model's outputs and mode are unchanged, and the hooks are removed on exit.
    """
    adapters = _find_hyper_adapters(model)
    if not adapters:
        raise NotApplicableError(
            "the model has no active HyperAdapter, so it has no routing. Inject, load or activate one."
        )
    routing = Routing(list(adapters))
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled graph ignores new hooks.
        for site, adapter in adapters.items():
            hook = partial(routing._record_batch, site)
            stack.enter_context(adapter.register_forward_pre_hook(hook, with_kwargs=True))
        yield routing


def _find_hyper_adapters(model: nn.Module) -> dict[Site, HyperAdapter]:
    """The active HyperAdapters. In a block with parallel branches, the sites are "attn", "attn2", ..."""
    with raise_as_not_applicable("cannot record routing: {reason}."):
        rows = summary(model).sites
    adapters = {}
    branch_counts: Counter[Site] = Counter()
    for row in rows:
        if isinstance(row.adapter, HyperAdapter):
            branch_counts[row.block, row.site] += 1
            branch_number = branch_counts[row.block, row.site]
            site_name = row.site if branch_number == 1 else f"{row.site}{branch_number}"
            adapters[row.block, site_name] = row.adapter
    return adapters


def compute_routing(model: nn.Module, inputs: Tensor) -> Routing:
    """The routing of `inputs` [B, C, H, W] in eval mode."""
    validate_images(inputs)
    with record_routing(model) as routing, use_eval_mode(model), torch.no_grad():
        for batch in iterate_batches(model, inputs):
            get_image_encoder(model)(batch)
    return routing


def routing_entropy(routing: Mapping[Site, Tensor]) -> dict[Site, Tensor]:
    """-sum_k M_ik log M_ik, averaged over each image's real patches: [images] per site, from 0 to log K."""
    entropies = {}
    for site, matrices in routing.items():
        patch_counts = matrices.sum((1, 2))  # A patch's row sums to one, and a padding row to zero.
        entropies[site] = torch.special.entr(matrices).sum((1, 2)) / patch_counts
    return entropies


def hyperedge_usage(routing: Mapping[Site, Tensor]) -> dict[Site, Tensor]:
    """sum_i M_ik over all images, as a fraction of the total: [K] per site, summing to one."""
    return {site: matrices.sum((0, 1)) / matrices.sum() for site, matrices in routing.items()}


def patch_routing(model: nn.Module, inputs: Tensor) -> dict[Site, Tensor]:
    """M on the patch grid: [B, rows, columns, K] per site."""
    grids = {}
    for site, matrices in compute_routing(model, inputs).items():
        layout = compute_patch_layout(model, inputs, matrices.shape[1])
        grids[site] = matrices.unflatten(1, layout.grid_shape)
    return grids
