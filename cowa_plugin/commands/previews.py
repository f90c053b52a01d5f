"""Encode images for display in a browser."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from cowa_plugin.data.decoding import convert_to_rgb
from cowa_plugin.data.formats import open_image


def encode_preview(path: Path, intensity_range: Sequence[float] | None, max_size: int) -> bytes:
    """Return the whole image as a JPEG with no side over `max_size`, or `b""` if it cannot be decoded."""
    buffer = io.BytesIO()
    try:
        with open_image(path) as opened:
            scale = max_size / max(opened.size)
            opened.draft(None, (max(1, int(scale * opened.width)), max(1, int(scale * opened.height))))
            image = convert_to_rgb(opened, intensity_range)
            image.thumbnail((max_size, max_size), Image.Resampling.BILINEAR)
            image.save(buffer, "JPEG", quality=85, subsampling=0, comment="")
    except Exception:  # The file was deleted or damaged after training. The type depends on its format.
        return b""
    return buffer.getvalue()
