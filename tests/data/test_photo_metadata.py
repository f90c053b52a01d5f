"""Tests for photos with malformed EXIF data, and for HEIC photos."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from cowa_plugin.data.decoding import try_decode_image

PIXELS = np.dstack([np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)] * 3)


def encode_exif(orientation, *extra_entries):
    entries = [(274, 3, 1, struct.pack("<I", orientation)), *extra_entries]
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_when_another_tag_is_malformed(tmp_path, orientation):
    ascii_resolution = (282, 2, 3, b"72\0\0")
    Image.fromarray(PIXELS).save(tmp_path / "valid.jpg", exif=encode_exif(orientation))
    Image.fromarray(PIXELS).save(tmp_path / "malformed.jpg", exif=encode_exif(orientation, ascii_resolution))
    with Image.open(tmp_path / "valid.jpg") as image:
        assert np.array_equal(try_decode_image(tmp_path / "malformed.jpg", 8), ImageOps.exif_transpose(image))


def test_corrupt_exif_block_is_ignored(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(try_decode_image(tmp_path / "a.png", 8), PIXELS)


def test_heic_plugin_is_registered_when_installed(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.fromarray(PIXELS)).save(tmp_path / "a.heic", quality=-1, chroma=444)
    assert np.abs(try_decode_image(tmp_path / "a.heic", 8).astype(int) - PIXELS).max() <= 2
