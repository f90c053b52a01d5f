"""Convert images with more than 8 bits per channel to 8 bits."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, SAMPLEFORMAT

_WHITE_LEVELS = [2**bits - 1 for bits in (8, 10, 12, 14, 16, 20, 24, 31, 32)]
_UINT16_MAX = 2**16 - 1
_MIN_16_BIT_HIGH_BYTE = 2**14 // 256
"""An image with a high byte this large uses all 16 bits."""
RANGE_TOLERANCE = 0.1
"""The fraction by which resampling and calibration may exceed the value range."""
_NO_DATA_VALUES = (-9999, -32768)
"""Missing-value markers in maps and satellite images, in addition to the lowest float."""
_SWAPPED_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
"""Pillow keeps the high byte of 16-bit color. With the byte order swapped, it keeps the low byte."""


class ValueStatistics(NamedTuple):
    """The properties of one image's valid values from which an intensity range is inferred."""

    low: float
    high: float
    kind: str
    """The numpy kind of the values: `u`, `i` or `f`."""
    is_widened: bool
    """Whether the values are all multiples of 257, or of 256, as after a conversion from 8 to 16 bits."""

    @classmethod
    def from_values(cls, values: np.ndarray) -> ValueStatistics:
        kind = values.dtype.kind
        if kind != "u":
            is_valid = _find_valid_values(values)
            values = values[is_valid] if is_valid.any() else np.zeros(1, values.dtype)
        low, high = float(values.min()), float(values.max())
        if kind == "i":
            values = (values.astype(np.int64) - int(_infer_black_level(low, high))).clip(0)
        is_widened = kind != "f" and not ((values % 257).any() and (values % 256).any())
        return cls(low, high, kind, is_widened)

    @property
    def is_normalized(self) -> bool:
        return self.kind == "f" and 0 < self.high <= 1 + RANGE_TOLERANCE


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the header of a newly opened `image` specifies more than 8 bits per channel."""
    if image.mode[0] in "IF" or _get_netpbm_max_value(image) > 255:
        return True
    bit_counts = getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, ())
    return 16 in bit_counts or (image.format == "PNG" and _get_raw_mode(image).endswith(";16B"))


def read_high_bit_depth(image: Image.Image, is_legacy: bool = False) -> np.ndarray | None:
    """Return the raw values of a newly opened `image`, or `None` if it has 8 bits per channel.

    With `is_legacy`, Netpbm files and gray PNG files with alpha are left to Pillow's conversion, on which
    models of format 3 and earlier were trained.
    """
    if not is_legacy and _get_netpbm_max_value(image) > 255:
        return _read_netpbm(image)
    if not is_legacy and _get_raw_mode(image) == "LA;16B":
        channel_bytes = _read_with_raw_mode(image, "LA;16B", "RGBA")
        return channel_bytes[..., 0].astype(np.uint16) * 256 + channel_bytes[..., 1]
    tags = getattr(image, "tag_v2", {})
    if image.mode[0] in "IF":
        is_uint32 = tags.get(BITSPERSAMPLE) == (32,) and tags.get(SAMPLEFORMAT, (1,)) == (1,)
        return np.asarray(image).view(np.uint32) if is_uint32 else np.asarray(image)
    is_planar = tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags.get(BITSPERSAMPLE, ())
    return _read_16_bit_color(image, is_planar) if image.format in ("PNG", "TIFF") else None


def _read_16_bit_color(image: Image.Image, is_planar: bool) -> np.ndarray | None:
    channels, _, depth = _get_raw_mode(image).partition(";")
    is_16_bit = depth in _SWAPPED_BYTE_ORDER and channels in ("R", "RGB", "RGBA", "RGBX")
    if is_planar and channels not in ("", "R"):  # Pillow exposes low bytes only for uncompressed planes.
        if is_16_bit and (high_bytes := np.asarray(image)[..., :3]).max() >= _MIN_16_BIT_HIGH_BYTE:
            return high_bytes.astype(np.uint16) * 257
        raise ValueError("16-bit color in separate planes, which Pillow misreads; save it interleaved")
    if not is_16_bit:
        return None
    low_bytes = _read_with_raw_mode(image, depth, _SWAPPED_BYTE_ORDER[depth])
    return np.asarray(image)[..., :3].astype(np.uint16) * 256 + low_bytes[..., :3]


def _read_with_raw_mode(image: Image.Image, old_text: str, new_text: str) -> np.ndarray:
    """Decode the file of `image` again, with `old_text` in its raw mode replaced by `new_text`."""
    with Image.open(Path(getattr(image, "filename", ""))) as reopened:
        reopened.tile = [
            tile._replace(args=(raw_mode.replace(old_text, new_text), *args))
            for tile, (raw_mode, *args) in zip(reopened.tile, _list_decoder_args(reopened), strict=True)
        ]
        return np.asarray(reopened)


def _read_netpbm(image: Image.Image) -> np.ndarray:
    """Read a 16-bit PGM or PPM file. Pillow rescales its values, and reduces color to 8 bits."""
    (tile,) = vars(image)["tile"]
    content = Path(getattr(image, "filename", "")).read_bytes()[tile.offset :]
    shape = (image.height, image.width, *[3] * (image.mode == "RGB"))
    count = int(np.prod(shape))
    if tile.codec_name == "ppm_plain":
        return np.array(content.split()[:count]).astype(np.uint16).reshape(shape)
    return np.frombuffer(content, ">u2", count).astype(np.uint16).reshape(shape)


def _get_netpbm_max_value(image: Image.Image) -> int:
    """Return the maximum in the header of a PGM or PPM file, or 0 if Pillow reads the values unchanged."""
    args = _list_decoder_args(image) if image.format == "PPM" else []
    return args[0][1] if args and len(args[0]) == 2 else 0


def _get_raw_mode(image: Image.Image) -> str:
    """Return the pixel layout in the file, such as `RGB;16B`, or "" if `image` is already loaded."""
    args = _list_decoder_args(image)
    return str(args[0][0]) if args and args[0] else ""


def _list_decoder_args(image: Image.Image) -> list[tuple]:
    return [tile[3] if isinstance(tile[3], tuple) else (tile[3],) for tile in getattr(image, "tile", ())]


def _find_valid_values(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > -1e30) & ~np.isin(values, _NO_DATA_VALUES)


def to_uint8(values: np.ndarray, intensity_range: Sequence[float] | None) -> np.ndarray:
    """Map `intensity_range` to 0 to 255. Without one, it is inferred from `values`."""
    statistics = None if intensity_range else ValueStatistics.from_values(values)
    black, white = infer_intensity_range([statistics]) if statistics else intensity_range or ()
    if values.ndim == 3 and (black, white) == (0, _UINT16_MAX):
        return (values >> 8).astype(np.uint8)  # As Pillow does.
    if values.dtype.kind != "u":
        fill_values = np.where(values == np.inf, statistics.high if statistics else white, black)
        values = np.where(_find_valid_values(values), values.astype(float), fill_values)
    return ((values - black) / ((white - black) / 255)).round().clip(0, 255).astype(np.uint8)


def infer_intensity_range(statistics: Sequence[ValueStatistics]) -> tuple[float, float]:
    """Return the black and white levels of the smallest common range that contains all the images."""
    high = max(entry.high for entry in statistics)
    black = _infer_black_level(min(entry.low for entry in statistics), high)
    peak = max(0.0, high - black)
    kinds = {entry.kind for entry in statistics}
    if "f" in kinds and peak < 32:  # With a white level of 255, the images would be nearly black.
        return black, black + (1.0 if peak == 0 or 1 / 255 <= peak <= 1 + RANGE_TOLERANCE else peak)
    if peak < 2**14 and all(entry.is_widened for entry in statistics):
        return black, black + _UINT16_MAX
    tolerance = RANGE_TOLERANCE if "f" in kinds else 0
    levels = (level for level in _WHITE_LEVELS if level != 2**31 - 1 or "u" not in kinds)
    return black, black + next((level for level in levels if peak <= level * (1 + tolerance)), peak)


def _infer_black_level(low: float, high: float) -> float:
    return low if low < -RANGE_TOLERANCE * high else 0.0
