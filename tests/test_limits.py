"""Tests that oversized inputs are rejected within a small memory and CPU time budget."""

import json
import shutil
import struct
import sys
import zlib

import pytest
from processes import run_python

from cowa_plugin import limits

# The resource limits exclude the imports, whose cost depends on the torch build.
RESOURCE_LIMITED_SCRIPT = """
import re, resource, sys, time
import cowa_plugin.cli, cowa_plugin.commands.adapt, torch
torch.set_num_threads(1)
memory = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) + 400 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
sys.exit(cowa_plugin.cli.main())
"""


def write_oversized_image(directory, model_directory):
    def encode_png_chunk(chunk_type, data):
        return (
            struct.pack(">I", len(data))
            + chunk_type
            + data
            + struct.pack(">I", zlib.crc32(chunk_type + data))
        )

    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 13_300, 13_300, 8, 2, 0, 0, 0))
    (directory / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_png_chunk(b"IDAT", zlib.compress(bytes(9999)))
    )
    return ["--images", directory], f"{limits.MAX_PIXEL_COUNT:,} pixels"


def write_oversized_list(directory, model_directory):
    with (directory / "list.txt").open("wb") as file:
        file.truncate(8 * limits.MAX_LIST_BYTES)
    return ["--images", directory / "list.txt"], f"{limits.MAX_LIST_BYTES:,} bytes"


def write_too_many_lines(directory, model_directory):
    (directory / "list.txt").write_text("a.png 0\n" * (limits.MAX_IMAGE_COUNT + 1))
    return ["--images", directory / "list.txt"], f"{limits.MAX_IMAGE_COUNT:,} lines"


def write_too_many_classes(directory, model_directory):
    (directory / "names.txt").write_text("\n".join(map(str, range(limits.MAX_CLASS_COUNT + 1))))
    return ["--class-names", directory / "names.txt"], f"{limits.MAX_CLASS_COUNT:,} classes"


def write_oversized_resize(directory, model_directory):
    metadata = json.loads((shutil.copytree(model_directory, directory / "model") / "model.json").read_text())
    metadata["preprocessing"]["resize"] = 100_000
    (directory / "model/model.json").write_text(json.dumps(metadata))
    return ["--model", directory / "model"], f"{limits.MAX_IMAGE_SIZE:,} pixels per side"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "write_input",
    [
        write_oversized_image,
        write_oversized_list,
        write_too_many_lines,
        write_too_many_classes,
        write_oversized_resize,
    ],
)
def test_adapt_rejects_oversized_input_with_bounded_resources(
    model_directory, dataset_root, tmp_path, write_input
):
    flags, expected_message = write_input(tmp_path, model_directory)
    default_arguments = [
        "adapt",
        "--model",
        model_directory,
        "--images",
        dataset_root / "night",
        "--device",
        "cpu",
        "--out",
        tmp_path / "out",
    ]
    process = run_python("-c", RESOURCE_LIMITED_SCRIPT, *default_arguments, *flags, check=False)
    assert process.returncode == 1
    assert f"more than {expected_message}, which is the limit" in process.stderr.splitlines()[-1]


def test_directory_scan_enforces_image_limit(run_adapt, dataset_root, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_COUNT", 5)
    assert "more than 5 images" in run_adapt(dataset_root / "night")[2]
