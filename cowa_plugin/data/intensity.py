"""Choose one intensity range for all images of a dataset that have more than 8 bits per channel."""

import json
import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import cache as memoize
from pathlib import Path
from statistics import median_low

from PIL import Image

from cowa_plugin import cache
from cowa_plugin.data.bit_depth import (
    RANGE_TOLERANCE,
    ValueStatistics,
    has_high_bit_depth,
    infer_intensity_range,
    read_high_bit_depth,
)
from cowa_plugin.data.domain import Domain, ImageSource, hash_image
from cowa_plugin.data.formats import open_image, suppress_size_warnings
from cowa_plugin.data.threads import map_in_threads
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError
from cowa_plugin.files import write_json
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash

logger = logging.getLogger(__name__)

_MIN_USED_FRACTION = 1 / 16  # Of the range. Below it, an image has fewer than 16 gray levels.
_statistics_by_fingerprint: dict[str, dict[int, ValueStatistics]] = {}


def resolve_intensity_range(preprocessing: Preprocessing, domain: Domain) -> Preprocessing:
    """Return `preprocessing` with the intensity range for `domain`.

    A range that is already set is kept, unless the values in `domain` prove that it has another bit depth.
    """
    current_range = preprocessing.intensity_range
    if current_range is None or not (statistics := _get_statistics(domain)):
        return preprocessing
    values = list(statistics.values())
    typical_peak = median_low(entry.high for entry in values)
    black, white = infer_intensity_range(values)
    if current_range:
        exceeds_range = typical_peak > 2 * current_range[1] - current_range[0]
        is_normalized = current_range[1] >= 255 and all(entry.is_normalized for entry in values)
        if exceeds_range or is_normalized:
            _warn_once(
                f"the model's intensity range is {current_range[0]:g} to {current_range[1]:g}, but these "
                f"images have another bit depth, so their own range is used: {black:g} to {white:g}"
            )
        else:
            black, white = current_range
    _check_range(domain, statistics, black, white)
    if typical_peak - black < _MIN_USED_FRACTION * (white - black):
        _warn_once(
            f"half of the images have no value above {typical_peak:g}, so they are nearly black in the "
            f"intensity range {black:g} to {white:g}; if their bit depth is lower, rescale them to that range"
        )
    return replace(preprocessing, intensity_range=(black, white))


def _check_range(domain: Domain, statistics: dict[int, ValueStatistics], black: float, white: float) -> None:
    """Reject images from 0 to 1 among integer images, and report values that the range clips."""
    has_integers = any(entry.kind != "f" for entry in statistics.values())
    margin = RANGE_TOLERANCE * (white - black)
    clipped_count = 0
    for index, entry in statistics.items():
        if has_integers and entry.is_normalized:
            raise CowaError(
                f"{domain.images[index]} has floats from 0 to 1, but other images have integers with more "
                "than 8 bits; a dataset has one intensity range, so save its images with one data type"
            )
        clipped_count += entry.high > white + margin or entry.low < black - margin
    if clipped_count:
        _warn_once(f"{clipped_count} images are clipped to the intensity range {black:g} to {white:g}")


@memoize
def _warn_once(message: str) -> None:
    logger.warning(message)


def _get_statistics(domain: Domain) -> dict[int, ValueStatistics]:
    """Return the statistics of each image with a high bit depth, by index."""
    if domain.fingerprint not in _statistics_by_fingerprint:
        with suppress_size_warnings():
            indices = [index for index, image in enumerate(domain.images) if _is_measurable(image)]
            statistics = _read_or_measure(domain.select_samples(indices)) if indices else []
        by_index = {index: entry for index, entry in zip(indices, statistics, strict=True) if entry}
        _statistics_by_fingerprint[domain.fingerprint] = by_index
    return _statistics_by_fingerprint[domain.fingerprint]


def _is_measurable(source: ImageSource) -> bool:
    """Test the header only. Decoding reports a corrupt image later."""
    if not isinstance(source, Path):
        return isinstance(source, Image.Image) and has_high_bit_depth(source)
    if source.suffix.lower() in (".jpg", ".jpeg"):
        return False
    try:
        with open_image(source) as image:
            return has_high_bit_depth(image)
    except Exception:  # The exception type depends on the format.
        return False


def _read_or_measure(domain: Domain) -> list[ValueStatistics | None]:
    def write_statistics(path: Path) -> None:
        with map_in_threads(_measure_image, domain.images) as results:
            statistics = list(results)
        for image, image_hash in zip(domain.images, domain.hashes, strict=True):
            if hash_image(image) != image_hash:
                raise CowaError(f"{image} changed while it was read; repeat the command")
        write_json(path, statistics)

    def read_statistics(path: Path) -> list[ValueStatistics | None]:
        return [entry and ValueStatistics(*entry) for entry in json.loads(path.read_bytes())]

    key = compute_hash(domain.fingerprint, compute_code_fingerprint(__name__))
    return cache.read_or_create(
        cache.get_entry_path("images", key, ".json"), write_statistics, read_statistics
    )


def _measure_image(source: ImageSource) -> ValueStatistics | None:
    try:
        with open_image(source) if isinstance(source, Path) else nullcontext(source) as image:
            values = read_high_bit_depth(image)
            return None if values is None else ValueStatistics.from_values(values)
    except MemoryError:
        raise
    except Exception:  # Decoding reports the corrupt image.
        return None
