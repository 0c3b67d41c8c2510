"""Row-wise quantization of activations."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperpeft.lean_training.quantization import (
    ROW_METADATA_BYTES,
    dequantize_rows,
    dequantize_rows_portably,
    quantize_rows,
    quantize_rows_portably,
)


@given(
    row_length=st.integers(1, 70),
    exponent=st.integers(-20, 20),
    offset=st.floats(-3, 3),
    quantize=st.sampled_from([quantize_rows, quantize_rows_portably]),
)
def test_quantization_error_is_half_the_scale_at_any_magnitude(row_length, exponent, offset, quantize):
    x = (torch.randn(2, 3, row_length) + offset) * 10.0**exponent
    quantized = quantize(x)
    assert (quantized.dtype, quantized.shape) == (torch.uint8, (2, 3, row_length + ROW_METADATA_BYTES))
    row_ranges = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    tolerance = row_ranges / 505 + 1e-6 * x.abs().amax(-1, keepdim=True) + 1e-8
    for dequantize in (dequantize_rows, dequantize_rows_portably):
        assert ((dequantize(quantized) - x).abs() <= tolerance).all()
