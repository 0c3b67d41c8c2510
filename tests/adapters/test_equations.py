"""Outputs and gradients match the reference implementation of the papers' equations, in float64."""

import pytest
import reference
import timm
import torch
from models import compute_relative_error, randomize_parameters

import hyperpeft
from hyperpeft import ARCAdapter, HyperAdapter, TokenAdapter
from hyperpeft.adapters.update import PreparedWeights, add_update


def assert_matches_reference(adapter, apply_reference, **kwargs):
    randomize_parameters(adapter.double().eval())
    x = torch.randn(2, 7, 10, dtype=torch.float64, requires_grad=True)
    inputs, output_gradient = [x, *adapter.parameters()], torch.randn_like(x)
    actual, expected = adapter(x, **kwargs), apply_reference(dict(adapter.named_parameters()), x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(x + adapter.delta(x, **kwargs), expected)
    actual_gradients = torch.autograd.grad(actual, inputs, output_gradient)
    torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected, inputs, output_gradient))
    with torch.no_grad():
        torch.testing.assert_close(adapter(x, **kwargs), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("self_loop", [False, True])
@pytest.mark.parametrize("cls_update", ["none", "mean"])
@pytest.mark.parametrize(("prefix_tokens", "temperature"), [(0, 0.1), (1, 0.01), (2, 1.0)])
def test_hyper_adapter_matches_reference(prefix_tokens, temperature, cls_update, self_loop, bias, masked):
    options = {
        "temperature": temperature,
        "prefix_tokens": prefix_tokens,
        "cls_update": cls_update,
        "bias": bias,
    }
    mask = torch.tensor([[1, 1, 1, 0, 1, 1, 0], [1] * 7]).bool() if masked else None
    assert_matches_reference(
        HyperAdapter(10, rank=4, hyperedges=3, self_loop=self_loop, **options),
        lambda parameters, x: reference.apply_hyper_adapter(
            parameters, x, temperature, prefix_tokens, cls_update, self_loop, mask
        ),
        mask=mask,
    )


@pytest.mark.parametrize("bias", [False, True])
def test_token_adapter_matches_reference(bias):
    assert_matches_reference(TokenAdapter(10, rank=4, bias=bias), reference.apply_token_adapter)


@pytest.mark.parametrize("bias_first", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_arc_adapter_matches_reference(bias, symmetric, bias_first):
    adapter = ARCAdapter(10, rank=4, bias=bias, symmetric=symmetric, bias_first=bias_first)
    assert_matches_reference(
        adapter, lambda parameters, x: reference.apply_arc_adapter(parameters, x, bias_first)
    )


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("options", [{}, {"dropout": 0.3, "self_loop": True, "cls_update": "mean"}], ids=str)
def test_fused_update_has_exact_first_and_second_derivatives(options, has_base):
    adapter = randomize_parameters(HyperAdapter(5, rank=2, hyperedges=2, temperature=1.0, **options).double())
    weights = [tensor.detach() for tensor in adapter.prepare_weights(*adapter.get_parameter_tensors())]
    inputs = [tensor.requires_grad_() for tensor in (*torch.randn(2, 2, 4, 5).double(), weights[2])]

    def compute_output(x, base, basis):
        torch.manual_seed(0)
        prepared = PreparedWeights(*weights[:2], basis)
        return add_update(x, base if has_base else x, None, prepared, adapter.create_encoder())

    assert "UpdateFunction" in compute_output(*inputs).grad_fn.name()
    assert torch.autograd.gradcheck(compute_output, inputs)
    assert torch.autograd.gradgradcheck(compute_output, inputs, fast_mode=True)


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("adapter_class", [HyperAdapter, TokenAdapter, ARCAdapter])
def test_hand_written_gradients_match_autograd(adapter_class, dropout, is_aligned):
    """`lean` uses the hand-written gradients of every adapter. Accelerators use aligned weights."""

    class IdentityCompressor:
        def compress(self, tensor):
            return (tensor.detach(),)

    adapter = randomize_parameters(adapter_class(10, rank=3, dropout=dropout).double())
    x = torch.randn(2, 7, 10, dtype=torch.float64)

    def compute_loss(x, parameters, compressor=None):
        torch.manual_seed(0)
        weights = adapter.prepare_weights(*parameters)
        weights = weights.pad_codes() if is_aligned else weights
        return add_update(x, x, None, weights, adapter.create_encoder(), compressor).sin().sum()

    parameters = adapter.get_parameter_tensors()
    indices = [index for index, tensor in enumerate(parameters) if tensor is not None]

    def compute_functional_loss(x, *tensors):
        values = dict(zip(indices, tensors, strict=True))
        return compute_loss(x, [values.get(index) for index in range(len(parameters))])

    inputs = [x.requires_grad_(), *(parameters[index] for index in indices)]
    expected = torch.func.grad(compute_functional_loss, tuple(range(len(inputs))))(*inputs)
    loss = compute_loss(x, parameters, IdentityCompressor())
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)
    if not dropout:
        torch.testing.assert_close(loss, adapter(x).sin().sum())


@pytest.mark.parametrize("adapter_class", [HyperAdapter, TokenAdapter, ARCAdapter])
def test_dropout_does_not_drop_the_output_bias(adapter_class):
    adapter = adapter_class(
        10, rank=3, dropout=0.5, **({"prefix_tokens": 0} if adapter_class is HyperAdapter else {})
    )
    bias = torch.nn.init.normal_(adapter.bias if adapter_class is ARCAdapter else adapter.up.bias)
    torch.testing.assert_close(adapter.delta(torch.randn(2, 7, 10)), bias.expand(2, 7, 10))


def test_fused_update_is_accurate_in_bfloat16():
    adapter, x = randomize_parameters(HyperAdapter(64, temperature=0.5)), torch.randn(4, 50, 64)

    def compute_gradients(is_autocast_enabled):
        with torch.autocast("cpu", enabled=is_autocast_enabled):
            loss = adapter.delta(x.requires_grad_()).square().sum()
        return torch.autograd.grad(loss, [x, *adapter.parameters()])

    for actual, exact in zip(compute_gradients(True), compute_gradients(False), strict=True):
        assert 0 < compute_relative_error(actual, exact) < 0.03


@pytest.mark.parametrize(
    ("name", "options", "expected_count"),
    [
        ("vit_base_patch16_224", {"bias": False}, 442_392),
        ("vit_large_patch16_224", {"bias": False}, 1_179_696),
        ("vit_base_patch16_224", {}, 461_016),
        ("vit_base_patch16_224", {"hyperedges": 4}, 387_288),
        ("swin_base_patch4_window7_224", {}, 602_032),
        ("vit_base_patch16_224", {"adapter": "token", "bias": False}, 294_936),
        ("vit_base_patch16_224", {"adapter": "arc"}, 96_432),
        ("vit_base_patch16_224", {"adapter": "arc", "sharing": "all"}, 768 * 50 + 24 * 818),
        ("vit_base_patch16_224", {"adapter": "arc", "sharing": "none"}, 24 * (768 * 50 + 818)),
        ("vit_base_patch16_224", {"adapter": "arc", "symmetric": False}, 4 * 768 * 50 + 24 * 818),
        ("swin_tiny_patch4_window7_224", {"adapter": "arc"}, 2 * 1440 * 50 + 2 * (4416 + 12 * 50)),
    ],
)
def test_adapter_parameter_count_matches_expected(name, options, expected_count):
    with torch.device("meta"):
        model = hyperpeft.inject(timm.create_model(name, num_classes=0), **options)
    assert hyperpeft.summary(model).adapter_parameters == expected_count
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == expected_count
