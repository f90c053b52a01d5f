"""Tests for image decoding and for the training and test views."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import CLASSES, write_domain

from cowa_plugin import CowaError
from cowa_plugin.data.decoding import load_decoded_images
from cowa_plugin.data.directories import read_directory
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.inputs import FeatureBatchSource, ImageBatchSource
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.seeding import use_seed

CPU = torch.device("cpu")
GRAY_PIXELS = np.array([[0, 60], [120, 255]], np.uint8)


def make_rotated_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(GRAY_PIXELS)), {"exif": exif}


def make_transparent_image():
    return Image.fromarray(
        np.dstack([GRAY_PIXELS % 255, np.where(GRAY_PIXELS == 255, 0, 255).astype(np.uint8)])
    ), {}


@pytest.mark.parametrize(
    ("name", "image_and_options"),
    [
        ("gray.bmp", (Image.fromarray(GRAY_PIXELS), {})),
        ("palette.png", (Image.fromarray(GRAY_PIXELS).convert("P"), {})),
        ("cmyk.tif", (Image.fromarray(GRAY_PIXELS).convert("CMYK"), {})),
        ("16-bit.png", (Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {})),
        ("lossless.webp", (Image.fromarray(GRAY_PIXELS), {"lossless": True})),
        ("rotated.png", make_rotated_image()),
        ("transparent.png", make_transparent_image()),
    ],
)
def test_decoding_converts_image_to_upright_rgb(tmp_path, name, image_and_options):
    image, save_options = image_and_options
    image.save(tmp_path / name, **save_options)
    assert (
        load_decoded_images(Domain((tmp_path / name,), ("a",)), 2)[0].tolist()
        == np.dstack([GRAY_PIXELS] * 3).tolist()
    )


def test_decoding_error_lists_every_corrupt_image(tmp_path, empty_cache):
    write_domain(tmp_path / "domain", CLASSES)
    (tmp_path / "domain/ant/0.png").write_bytes(b"")
    (tmp_path / "domain/dog/0.png").write_bytes((tmp_path / "domain/dog/0.png").read_bytes()[:200])
    with pytest.raises(CowaError, match=r"2 of 4 .*ant.0\.png.*dog.0\.png"):
        load_decoded_images(read_directory(tmp_path / "domain"), 8)
    assert not list((empty_cache / "images").iterdir())


def test_decoding_is_repeated_only_when_images_change(tmp_path, capsys):
    write_domain(tmp_path / "domain", CLASSES)
    load_decoded_images(read_directory(tmp_path / "domain"), 8)
    assert "decoding" in capsys.readouterr().err
    load_decoded_images(read_directory(tmp_path / "domain"), 8)
    assert "decoding" not in capsys.readouterr().err
    Image.new("RGB", (18, 18), "red").save(tmp_path / "domain/ant/0.png")
    assert load_decoded_images(read_directory(tmp_path / "domain"), 8)[0, 0, 0].tolist() == [255, 0, 0]


def make_coordinate_images(flip):
    """Return 64 copies of an image whose red channel is the row index and green channel the column index."""
    pixels = np.dstack([*np.indices((16, 16)), np.zeros((16, 16))]).astype(np.uint8)
    return ImageBatchSource(
        pixels[None], np.zeros(64, int), CPU, Preprocessing(16, 12, (0,) * 3, (1 / 255,) * 3), flip
    )


def test_test_view_is_center_crop():
    view = make_coordinate_images(flip=True).test_view(torch.arange(2))
    assert view[1, 0, :, 0].tolist() == view[1, 1, 0].tolist() == pytest.approx(list(range(2, 14)))


@pytest.mark.parametrize("flip", [False, True])
def test_train_view_uses_separate_crop_and_flip_per_image(flip):
    with use_seed(0):
        view = make_coordinate_images(flip).train_view(torch.arange(64))
    assert view.is_contiguous(memory_format=torch.channels_last)
    assert set(view[:, 0, 0, 0].round().tolist()) == {0, 1, 2, 3, 4}
    assert set((view[:, 1, 0, -1] - view[:, 1, 0, 0]).round().tolist()) == ({-11, 11} if flip else {11})


def test_second_view_is_smaller_crop():
    images = make_coordinate_images(flip=False)
    second_view = images.second_view(images.train_view(torch.arange(64)))
    assert second_view.shape == (64, 3, 12, 12)
    assert (second_view[:, 0, -1, 0] - second_view[:, 0, 0, 0]).tolist() == pytest.approx(
        [11 * 12 / 16] * 64, abs=0.2
    )


def test_feature_views_apply_dropout_once_and_twice():
    features = FeatureBatchSource(np.ones((50, 400), np.float32), np.arange(50), CPU)
    with use_seed(0):
        view = features.train_view(torch.arange(50))
        assert (view == 0).float().mean().item() == pytest.approx(0.2, abs=0.02)
        assert (features.second_view(view) == 0).float().mean().item() == pytest.approx(0.36, abs=0.02)
