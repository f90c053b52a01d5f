"""Decode images to square RGB arrays, and cache them for fine-tuning, which reads them every epoch."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base

from cowa_plugin import cache, limits
from cowa_plugin.data.arrays import create_array_file, read_array
from cowa_plugin.data.bit_depth import read_high_bit_depth, to_uint8
from cowa_plugin.data.domain import Domain, ImageSource, hash_image
from cowa_plugin.data.formats import open_image, suppress_size_warnings
from cowa_plugin.data.intensity import resolve_intensity_range
from cowa_plugin.data.threads import map_in_threads
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.files import write_json
from cowa_plugin.fingerprints import compute_code_fingerprint, compute_hash
from cowa_plugin.progress import create_progress_bar

_PREFETCH_COUNT = 32  # Images per thread, so that one large file does not stall the other threads.
_TIFF_SUBFILE_TYPE_TAG = 254
_THUMBNAIL_OR_MASK_BITS = 0b101
_TRANSPOSITION_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _read_transposition(image: Image.Image) -> Image.Transpose | None:
    """Read the EXIF orientation. `ImageOps.exif_transpose` also rewrites all tags, and fails on a bad one."""
    try:
        return _TRANSPOSITION_BY_ORIENTATION.get(image.getexif().get(Base.Orientation, 1))
    except Exception:  # Viewers ignore a corrupt EXIF block. Its exception type depends on the damage.
        return None


def convert_to_rgb(image: Image.Image, intensity_range: Sequence[float] | None = ()) -> Image.Image:
    """Convert `image` to 8-bit RGB, with its EXIF orientation applied and transparency over white."""
    values = read_high_bit_depth(image, is_legacy=intensity_range is None)
    if values is None or image.format != "PPM":
        image.load()  # A PNG's EXIF block may follow its pixels, and loading a TIFF applies its orientation.
    transposition = _read_transposition(image)
    if values is not None:
        image_uint8 = Image.fromarray(to_uint8(values, intensity_range))
        if image.mode == "RGBA":
            image_uint8.putalpha(image.getchannel("A"))
        image = image_uint8
    if transposition is not None:
        image = image.transpose(transposition)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _count_frames(image: Image.Image) -> int:
    """Count pages or frames, excluding MPO depth maps, PSD layers, and TIFF thumbnails and masks."""
    if image.format in ("MPO", "PSD") or not getattr(image, "is_animated", False):
        return 1
    if image.format != "TIFF":
        return getattr(image, "n_frames", 1)
    page_types = [page.getexif().get(_TIFF_SUBFILE_TYPE_TAG, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return 1 + sum(not page_type & _THUMBNAIL_OR_MASK_BITS for page_type in page_types[1:])


def _to_preprocessing(size: int | Preprocessing) -> Preprocessing:
    return Preprocessing(size, size) if isinstance(size, int) else size


def load_resized_image(image: ImageSource, size: int | Preprocessing) -> Image.Image:
    """Return `image` as an RGB square. `size` is the side in pixels, or a model's preprocessing."""
    preprocessing = _to_preprocessing(size)
    if isinstance(image, Path):
        with open_image(image) as opened:
            if (frame_count := _count_frames(opened)) > 1:
                raise ValueError(f"{frame_count} pages or frames; save each as a separate file")
            if not preprocessing.full_decoding:
                opened.draft(None, (4 * preprocessing.resize,) * 2)  # Decode a large JPEG at reduced scale.
            return load_resized_image(opened, preprocessing)
    return preprocessing.resize_image(convert_to_rgb(image, preprocessing.intensity_range))


def try_decode_image(image: ImageSource, size: int | Preprocessing) -> np.ndarray | str:
    """Return the pixels of `load_resized_image`, or an error message if decoding fails."""
    try:
        return np.asarray(load_resized_image(image, size))
    except Image.DecompressionBombError:
        return f"more than {limits.MAX_PIXEL_COUNT:,} pixels, which is the limit"
    except UnidentifiedImageError:
        return "empty, or in no format that Pillow reads"
    except MemoryError:
        raise
    except Exception as error:  # The exception type for a corrupt file depends on the format.
        return getattr(error, "strerror", None) or summarize_exception(error)


def try_decode_hashed_image(
    image: ImageSource, image_hash: str, size: int | Preprocessing
) -> np.ndarray | str:
    """Like `try_decode_image`, but fail unless `image` still has `image_hash`, the key of its cache entry."""
    result = try_decode_image(image, size)
    is_changed = isinstance(image, Path) and not isinstance(result, str) and hash_image(image) != image_hash
    return "changed during the run; repeat the command" if is_changed else result


def _decode_images(
    domain: Domain, size: int | Preprocessing, on_pixels: Callable[[bytes], object]
) -> dict[int, str]:
    """Pass each decoded image to `on_pixels`, and return the error messages by image index."""
    errors = {}
    with (
        suppress_size_warnings(),
        create_progress_bar("decoding", len(domain.images), "image") as bar,
        map_in_threads(
            lambda pair: try_decode_hashed_image(*pair, size),
            zip(domain.images, domain.hashes, strict=True),
            _PREFETCH_COUNT,
        ) as results,
    ):
        for index, result in enumerate(results):
            if isinstance(result, str):
                errors[index] = result
            else:
                on_pixels(result.tobytes())
            bar.update()
    return errors


def raise_if_corrupt(domain: Domain, errors: Mapping[int, str]) -> None:
    """Raise a `CowaError` that lists `errors`, the decoding errors by image index, if there are any."""
    if errors:
        descriptions = sorted(f"{domain.images[index]} ({message})" for index, message in errors.items())
        raise CowaError(
            f"{len(errors)} of {len(domain.images)} images cannot be decoded, "
            f"and `skip_broken` excludes them: {', '.join(descriptions)}"
        )


def _get_cache_path(domain: Domain, key: object, suffix: str) -> Path:
    return cache.get_entry_path(
        "images", compute_hash(domain.fingerprint, key, compute_code_fingerprint(__name__)), suffix
    )


def load_decoded_images(domain: Domain, size: int | Preprocessing) -> np.ndarray:
    """Return the images of `domain` as a cached N x size x size x 3 uint8 array."""
    preprocessing = resolve_intensity_range(_to_preprocessing(size), domain)
    shape = (len(domain.images), preprocessing.resize, preprocessing.resize, 3)

    def write_images(path: Path) -> None:
        with create_array_file(path, shape, np.uint8) as file:
            raise_if_corrupt(domain, _decode_images(domain, preprocessing, file.write))

    cache_path = _get_cache_path(domain, preprocessing.get_resize_parameters(), ".npy")
    return cache.read_or_create(cache_path, write_images, read_array)


def find_corrupt_images(domain: Domain) -> dict[int, str]:
    """Return the decoding errors by image index. Pixels are discarded, so a small size suffices."""

    def write_indices(path: Path) -> None:
        write_json(path, list(_decode_images(domain, 8, lambda pixels: None)))

    cache_path = _get_cache_path(domain, "broken", ".json")
    indices = cache.read_or_create(cache_path, write_indices, lambda path: json.loads(path.read_bytes()))
    # These are decoded again, since a file may have been missing or incomplete only temporarily.
    with suppress_size_warnings():
        results = {
            index: try_decode_hashed_image(domain.images[index], domain.hashes[index], 8) for index in indices
        }
    return {index: result for index, result in results.items() if isinstance(result, str)}


def drop_corrupt_images(
    domain: Domain, find_errors: Callable[[Domain], Mapping[int, str]] = find_corrupt_images
) -> tuple[Domain, dict[str, str]]:
    """Return `domain` without its corrupt images, and their error messages by path."""
    errors = find_errors(domain)
    if len(errors) == len(domain.images):
        raise CowaError(f"no image can be decoded; {domain.images[0]} is the first ({errors[0]})")
    skipped = {str(domain.images[index]): message for index, message in errors.items()}
    valid_indices = [index for index in range(len(domain.images)) if index not in errors]
    return domain.select_samples(valid_indices), skipped
