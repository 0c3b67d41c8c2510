"""The adapters' mathematical properties, and their handling of degenerate and invalid input."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import randomize_parameters
from safetensors.torch import load, save
from torch import nn

from hyperpeft import ARCAdapter, HyperAdapter, TokenAdapter

ADAPTER_CLASSES = (HyperAdapter, TokenAdapter, ARCAdapter)


@st.composite
def draw_adapter_and_input(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    adapter = HyperAdapter(
        draw(st.integers(2, 16)),
        rank=draw(st.integers(1, 5)),
        hyperedges=draw(st.integers(1, 6)),
        temperature=draw(st.sampled_from([0.01, 0.1, 1.0])),
        prefix_tokens=draw(st.integers(0, 2)),
        cls_update=draw(st.sampled_from(["none", "mean"])),
        self_loop=draw(st.booleans()),
        bias=draw(st.booleans()),
    )
    token_count = adapter.prefix_tokens + draw(st.integers(1, 12))
    return randomize_parameters(adapter.double()), torch.randn(
        3, token_count, adapter.dim, dtype=torch.float64
    )


@given(draw_adapter_and_input())
def test_update_is_permutation_equivariant(case):
    adapter, x = case
    prefix_tokens = adapter.prefix_tokens
    permutation = torch.cat(
        [torch.arange(prefix_tokens), prefix_tokens + torch.randperm(x.shape[1] - prefix_tokens)]
    )
    torch.testing.assert_close(adapter.delta(x[:, permutation]), adapter.delta(x)[:, permutation])


@given(draw_adapter_and_input())
def test_update_has_low_rank(case):
    adapter, x = case
    max_rank = adapter.down.out_features + (adapter.up.bias is not None)
    if not adapter.self_loop:
        max_rank = min(adapter.hyperedges, max_rank)
    assert torch.linalg.matrix_rank(adapter.delta(x), rtol=1e-10).max() <= max_rank


@given(draw_adapter_and_input())
def test_output_is_independent_of_other_batch_rows(case):
    adapter, x = case
    torch.testing.assert_close(adapter(x[:1]), adapter(x)[:1])


@given(draw_adapter_and_input(), st.integers(1, 4))
def test_padding_tokens_neither_affect_nor_receive_updates(case, padding_count):
    adapter, x = case
    padded = torch.cat([x, 100 * torch.randn_like(x[:, :1]).expand(-1, padding_count, -1)], 1)
    mask = (torch.arange(padded.shape[1]) < x.shape[1]).expand(3, -1)
    torch.testing.assert_close(
        adapter.delta(padded, mask), nn.functional.pad(adapter.delta(x), (0, 0, 0, padding_count))
    )
    torch.testing.assert_close(
        adapter.routing(padded, mask).sum(-1), mask[:, adapter.prefix_tokens :].double()
    )


@given(st.integers(1, 8))
def test_one_token_per_hyperedge_equals_token_adapter(token_count):
    hyper_adapter = randomize_parameters(
        HyperAdapter(8, hyperedges=token_count, prefix_tokens=0, temperature=1e-3).double()
    )
    x = 3 * torch.linalg.qr(torch.randn(8, 8, dtype=torch.float64))[0][None, :token_count]
    hyper_adapter.prototypes.data.copy_(x[0])
    token_adapter = TokenAdapter(8).double()
    token_adapter.load_state_dict(
        {key: value for key, value in hyper_adapter.state_dict().items() if key != "prototypes"}
    )
    torch.testing.assert_close(hyper_adapter(x), token_adapter(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("self_loop", [False, True])
def test_degenerate_routing_stays_finite(dtype, autocast, self_loop):
    adapter = randomize_parameters(HyperAdapter(16, temperature=1e-4, cls_update="mean", self_loop=self_loop))
    x = torch.randn(3, 4, 16) * 100  # Three patches leave most of eight hyperedges empty.
    x[0, 1] = x[1] = 0
    mask = torch.tensor([[1] * 4, [1] * 4, [1, 0, 0, 0]]).bool()
    if not autocast:
        adapter, x = adapter.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        output = adapter(x.requires_grad_(), mask)
    output.float().mean().backward()
    assert output.dtype == x.dtype
    assert all(t.isfinite().all() for t in (output, x.grad, *(p.grad for p in adapter.parameters())))


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_adapter_is_identity_at_init_and_applies_dropout_only_in_training(adapter_class):
    adapter, x = adapter_class(8, dropout=0.5), torch.randn(2, 5, 8)
    assert torch.equal(adapter(x), x)
    randomize_parameters(adapter)
    assert not torch.equal(adapter(x), adapter(x))
    assert torch.equal(adapter.eval()(x), adapter(x))


def test_shared_projection_is_stored_once_and_stays_shared_in_copies():
    first = ARCAdapter(8, rank=3)
    second = ARCAdapter(8, rank=3, share=first)
    model = randomize_parameters(nn.Sequential(first, second, ARCAdapter(8, rank=3, share=second)))
    assert [key for key in model.state_dict() if "projection" in key] == ["0.projection"]
    model_copy = randomize_parameters(copy.deepcopy(model))
    model_copy.load_state_dict(load(save(model.state_dict())), assign=True)
    assert model_copy[2].projection is model_copy[0].projection is not first.projection
    x = torch.randn(1, 4, 8)
    assert torch.equal(model_copy.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    ("adapter_class", "options", "message"),
    [
        (HyperAdapter, {"hyperedges": 0}, "hyperedges must be from 1"),
        (HyperAdapter, {"temperature": 0}, "temperature must be at least"),
        (HyperAdapter, {"cls_update": "sum"}, "unknown cls_update 'sum'"),
        (HyperAdapter, {"self_loop": "yes"}, "self_loop must be True or False"),
        (HyperAdapter, {"prefix_tokens": -1}, "prefix_tokens must be at least 0"),
        (TokenAdapter, {"rank": 2.5}, "rank must be an integer"),
        (TokenAdapter, {"rank": 10**9}, "rank must be from 1 to 4096"),
        (TokenAdapter, {"scale": float("nan")}, "scale must be finite"),
        (TokenAdapter, {"bias": "no"}, "bias must be True or False"),
        (ARCAdapter, {"dropout": 1}, "dropout must be at least 0 and below 1"),
        (ARCAdapter, {"share": ARCAdapter(4)}, "cannot share a projection"),
    ],
)
def test_invalid_option_is_rejected(adapter_class, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        adapter_class(8, **options)


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_invalid_input_is_rejected(adapter_class):
    with pytest.raises(ValueError, match=r"\[batch, tokens, 8\], got \[2, 3, 3, 8\]"):
        adapter_class(8)(torch.zeros(2, 3, 3, 8))
    with pytest.raises(ValueError, match="mask must be a bool tensor"):
        adapter_class(8)(torch.zeros(2, 3, 8), torch.ones(2, 3))
