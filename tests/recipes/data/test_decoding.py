import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from recipes.helpers import (
    write_16_bit_png,
)

from hyperpeft.recipes.data.decoding import decode_image, open_image

VALUES_12_BIT = np.random.default_rng(0).integers(0, 4096, (6, 9, 3)).astype(np.uint16)


def write_tiff(path, values, byte_order="<", extra_tags=None, compress=False):
    """Write [H, W, bands] unsigned samples, in layouts that Pillow cannot write."""
    height, width, band_count = values.shape
    payload = values.astype(values.dtype.newbyteorder(byte_order)).tobytes()
    payload = zlib.compress(payload) if compress else payload
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compress else 1}
    tags |= {262: 2 if band_count > 2 else 1, 273: 8, 277: band_count, 278: height, 279: len(payload)}
    tags |= extra_tags or {}
    entries = b"".join(struct.pack(f"{byte_order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8 + len(payload))
    path.write_bytes(header + payload + struct.pack(f"{byte_order}H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "16-bit", "rotated"])
def test_every_mode_is_read_as_rgb(tmp_path, mode):
    gray = np.random.default_rng(0).integers(0, 256, (6, 9)).astype(np.uint8)
    image, path = Image.fromarray(gray), tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    if mode == "16-bit":
        Image.fromarray(gray.astype(np.uint16) * 257).save(path)
    elif mode == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    else:
        image.convert(mode).save(path)
    assert np.array_equal(open_image(path), np.stack([gray] * 3, -1))


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (2, 2), (255, 0, 0, 0)).save(tmp_path / "a.png")
    assert (np.asarray(open_image(tmp_path / "a.png")) == 255).all()


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("compress", [False, True])
def test_16_bit_color_tiff_keeps_its_low_bytes(tmp_path, byte_order, compress):
    write_tiff(tmp_path / "a.tif", VALUES_12_BIT, byte_order, compress=compress)
    assert np.array_equal(decode_image(tmp_path / "a.tif").high_depth_values, VALUES_12_BIT)


def test_16_bit_ppm_keeps_its_low_bytes(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 9 6 65535 " + VALUES_12_BIT.astype(">u2").tobytes())
    assert np.array_equal(decode_image(tmp_path / "a.ppm").high_depth_values, VALUES_12_BIT)


@pytest.mark.parametrize(("color_band_count", "has_alpha"), [(3, False), (3, True), (1, True)])
def test_16_bit_color_png_is_scaled_to_the_intensity_range(tmp_path, color_band_count, has_alpha):
    values = VALUES_12_BIT[..., :color_band_count]
    expected = np.broadcast_to((values / 4095 * 255).round(), (6, 9, 3)).copy()
    if has_alpha:
        values = np.dstack([values, np.full((6, 9), 65535)])
        values[0, 0, -1], expected[0, 0] = 0, 255
    write_16_bit_png(tmp_path / "a.png", values)
    assert np.array_equal(open_image(tmp_path / "a.png", intensity_range=[0, 4095]), expected)


def test_without_an_intensity_range_the_high_byte_is_used(tmp_path):
    write_16_bit_png(tmp_path / "color.png", VALUES_12_BIT)
    Image.fromarray(VALUES_12_BIT[..., 0]).save(tmp_path / "gray.png")
    assert np.array_equal(open_image(tmp_path / "color.png"), VALUES_12_BIT >> 8)
    assert np.array_equal(open_image(tmp_path / "gray.png", channels=1), VALUES_12_BIT[..., 0] >> 8)


@pytest.mark.parametrize("compress", [False, True])
def test_unsigned_32_bit_values_do_not_wrap(tmp_path, compress):
    values = np.array([[[1], [2**32 - 1]]], np.uint32)
    write_tiff(tmp_path / "a.tif", values, compress=compress)
    assert np.array_equal(decode_image(tmp_path / "a.tif").high_depth_values, values[..., 0])


@pytest.mark.parametrize(
    ("band_count", "dtype", "extra_tags", "message"),
    [
        (4, np.uint8, {}, "4 bands"),
        (4, np.uint8, {338: 0}, "4 bands"),
        (2, np.uint8, {338: 0}, "2 bands"),
        (4, np.uint8, {338: 2}, "tagged as alpha"),
        (4, np.uint16, {338: 2}, "tagged as alpha"),
        (3, np.uint16, {284: 2}, "planar"),
    ],
)
def test_tiff_bands_that_would_be_lost_are_rejected(tmp_path, band_count, dtype, extra_tags, message):
    values = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (6, 9, band_count), dtype)
    write_tiff(tmp_path / "a.tif", values, extra_tags=extra_tags)
    with pytest.raises(ValueError, match=message):
        open_image(tmp_path / "a.tif")


def test_tiff_mask_is_transparency(tmp_path):
    write_tiff(tmp_path / "a.tif", np.array([[[9, 9, 9, 255], [9, 9, 9, 0]]], np.uint8), extra_tags={338: 2})
    assert np.asarray(open_image(tmp_path / "a.tif")).tolist() == [[[9] * 3, [255] * 3]]


def test_tiff_pages_are_rejected_but_a_thumbnail_is_not(tmp_path):
    page, second_page = Image.new("L", (8, 8), 7), Image.new("L", (4, 4), 99)
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[second_page])
    with pytest.raises(ValueError, match="2 pages"):
        open_image(tmp_path / "pages.tif")
    second_page.encoderinfo = {"tiffinfo": {254: 1}}
    page.save(tmp_path / "thumbnail.tif", save_all=True, append_images=[second_page])
    assert np.array_equal(open_image(tmp_path / "thumbnail.tif", channels=1), page)


def test_non_finite_values_are_rejected(tmp_path):
    Image.fromarray(np.array([[0.5, np.nan]], np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="NaN"):
        open_image(tmp_path / "a.tif")


ROTATION_TAG = struct.pack("<HHII", 274, 3, 1, 6)
RESOLUTION_AS_TEXT_TAG = struct.pack("<HHI4s", 282, 2, 3, b"72")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "expected_size"),
    [
        (b"II*\0" + struct.pack("<IH", 8, 2) + ROTATION_TAG + RESOLUTION_AS_TEXT_TAG + bytes(4), (6, 9)),
        (b"no TIFF header", (9, 6)),
    ],
    ids=["mistyped tag", "unparsable"],
)
def test_malformed_exif_does_not_prevent_reading(tmp_path, suffix, exif, expected_size):
    Image.new("RGB", (9, 6)).save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif)
    assert open_image(tmp_path / f"a.{suffix}").size == expected_size
