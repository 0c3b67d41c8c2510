"""Decode an image file with Pillow, without discarding bands, pages or bit depth."""

import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, ImageSequence
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from .intensity import scale_to_uint8

_TIFF_ALPHA_TYPES = (1, 2)  # Values of the ExtraSamples tag: premultiplied and straight alpha.
_TIFF_AUXILIARY_PAGE_BITS = 0b101  # Bits of the NewSubfileType tag: reduced resolution, and mask.
_COLOR_16_BIT_RAW_MODE = re.compile(r"(RGB|RGBA|LA);16([BLN])")
# Decoding a larger JPEG in full would take over a tenth of the time of ViT-B's forward pass on a CPU.
_MAX_FULLY_DECODED_JPEG_PIXELS = 2_500_000
_OPEN_IMAGE_LOCK = threading.Lock()  # Pillow loads lazily, and two threads may receive the same image.


class DecodedImage(NamedTuple):
    image: Image.Image  # Upright, in the mode that Pillow gives it.
    high_depth_values: np.ndarray | None  # [H, W] or [H, W, 3], if a sample has more than 8 bits.


def open_image(path: str, channels: int = 3, intensity_range: Sequence[float] | None = None) -> Image.Image:
    """Read an upright 8-bit image with 1 or 3 `channels`, composited on white where it is transparent.

    `intensity_range` gives the values of a 16-bit, 32-bit or float image that become 0 and 255.
    """
    return convert_to_8_bits(decode_image(path), channels, intensity_range)


def decode_image(path: str, min_side: int | None = None) -> DecodedImage:
    """With `min_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 scale if both sides stay that long."""
    with Image.open(path) as image:
        if min_side and image.width * image.height > _MAX_FULLY_DECODED_JPEG_PIXELS:
            image.draft(None, (min_side, min_side))
        if isinstance(image, TiffImageFile):
            _validate_tiff_structure(image)
        raw_mode = _get_raw_mode(image)
        _load_upright(image)
    if isinstance(image, TiffImageFile) and image.getbands()[-1] in "Aa":
        _validate_tiff_alpha(image)
    if (values := _get_high_depth_values(image)) is not None:
        if raw_mode in ("I;32", "I;32B", "I;32N") and isinstance(image, TiffImageFile):
            values = values.view(np.uint32)  # Pillow stores unsigned samples in a signed buffer.
        return DecodedImage(image, values)
    if match := _COLOR_16_BIT_RAW_MODE.fullmatch(raw_mode):
        return DecodedImage(image, _read_16_bit_color(path, bands=match[1], byte_order=match[2]))
    return DecodedImage(image, None)


def decode_open_image(image: Image.Image) -> DecodedImage:
    """`decode_image` for the caller's PIL image, which is not modified."""
    with _OPEN_IMAGE_LOCK:
        copy = image.copy()
    _load_upright(copy)
    return DecodedImage(copy, _get_high_depth_values(copy))


def _get_high_depth_values(image: Image.Image) -> np.ndarray | None:
    if not image.mode.startswith("I") and image.mode != "F":
        return None
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise ValueError("it contains NaN or infinite values; replace them with finite ones")
    return values


def convert_to_8_bits(
    decoded: DecodedImage, channels: int = 3, intensity_range: Sequence[float] | None = None
) -> Image.Image:
    image, values = decoded
    is_reduced_by_pillow = image.mode in ("RGB", "RGBA")  # To the high byte: right for the full range.
    if values is not None and (intensity_range or not is_reduced_by_pillow):
        scaled = Image.fromarray(scale_to_uint8(values, intensity_range))
        if is_reduced_by_pillow and image.has_transparency_data:
            scaled.putalpha(image.convert("RGBA").getchannel("A"))
        image = scaled
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image.convert("L") if channels == 1 else image


def _load_upright(image: Image.Image) -> None:
    image.load()
    # exif_transpose parses the orientation, rotates, and then serializes the other tags again. Malformed
    # metadata raises many exception types in the first or last step, and neither affects the pixels.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)


def _get_raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for the sample layout in the file. It is available only before `image.load()`."""
    arguments = image.tile[0].args if image.tile else None
    if image.format == "PPM" and image.tile[0].codec_name == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    raw_mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return raw_mode if isinstance(raw_mode, str) else ""


def _read_16_bit_color(path: str, bands: str, byte_order: str) -> np.ndarray:
    """Pillow keeps one byte of each color sample, so decode the file once for each byte."""
    if bands == "LA":  # Read as four 8-bit bands: the high and low bytes of gray, then those of alpha.
        sample_bytes = _decode_with_raw_mode(path, "RGBA")
        return sample_bytes[..., 0] << 8 | sample_bytes[..., 1]
    first, second = (_decode_with_raw_mode(path, f"{bands};16{order}")[..., :3] for order in "BL")
    is_big_endian = byte_order == "B" or (byte_order == "N" and sys.byteorder == "big")
    return first << 8 | second if is_big_endian else second << 8 | first


def _decode_with_raw_mode(path: str, raw_mode: str) -> np.ndarray:
    with Image.open(path) as image:
        for index, tile in enumerate(image.tile):
            if tile.codec_name == "ppm":
                image.tile[index] = tile._replace(codec_name="raw", args=raw_mode)
            else:
                arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
                image.tile[index] = tile._replace(args=arguments)
        _load_upright(image)
        return np.asarray(image).astype(np.uint16)


def _validate_tiff_structure(image: TiffImageFile) -> None:
    """Raise ValueError if Pillow would discard pages, bands or bits of `image`."""
    page_count = 0
    for page in ImageSequence.Iterator(image):
        assert isinstance(page, TiffImageFile)
        page_count += not page.tag_v2.get(Tag.NewSubfileType, 0) & _TIFF_AUXILIARY_PAGE_BITS
    image.seek(0)
    if page_count > 1:
        raise ValueError(f"it is a TIFF with {page_count} pages; save one page per file")

    band_count = image.tag_v2.get(Tag.SamplesPerPixel, 1)
    color_band_count = len(image.getbands()) - (image.getbands()[-1] in "Aa")
    has_alpha = any(value in _TIFF_ALPHA_TYPES for value in image.tag_v2.get(Tag.ExtraSamples, ()))
    if band_count > color_band_count + has_alpha:
        raise ValueError(
            f"it is a TIFF with {band_count} bands, of which only {color_band_count} would be used; "
            "save the 1 or 3 bands to use"
        )
    is_planar = image.tag_v2.get(Tag.PlanarConfiguration) == 2
    if is_planar and band_count > 1 and max(image.tag_v2.get(Tag.BitsPerSample, (1,))) > 8:
        raise ValueError("it is a 16-bit TIFF with planar bands; save it with interleaved bands")


def _validate_tiff_alpha(image: Image.Image) -> None:
    """Common TIFF writers tag any fourth band as alpha, so check that its values are those of a mask."""
    histogram = image.getchannel(len(image.getbands()) - 1).histogram()
    pixel_count = image.width * image.height
    is_constant = max(histogram) == pixel_count
    if not is_constant and histogram[0] + histogram[255] < pixel_count / 2:
        raise ValueError(
            "its last TIFF band is tagged as alpha, but most of its pixels are neither opaque nor "
            "transparent; save the 1 or 3 bands to use, or save a translucent image as PNG"
        )
