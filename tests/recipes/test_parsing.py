import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperpeft.recipes.parsing import make_range_parser, parse_block_indices, parse_image_size


@given(st.integers(8, 1024), st.integers(8, 1024))
def test_image_size_parses_alike_from_text_and_from_values(height, width):
    assert parse_image_size(f"{height}x{width}") == parse_image_size((height, width)) == [height, width]
    assert parse_image_size(height) == [height, height]


@pytest.mark.parametrize("value", ["1:4", "1+2+3", "1,2,3", [1, 2, 3], range(1, 4)], ids=repr)
def test_block_indices_parse_from_each_notation(value):
    assert parse_block_indices(value) == [1, 2, 3]


@pytest.mark.parametrize("value", [True, 1.5, "nan", 0, 11, None], ids=repr)
def test_integer_parser_rejects_other_values(value):
    with pytest.raises(ValueError, match="an integer between 1 and 10"):
        make_range_parser(int, 1, 10)(value)
