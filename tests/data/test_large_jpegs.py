"""Tests of which models decode a large JPEG at reduced scale."""

import numpy as np
from PIL import Image

from cowa_plugin.data.decoding import try_decode_image
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.models.importers.preprocessing import get_library_defaults, resolve_preprocessing


def test_large_jpeg_is_decoded_at_full_size_unless_stored_preprocessing_lacks_full_decoding(tmp_path):
    path = tmp_path / "large.jpg"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 333, 3), np.uint8)).save(path)
    imported = resolve_preprocessing([get_library_defaults("timm", crop=14)])
    stored = imported.to_dict()
    with Image.open(path) as image:
        expected = image.resize((16, 16), Image.Resampling.BILINEAR)
    assert np.array_equal(try_decode_image(path, Preprocessing.from_dict(stored)), expected)

    del stored["full_decoding"]
    legacy = Preprocessing.from_dict(stored)
    assert not np.array_equal(try_decode_image(path, legacy), expected)
    assert legacy.to_hashed_dict() == imported.to_hashed_dict(), "a finished job must still match"
