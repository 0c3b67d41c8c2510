"""int8 matrix multiplication, against float32."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lean_training.common import compute_max_gradient_error, requires_int8_kernel, run_operator
from models import compute_relative_error
from torch import nn
from torch.nn import functional as F

from hyperpeft.lean_training import int8
from hyperpeft.lean_training.int8 import compute_int8_linear, quantize_weight
from hyperpeft.lean_training.mode import LeanMode

pytestmark = requires_int8_kernel

WEIGHT = nn.Parameter(torch.randn(66, 70, generator=torch.Generator().manual_seed(0)), requires_grad=False)
BIAS = torch.linspace(-1, 2, 66)


@pytest.mark.parametrize("gradient_scale", [1e9, 1, 3e-9, 1e-12])
@pytest.mark.parametrize("autocast", [False, True])
def test_int8_linear_approximates_output_and_gradient(autocast, gradient_scale):
    call = (lambda x: F.linear(x, WEIGHT, BIAS) * gradient_scale, [(2, 7, 70)])
    exact = run_operator(*call, autocast=autocast)
    actual = run_operator(*call, LeanMode(use_int8=True), autocast)
    assert actual.output.dtype == exact.output.dtype
    assert 1e-3 < compute_relative_error(actual.output, exact.output) < 0.02
    assert 1e-3 < compute_max_gradient_error(actual, exact) < 0.02


@given(feature_count=st.integers(64, 300), row_count=st.integers(1, 40), run_length=st.integers(1, 5))
def test_extreme_codes_do_not_saturate(feature_count, row_count, run_length):
    signs = torch.randn(64, feature_count).sign()
    weight = signs.repeat_interleave(run_length, 1)[:, :feature_count].contiguous()
    x = (torch.rand(row_count, feature_count) < 0.9).float()  # Quantizes exactly, to 0 and 255.
    codes, scales, row_means = quantize_weight(weight)
    assert codes.sum(1).eq(0).all()
    expected = x @ (codes * scales[:, None] + row_means[:, None]).t()
    torch.testing.assert_close(compute_int8_linear(x, weight, None, False), expected, rtol=1e-4, atol=1e-3)
    assert compute_relative_error(expected, x @ weight.t()) < 0.02


def test_outlier_among_zeros_does_not_bias_the_output():
    x, weight = torch.zeros(50, 1000), torch.randn(64, 1000) + 1
    x[:, 0], x[:, 1] = 100, -torch.rand(50)
    assert compute_relative_error(compute_int8_linear(x, weight, None, False), x @ weight.t()) < 0.02


def test_int8_output_is_independent_of_the_chunk_size(monkeypatch):
    x = torch.randn(3, 1001, 70)
    expected = compute_int8_linear(x, WEIGHT, BIAS, False)
    monkeypatch.setattr(int8, "_CHUNK_ELEMENTS", 1)
    torch.testing.assert_close(compute_int8_linear(x, WEIGHT, BIAS, False), expected)
