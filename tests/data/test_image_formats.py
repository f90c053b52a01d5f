"""Tests for high-bit-depth images, multi-frame files, uncommon formats and corrupt files."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from support import CLASSES, read_csv, write_domain

from cowa_plugin.data.decoding import drop_corrupt_images, load_resized_image
from cowa_plugin.data.directories import read_directory

GRAY_PIXELS = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)
COLOR_PIXELS = np.dstack([GRAY_PIXELS, GRAY_PIXELS.T, GRAY_PIXELS[::-1]])


def scale_to_white_level(pixels, white_level, dtype):
    values = pixels / 255 * white_level
    return (values if dtype == np.float32 else values.round()).astype(dtype)


def load_pixels(path):
    return np.asarray(load_resized_image(path, 8)).astype(int)


def write_and_load_gray_image(tmp_path, values, name="a.tif", **options):
    Image.fromarray(values).save(tmp_path / name, **options)
    return load_pixels(tmp_path / name)[..., 0]


def write_png(path, values):
    """Write `values` as a 16-bit RGB PNG, which Pillow cannot do."""

    def encode_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + header
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )


def write_tiff(path, values, deflate=False, planar=False):
    """Write the unsigned integers `values` as an 8 x 8 TIFF with any number of channels."""
    planes = np.moveaxis(values, 2, 0) if planar else [values]
    strips = [zlib.compress(plane.tobytes()) if deflate else plane.tobytes() for plane in planes]
    channels = values.size // 64
    sizes = tuple(map(len, strips))
    tags = ImageFileDirectory_v2()
    tags.update({256: 8, 257: 8, 258: (8 * values.itemsize,) * channels, 259: 8 if deflate else 1})
    tags.update({262: 2 if channels > 1 else 1, 277: channels, 278: 8, 279: sizes, 284: 2 if planar else 1})
    tags[273] = tuple(sum(sizes[:index]) for index in range(len(sizes)))
    with path.open("wb") as file:
        tags.save(file)
        file.writelines(strips)


@pytest.mark.parametrize(
    ("white_level", "dtype"),
    [
        *((2**bits - 1, np.uint16) for bits in (8, 10, 12, 14, 16)),
        *((2**bits - 1, np.int32) for bits in (8, 12, 16, 24, 31)),
        *((white_level, np.float32) for white_level in (1, 255, 4095, 65535)),
    ],
)
def test_high_bit_depth_image_decodes_to_8_bit_equivalent(tmp_path, white_level, dtype):
    for pixels in (GRAY_PIXELS, GRAY_PIXELS // 4 + 70):
        if white_level != 2**31 - 1 or pixels is GRAY_PIXELS:
            assert np.array_equal(
                write_and_load_gray_image(tmp_path, scale_to_white_level(pixels, white_level, dtype)), pixels
            )


def test_uint32_image_decodes_to_8_bit_equivalent(tmp_path):
    write_tiff(tmp_path / "a.tif", scale_to_white_level(GRAY_PIXELS, 2**32 - 1, np.uint32))
    assert np.array_equal(load_pixels(tmp_path / "a.tif")[..., 0], GRAY_PIXELS)


@pytest.mark.parametrize("white_level", [1023, 4095, 65535])
def test_high_bit_depth_color_image_decodes_to_8_bit_equivalent(tmp_path, white_level):
    values = scale_to_white_level(COLOR_PIXELS, white_level, np.uint16)
    write_png(tmp_path / "a.png", values)
    write_tiff(tmp_path / "raw.tif", values)
    write_tiff(tmp_path / "packed.tif", values, deflate=True)
    for name in ("a.png", "raw.tif", "packed.tif"):
        assert np.array_equal(load_pixels(tmp_path / name), COLOR_PIXELS)


def test_planar_color_tiff_is_decoded_correctly_or_rejected(tmp_path):
    write_tiff(
        tmp_path / "full.tif", scale_to_white_level(COLOR_PIXELS, 65535, np.uint16), deflate=True, planar=True
    )
    write_tiff(tmp_path / "raw.tif", scale_to_white_level(COLOR_PIXELS, 4095, np.uint16), planar=True)
    write_tiff(
        tmp_path / "twelve.tif",
        scale_to_white_level(COLOR_PIXELS, 4095, np.uint16),
        deflate=True,
        planar=True,
    )
    valid_domain, skipped = drop_corrupt_images(read_directory(tmp_path))
    assert "separate planes" in skipped[str(tmp_path / "twelve.tif")]
    assert tmp_path / "full.tif" in valid_domain.images
    assert all(np.array_equal(load_pixels(image), COLOR_PIXELS) for image in valid_domain.images)


def test_full_range_16_bit_image_keeps_its_scale(tmp_path):
    noise = np.random.default_rng(0).integers(0, 30_000, (8, 8)).astype(np.uint16)
    assert np.array_equal(write_and_load_gray_image(tmp_path, noise, "a.png"), (noise / 257).round())
    assert np.array_equal(
        write_and_load_gray_image(tmp_path, scale_to_white_level(GRAY_PIXELS // 20, 65535, np.uint16)),
        GRAY_PIXELS // 20,
    )
    write_png(tmp_path / "dark.png", scale_to_white_level(COLOR_PIXELS // 20, 65535, np.uint16))
    assert np.array_equal(load_pixels(tmp_path / "dark.png"), COLOR_PIXELS // 20)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_high_bit_depth_image_follows_exif_orientation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(
        write_and_load_gray_image(
            tmp_path, scale_to_white_level(np.rot90(GRAY_PIXELS), 4095, np.uint16), name, exif=exif
        ),
        GRAY_PIXELS,
    )


def test_decoding_handles_negative_and_missing_values(tmp_path):
    assert np.array_equal(
        write_and_load_gray_image(tmp_path, scale_to_white_level(GRAY_PIXELS, 4095, np.int32) - 1024),
        GRAY_PIXELS,
    )
    assert (
        np.abs(
            write_and_load_gray_image(tmp_path, scale_to_white_level(GRAY_PIXELS, 2, np.float32) - 1)
            - GRAY_PIXELS
        ).max()
        <= 3
    )
    for missing_value in (np.nan, -np.inf, -9999, -3.4e38, -0.01):
        values = scale_to_white_level(GRAY_PIXELS, 1, np.float32)
        values[0, 0] = missing_value
        assert np.array_equal(write_and_load_gray_image(tmp_path, values), GRAY_PIXELS)
    assert not write_and_load_gray_image(tmp_path, np.full((8, 8), np.nan, np.float32)).any()


def test_predict_gives_same_labels_for_every_bit_depth(run_cli, model_directory, dataset_root, tmp_path):
    labels_by_depth = []
    for white_level, dtype in [(255, np.uint8), (4095, np.uint16), (65535, np.uint16), (1, np.float32)]:
        directory = tmp_path / str(white_level)
        directory.mkdir()
        for index, image in enumerate(sorted(dataset_root.glob("night/*/*"))):
            pixels = np.asarray(Image.open(image).convert("L"))
            Image.fromarray(scale_to_white_level(pixels, white_level, dtype)).save(directory / f"{index}.tif")
        run_cli("predict", "--model", model_directory, "--images", directory, "--out", f"{white_level}.csv")
        labels_by_depth.append([row["label"] for row in read_csv(tmp_path / f"{white_level}.csv")])
    assert len(set(labels_by_depth[0])) > 1
    assert labels_by_depth == [labels_by_depth[0]] * 4


def test_directory_scan_accepts_uncommon_pillow_formats(tmp_path):
    color_image = Image.fromarray(COLOR_PIXELS)
    names = ["a.pnm", "b.jp2", "c.tga", "d.pcx"]
    for name in names:
        color_image.save(tmp_path / name)
    color_image.save(tmp_path / "no-suffix", "PNG")
    for name in ("model.h5", "paper.pdf", "LICENSE"):
        (tmp_path / name).write_text("not an image")
    images = read_directory(tmp_path).images
    assert [image.name for image in images] == [*names, "no-suffix"]
    assert all(np.array_equal(load_pixels(image), COLOR_PIXELS) for image in images)


def test_multi_frame_image_is_reported_as_corrupt(tmp_path):
    first_frame = Image.fromarray(COLOR_PIXELS)
    second_frame = Image.fromarray(255 - COLOR_PIXELS)
    for name in ("stack.tif", "film.gif", "film.png"):
        first_frame.save(tmp_path / name, save_all=True, append_images=[second_frame])
    first_frame.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[second_frame])
    thumbnails = [first_frame.resize((4, 4))]
    first_frame.save(tmp_path / "pyramid.tif", save_all=True, append_images=thumbnails, tiffinfo={254: 1})
    valid_domain, skipped = drop_corrupt_images(read_directory(tmp_path))
    assert [image.name for image in valid_domain.images] == ["phone.jpg", "pyramid.tif"]
    assert [reason[:17] for reason in skipped.values()] == ["2 pages or frames"] * 3
    assert np.array_equal(load_pixels(tmp_path / "pyramid.tif"), COLOR_PIXELS)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
@pytest.mark.parametrize("images", ["new", "list.txt"])
def test_truncated_avif_and_dangling_symlink_are_reported_as_corrupt(
    run_cli, model_directory, tmp_path, images
):
    write_domain(tmp_path / "new", CLASSES)
    avif_path = tmp_path / "new/ant/a.avif"
    Image.fromarray(COLOR_PIXELS).save(avif_path)
    avif_path.write_bytes(avif_path.read_bytes().partition(b"mdat")[0] + b"mdat" + b"\xff" * 999)
    (tmp_path / "new/bee/link.png").symlink_to("missing.png")
    (tmp_path / "list.txt").write_text("\n".join(map(str, tmp_path.glob("new/*/*"))))
    flags = ["predict", "--model", model_directory, "--images", images, "--out", "labels.csv"]
    exit_code, _, stderr = run_cli(*flags)
    assert exit_code == 1
    assert "2 of 6" in stderr
    assert "a.avif" in stderr
    assert "link.png" in stderr
    exit_code, stdout, _ = run_cli(*flags, "--skip-broken")
    assert exit_code == 0
    assert stdout.count("skipped: ") == 2
    assert len(read_csv(tmp_path / "labels.csv")) == 4
