"""Measure a library's image transform on probe images, and compare a `Preprocessing` with it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cowa_plugin.data.views import RESIZE_MODES, Preprocessing
from cowa_plugin.errors import CowaError

Transform = Callable[[Image.Image], Tensor]
"""Maps an image to a C x H x W input."""
# (height, width) of the noise images. They cover both orientations, upsampling and downsampling.
_PROBE_SHAPES = ((37, 59), (431, 302), (45, 52))
_MAX_RESIZE_RATIO = 2  # The size before the crop, divided by the crop size.
_PIXEL_TOLERANCE = 0.1 / 255


def normalize_center_crop(pixels: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """Convert the H x W x 3 `pixels` of a resized image to a 3 x crop x crop input."""
    start = preprocessing.get_crop_offset(preprocessing.resize)
    center = slice(start, start + preprocessing.crop)
    values = torch.tensor(pixels[center, center]) / 255
    return ((values - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)).permute(2, 0, 1)


def _run_probes(transform: Transform, is_grayscale: bool) -> list[tuple[Image.Image, Tensor]]:
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(0, 256, (*shape, 3), np.uint8)) for shape in _PROBE_SHAPES]
    images = [image.convert("L" if is_grayscale else "RGB") for image in images]
    return [(image.convert("RGB"), transform(image)) for image in images]


def _matches_probes(preprocessing: Preprocessing, probes: list[tuple[Image.Image, Tensor]]) -> bool:
    tolerance = _PIXEL_TOLERANCE / min(preprocessing.std)
    for image, expected in probes:
        actual = normalize_center_crop(np.asarray(preprocessing.resize_image(image)), preprocessing)
        if actual.shape[1:] != expected.shape[1:] or (actual - expected).abs().max() > tolerance:
            return False
    return True


def check_transform(preprocessing: Preprocessing, transform: Transform, transform_name: str) -> None:
    """Raise a `CowaError` unless `preprocessing` gives the same inputs as `transform`."""
    if not _matches_probes(preprocessing, _run_probes(transform, preprocessing.grey)):
        raise CowaError(
            f"{transform_name} is not supported: on a probe image it differs from {preprocessing}; "
            "set `input_size`, `resize`, `resize_mode`, `mean` and `std` to use other values"
        )


def measure_transform(transform: Transform, transform_name: str, declared: Preprocessing) -> Preprocessing:
    """Return the preprocessing that reproduces `transform`, or raise a `CowaError` if there is none.

    `declared` gives the interpolation, the crop rounding and the channel count. Its `mean` and `std` are
    kept if they equal the measured ones, which have float32 rounding errors.
    """
    probes = _run_probes(transform, declared.grey)
    crop = probes[0][1].shape[-1]
    black, white = (
        transform(Image.new("L" if declared.grey else "RGB", (64, 64), color))[:, crop // 4, crop // 2]
        for color in ("black", "white")
    )
    std = 1 / (white - black).double().expand(3)
    measured = torch.stack([-black * std, std])
    if not torch.allclose(measured, torch.tensor([declared.mean, declared.std]).double(), atol=1e-6):
        declared = replace(declared, mean=tuple(measured[0].tolist()), std=tuple(measured[1].tolist()))
    for resize, resize_mode in product(range(crop, _MAX_RESIZE_RATIO * crop + 1), RESIZE_MODES):
        candidate = replace(declared, resize=resize, crop=crop, resize_mode=resize_mode)
        if _matches_probes(candidate, probes):
            return candidate
    raise CowaError(
        f"{transform_name} is not supported: no resize, square center crop and RGB normalization reproduces "
        "its output on a probe image. Set `model` to a module:function whose model applies the other steps, "
        "such as a channel flip or padding, and set `input_size`, `resize`, `mean` and `std`"
    )
