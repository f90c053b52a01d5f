"""Tests that images with more than 8 bits share one intensity range, which is stored with the model."""

import json
import pickle
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import read_csv

from cowa_plugin import Adapter, CowaError, load_model
from cowa_plugin.data.decoding import load_decoded_images, try_decode_image
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.views import Preprocessing

GRADIENT = np.linspace(2000, 3999, 64).reshape(8, 8).astype(np.uint16)
TWELVE_BIT = Preprocessing(8, 8, intensity_range=(0, 4095))


def decode_constant_images(directory, values, dtype, preprocessing=None):
    """Return the 8-bit value of an image with each of `values`, when they are decoded as one dataset."""
    paths = tuple(directory / f"{index}.tif" for index in range(len(values)))
    for path, value in zip(paths, values, strict=True):
        Image.fromarray(np.full((8, 8), value, dtype)).save(path)
    return load_decoded_images(Domain(paths, ("",) * len(paths)), preprocessing or 8)[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([900, 3600], np.uint16, [56, 224]),
        ([0, 1024, 3600], np.uint16, [0, 64, 224]),
        ([257 * 10, 257 * 40], np.uint16, [10, 40]),
        ([200.0, 3600.0], np.float32, [12, 224]),
        ([0.002, 0.8], np.float32, [1, 204]),
        ([-1024, 0, 3071], np.int32, [0, 64, 255]),
    ],
)
def test_dataset_has_one_intensity_range(tmp_path, values, dtype, expected):
    assert decode_constant_images(tmp_path, values, dtype) == expected


def test_stored_range_applies_to_dark_image(tmp_path):
    assert decode_constant_images(tmp_path, [900], np.uint16, TWELVE_BIT) == [56]


@pytest.mark.parametrize(("values", "dtype"), [([14400, 57600], np.uint16), ([0.22, 0.88], np.float32)])
def test_stored_range_is_replaced_when_bit_depth_differs(tmp_path, caplog, values, dtype):
    assert decode_constant_images(tmp_path, values, dtype, TWELVE_BIT) == [56, 224]
    assert "another bit depth" in caplog.text


def test_dataset_is_rejected_when_it_mixes_normalized_floats_and_integers(tmp_path):
    Image.fromarray(GRADIENT).save(tmp_path / "a.tif")
    Image.fromarray(np.full((8, 8), 0.5, np.float32)).save(tmp_path / "b.tif")
    with pytest.raises(CowaError, match=r"b\.tif has floats from 0 to 1"):
        load_decoded_images(Domain((tmp_path / "a.tif", tmp_path / "b.tif"), ("", "")), 8)


def test_earlier_preprocessing_scales_each_image_separately(tmp_path):
    stored = Preprocessing.from_dict({"resize": 8, "crop": 8, "mean": [0.5], "std": [0.5]})
    assert decode_constant_images(tmp_path, [900, 3600], np.uint16, stored) == [224, 224]
    assert Preprocessing.from_dict(stored.to_dict()) == stored
    pickled = replace(TWELVE_BIT)
    del vars(pickled)["intensity_range"]
    assert pickle.loads(pickle.dumps(pickled)).intensity_range is None


def encode_gray_alpha_png(values):
    def encode_chunk(tag, content):
        return struct.pack(">I", len(content)) + tag + content + struct.pack(">I", zlib.crc32(tag + content))

    rows = np.dstack([values, np.full_like(values, 65535)]).astype(">u2")
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 4, 0, 0, 0))
    pixels = encode_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + encode_chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "content",
    [
        encode_gray_alpha_png(GRADIENT),
        b"P6 8 8 65535\n" + GRADIENT.repeat(3).astype(">u2").tobytes(),
        b"P6 8 8 4095\n" + GRADIENT.repeat(3).astype(">u2").tobytes(),
        b"P5 8 8 4095\n" + GRADIENT.astype(">u2").tobytes(),
        b"P3 8 8 65535\n" + " ".join(map(str, GRADIENT.repeat(3))).encode(),
    ],
    ids=["gray and alpha", "PPM", "12-bit PPM", "12-bit PGM", "plain PPM"],
)
def test_twelve_bit_values_decode_equally_in_every_container(tmp_path, content):
    (tmp_path / "image").write_bytes(content)
    expected = np.dstack([(GRADIENT / 4095 * 255).round()] * 3)
    assert np.array_equal(try_decode_image(tmp_path / "image", 8), expected)


def write_brightness_classes(directory, image_count):
    generator = np.random.default_rng(image_count)
    for name, peak in (("dark", 900), ("bright", 3600)):
        (directory / name).mkdir(parents=True)
        for index in range(image_count):
            pixels = generator.uniform(0.7, 1, (16, 16)) * peak
            Image.fromarray(pixels.astype(np.uint16)).save(directory / name / f"{index}.png")


def test_train_stores_range_that_predict_applies(run_cli, tmp_path):
    write_brightness_classes(tmp_path / "source", 30)
    write_brightness_classes(tmp_path / "target", 3)
    run_cli("train", "--images", "source", "--backbone", "small-cnn", "--epochs", 10, "--out", "model")
    description = json.loads((tmp_path / "model/model.json").read_text())
    assert description["preprocessing"]["intensity_range"] == [0, 4095]
    for name in ("dark", "bright"):
        run_cli("predict", "--model", "model", "--images", f"target/{name}", "--out", f"{name}.csv")
        assert [row["label"] for row in read_csv(tmp_path / f"{name}.csv")] == [name] * 3


def test_adaptation_stores_range_when_model_has_none(run_adapt, model_directory, tmp_path):
    write_brightness_classes(tmp_path / "target", 3)
    assert "intensity range 0 to 4095" in run_adapt("target")[1]
    adapter = Adapter(epochs=0).fit(load_model(model_directory)[0], tmp_path / "target")
    for model in (load_model(tmp_path / "out/model")[0], adapter.model_):
        assert model.backbone.preprocessing.intensity_range == (0, 4095)
