"""Detect and open image files."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

from PIL import Image

from cowa_plugin import limits

_NON_IMAGE_FORMATS = {"BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "PALM", "PDF"}
# Pillow needs a plugin for these. They count as images, so that a missing plugin causes an error.
_PLUGIN_SUFFIXES = {".dcm", ".exr", ".heic", ".heif", ".hif", ".jxl"}


@cache
def _register_plugins() -> None:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Read the header of `path`, and raise `DecompressionBombError` if it exceeds the pixel limit."""
    _register_plugins()
    with Image.open(path) as image:
        if image.width * image.height > limits.MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        yield image


def suppress_size_warnings() -> AbstractContextManager[None]:
    """Ignore Pillow's large-image warning. Filters are process-wide, so enter this outside worker threads."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


@cache
def _get_image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    return {suffix for suffix, name in formats.items() if name not in _NON_IMAGE_FORMATS} | _PLUGIN_SUFFIXES


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _get_image_suffixes()


def is_ignored_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(path: Path) -> bool:
    """Test the suffix of `path`, or its content if it has none. A dangling symlink is a corrupt image."""
    if is_ignored_file(path.name):
        return False
    if path.suffix:
        return has_image_suffix(path.name)
    if not path.is_file():
        return path.is_symlink() and not path.exists()
    try:
        with open_image(path) as image:
            return image.format not in _NON_IMAGE_FORMATS
    except Exception as error:  # The exception type depends on the format.
        return isinstance(error, Image.DecompressionBombError)
