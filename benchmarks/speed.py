"""Time and peak memory of every command and Python call, on small and large synthetic inputs.

Command times cover the entire process, and Python call times exclude imports. The cache is empty except in
rows labeled "cached". "Plain" is the float32 PyTorch baseline in `plain.py`. Use an otherwise idle machine.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import numpy as np
from PIL import Image

WORKLOADS_PATH = Path(__file__).with_name("workloads.py").absolute()
CLASS_COUNT = 8


class Step(NamedTuple):
    arguments: list[object]
    label: str = ""
    """Empty for an unreported setup command, and for a workload, which prints its own labels."""
    cached: bool = False


def make_cli_step(command_line: str, label: str = "", cached: bool = False) -> Step:
    return Step(["-m", "cowa_plugin", *command_line.split()], label, cached)


def make_api_step(name: str, *arguments: object) -> Step:
    return Step([WORKLOADS_PATH, name, *arguments])


def write_images(directory: str, indices: range) -> None:
    """Write 640 x 480 JPEGs into `directory`, with one blurred pattern per class."""
    patterns = np.random.default_rng(0).uniform(0, 255, (CLASS_COUNT, 12, 16, 3))
    for index in indices:
        path = Path(directory, f"class{index % CLASS_COUNT}", f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(zlib.crc32(bytes(path))).normal(0, 60, patterns.shape[1:])
        pixels = (patterns[index % CLASS_COUNT] + noise).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((640, 480)).save(path)


def iter_startup_steps(device: str) -> Iterator[Step]:
    run_command = f"run --method cowa --setting pda --device {device}"
    yield Step(["-c", "import torch"], "`import torch`")
    yield make_cli_step("--help", "`cowa --help`")
    yield make_cli_step("list methods", "`cowa list methods`")
    yield make_cli_step(run_command, "`cowa run`, the quick-start example")
    yield make_cli_step(run_command, "The same command, already finished", cached=True)
    yield make_cli_step("report runs", "`cowa report` of it")


def _write_user_labels(queries_path: Path, labels_path: Path) -> None:
    """Label the first 20 queries with the names of their directories."""
    with queries_path.open(newline="") as file:
        paths = [row["path"] for row in csv.DictReader(file)][:20]
    labels_path.write_text("path,label\n" + "".join(f"{path},{Path(path).parent.name}\n" for path in paths))


def iter_user_data_steps(device: str, count: int) -> Iterator[Step]:
    adapt_command = f"adapt --model model --images data/new --device {device}"
    predict_command = f"predict --model out --device {device}"
    run_flags = f"--dataset folder --root data --source old --target new --preset dino --device {device}"
    write_images("data/old", range(count))
    write_images("data/new", range(count))
    yield make_cli_step(f"train --images data/old --device {device} --out model", "`cowa train`")
    # The cache contains only the source features, which `run` and `study` will need.
    yield make_cli_step(f"{adapt_command} --out out", "`cowa adapt`", cached=True)
    yield make_cli_step("report out", "`cowa report` of it", cached=True)
    _write_user_labels(Path("out/questions.csv"), Path("answers.csv"))
    yield make_cli_step(
        f"{adapt_command} --labels answers.csv --out answered",
        "Again with 20 user labels, cached",
        cached=True,
    )
    yield make_cli_step(
        f"{adapt_command} --setting opda --out open", "Again with `--setting opda`, cached", cached=True
    )
    yield make_cli_step(
        f"{adapt_command} --guide clip --out guided",
        "Again with `--guide clip`, teacher features uncached",
        cached=True,
    )
    write_images("data/new", range(count, count + max(1, count // 100)))
    yield make_cli_step(f"{adapt_command} --out grown", "Again with 1% more images", cached=True)
    yield make_cli_step(
        f"{predict_command} --images data/new --out cached.csv", "`cowa predict`, cached", cached=True
    )
    evaluate_command = f"evaluate --model out --baseline model --images data/new --device {device}"
    yield make_cli_step(evaluate_command, "`cowa evaluate` with a baseline, cached", cached=True)
    yield make_cli_step(f"run {run_flags} --method cowa+", "`cowa run`, cached", cached=True)
    yield make_cli_step(f"study confidence {run_flags}", "`cowa study confidence`, cached", cached=True)
    yield make_cli_step("cache clear", "`cowa cache clear`", cached=True)
    yield make_cli_step(f"{predict_command} --images data/new --out all.csv", "`cowa predict`")
    yield make_cli_step(
        f"{predict_command} --images data/new/class0/0.jpg --out one.csv", "`cowa predict`, one image"
    )
    yield make_api_step("measure_plain_prediction", device, "data/new")


def iter_export_steps(device: str, backbone: str) -> Iterator[Step]:
    write_images("data", range(16))
    yield make_cli_step(f"train --images data --backbone {backbone} --epochs 1 --device {device} --out model")
    yield make_cli_step("export --model model --out model.onnx", "`cowa export` to ONNX")
    if backbone != "small-cnn":  # It has no third-party architecture to export a state dict for.
        yield make_cli_step("export --model model --out model.pth", "`cowa export` to a state dict")
    yield make_api_step("measure_serialization", "model")


def iter_embedding_steps(device: str, count: int) -> Iterator[Step]:
    yield make_api_step("measure_embedding_adapter", device, count)


def iter_frozen_steps(device: str, count: int) -> Iterator[Step]:
    write_images("data", range(count))
    yield make_api_step("measure_frozen_adaptation", device, "data")


def iter_jmds_steps(device: str, count: int, class_count: int) -> Iterator[Step]:
    yield make_api_step("measure_jmds", device, count, class_count)
    if count * class_count < 10**7:
        yield make_api_step("measure_plain_jmds", device, count, class_count)


def iter_fine_tuning_steps(device: str, count: int) -> Iterator[Step]:
    write_images("source", range(16))
    yield make_cli_step(
        "train --images source --backbone resnet50.tv_in1k --freeze-backbone --epochs 1 --out model"
    )
    write_images("data", range(count))
    adapt_command = f"adapt --model model --images data --method cowa-jmds --epochs 1 --device {device}"
    for preset in ("last-stage", "paper"):
        yield make_cli_step(
            f"{adapt_command} --preset {preset} --out {preset}", f"`cowa adapt --preset {preset}`"
        )
    yield make_api_step("measure_fine_tuning", device, "data")
    if count < 100:
        yield make_api_step("measure_plain_epoch", device, "data")


class BenchmarkGroup(NamedTuple):
    title: str
    iter_steps: Callable[..., Iterator[Step]]
    columns: dict[str, tuple[object, ...]]
    """The arguments of `iter_steps` after the device, from the smallest input to the largest."""


def _make_count_columns(unit: str, *counts: int) -> dict[str, tuple[object, ...]]:
    return {f"{count:,} {unit}": (count,) for count in counts}


def _make_shape_columns(*shapes: tuple[int, int]) -> dict[str, tuple[object, ...]]:
    return {f"{count:,} x {class_count}": (count, class_count) for count, class_count in shapes}


DEFAULT_GROUPS = {
    "start-up": BenchmarkGroup("Command", iter_startup_steps, {"Process": ()}),
    "own-data": BenchmarkGroup(
        "With the defaults", iter_user_data_steps, _make_count_columns("images", 64, 1000)
    ),
    "models": BenchmarkGroup(
        "Saved models",
        iter_export_steps,
        {"`small-cnn`": ("small-cnn",), "DINOv2 ViT-S/14": ("vit_small_patch14_dinov2",)},
    ),
    "embeddings": BenchmarkGroup(
        "256 dimensions, 100 classes", iter_embedding_steps, _make_count_columns("embeddings", 2000, 20_000)
    ),
    "python-images": BenchmarkGroup(
        "A frozen ResNet-50", iter_frozen_steps, _make_count_columns("images", 64, 512)
    ),
    "jmds": BenchmarkGroup(
        "Samples x classes", iter_jmds_steps, _make_shape_columns((4400, 65), (55_388, 12), (20_000, 345))
    ),
    "fine-tuning": BenchmarkGroup(
        "An epoch of `cowa-jmds`, ResNet-50", iter_fine_tuning_steps, _make_count_columns("images", 64, 192)
    ),
}
GROUPS = DEFAULT_GROUPS | {
    "huge-embeddings": DEFAULT_GROUPS["embeddings"]._replace(
        columns=_make_count_columns("embeddings", 20_000, 200_000)
    ),
    "huge-jmds": DEFAULT_GROUPS["jmds"]._replace(columns=_make_shape_columns((175_000, 345))),
}


def measure_step(step: Step) -> tuple[dict[str, float], float]:
    """Run `step`, and return the seconds by row label and the peak memory in gigabytes."""
    if not step.cached:
        shutil.rmtree("cache", ignore_errors=True)
    environment = os.environ | {"COWA_CACHE": "cache", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, step.arguments)], env=environment, stdout=stdout, stderr=stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        timings = {step.label: time.perf_counter() - start_time} if step.label else {}
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{step.arguments} failed:\n{stderr.read()}")
        if step.arguments[0] == WORKLOADS_PATH:
            timings = {label: float(seconds) for label, seconds in csv.reader(stdout)}
    return timings, usage.ru_maxrss * 1024 / 1e9


def run_benchmark(group: BenchmarkGroup, device: str, smallest_only: bool) -> str:
    """Measure the steps of `group`, and return a Markdown table."""
    columns = list(group.columns)[: 1 if smallest_only else None]
    cells: dict[str, dict[str, str]] = {}
    peak_by_label: dict[str, float] = {}
    for column in columns:
        with TemporaryDirectory() as directory, chdir(directory):
            for step in group.iter_steps(device, *group.columns[column]):
                timings, peak_memory = measure_step(step)
                for label, seconds in timings.items():
                    cells.setdefault(label, {})[column] = f"{seconds:.{2 if seconds < 10 else 1}f}"
                    peak_by_label[label] = max(peak_memory, peak_by_label.get(label, 0))
    lines = [
        [group.title, *(f"{column}, s" for column in columns), "GB"],
        ["---", *["--:"] * (len(columns) + 1)],
        *(
            [label, *(row.get(column, "") for column in columns), f"{peak_by_label[label]:.1f}"]
            for label, row in cells.items()
        ),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=list(DEFAULT_GROUPS), help="default: all but huge-*"
    )
    parser.add_argument("--smallest", action="store_true", help="time only each group's smallest input")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for name in options.only:
        print(run_benchmark(GROUPS[name], options.device, options.smallest), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
