"""Synthetic data and helper functions shared by the tests."""

import csv
import shutil
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cowa_plugin import Adapter, host
from cowa_plugin.bench.evaluate import build_baseline
from cowa_plugin.bench.experiment import Experiment
from cowa_plugin.bench.planner import ExperimentPlanner
from cowa_plugin.engine.loop import run_training
from cowa_plugin.methods import METHODS, SourceDataMethod
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.pseudo_labels import PseudoLabeler, SideInformation, TargetOutputs
from cowa_plugin.records.results import Result
from cowa_plugin.scoring import UNLABELED
from cowa_plugin.scoring.pca import EMBEDDING_DIM, build_embeddings, fit_pca

CLASSES = ("ant", "bee", "cat", "dog")
METHOD_SETTINGS = [(name, setting) for name in METHODS.list_names() for setting in METHODS[name].settings]
TEACHER_NAME = "mobilenetv3_small_100.lamb_in1k"
REPOSITORY = Path(__file__).parents[1]


def skip_without_tllib(is_required=True):
    if is_required and host.get_host_library() != "tllib":
        pytest.skip("needs TLlib")


def write_domain(directory, classes, count=1, brightness=1.0):
    """Write `count` images per class to `directory`: one random pattern per class, plus per-image noise."""
    noise_generator = np.random.default_rng(zlib.crc32(directory.name.encode()))
    for class_name in classes:
        (directory / class_name).mkdir(parents=True)
        pattern = np.random.default_rng(zlib.crc32(class_name.casefold().encode())).uniform(0, 255, (3, 3, 3))
        for index in range(count):
            pixels = brightness * pattern.repeat(6, 0).repeat(6, 1) + noise_generator.normal(
                0, 20, (18, 18, 3)
            )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                directory / class_name / f"{index}.png"
            )


def get_run_flags(root):
    dataset_flags = ["--dataset", "folder", "--root", root, "--source", "day", "--target", "night"]
    return [
        *dataset_flags,
        "--backbone",
        "small-cnn",
        "--source-epochs",
        40,
        "--epochs",
        2,
        "--device",
        "cpu",
    ]


def create_planner(root, output_directory, method, setting="uda", **options):
    defaults = {
        "dataset": "folder",
        "sources": ["day"],
        "backbones": ["small-cnn"],
        "shared_classes": () if setting == "uda" else CLASSES[1:] if setting == "oda" else CLASSES[:2],
        "source_epochs": 40,
        "epochs": 2,
        "devices": ["cpu"],
    }
    if setting == "opda":  # The class directories of each domain define the split.
        for domain, missing_class in (("day", "ant"), ("night", "dog")):
            ignore_class = shutil.ignore_patterns(missing_class)
            shutil.copytree(
                root / domain, output_directory / "split" / domain, ignore=ignore_class, dirs_exist_ok=True
            )
        root = output_directory / "split"
        defaults["shared_classes"] = ()
    if getattr(METHODS[method], "needs_guide", False):
        defaults["teachers"] = [TEACHER_NAME]
    return ExperimentPlanner(
        Experiment(
            root=root, out=output_directory, methods=[method], settings=[setting], **defaults | options
        )
    )


def prepare_run(root, output_directory, method_name, setting, overrides=(), **options):
    """Return the planner, the method's spec, and the inputs of the only run: (source model, task, seed)."""
    skip_without_tllib(METHODS[method_name].needs_tllib)
    if issubclass(METHODS[method_name], SourceDataMethod):
        overrides = ["steps_per_epoch=2", "batch_size=8", "bottleneck=16", *overrides]
    planner = create_planner(root, output_directory, method_name, setting, overrides=overrides, **options)
    return planner, planner.specs[-1], next(planner.iter_run_inputs())


def train_method(spec, source_model, task, seed, checkpoint=None, monitor=None, class_prior=None):
    """Train the method of `spec` on `task`, and return the method instance."""
    if issubclass(spec.method, SourceDataMethod):
        method = build_baseline(spec, source_model, task, seed)[0]
        run_training(method, seed, "", checkpoint, monitor)
        return method
    adapter = Adapter(
        spec,
        task.setting,
        preset=source_model.backbone.options.preset.name,
        class_shares=class_prior,
        guide=[TEACHER_NAME] if spec.method.needs_guide else [],
        flip=True,
        device="cpu",
        seed=seed,
    )
    adapter.fit(source_model.get_model(), task.target.drop_labels(), checkpoint=checkpoint, monitor=monitor)
    return adapter._method


def interrupt_training(epoch, *run_arguments, **options):
    """Raise KeyboardInterrupt after the pseudo-labels of `epoch` are computed, and return the method."""

    def raise_interrupt(method):
        if method.epoch == epoch:
            raise KeyboardInterrupt(method)
        return {}

    with pytest.raises(KeyboardInterrupt) as exception_info:
        train_method(*run_arguments, monitor=raise_interrupt, **options)
    return exception_info.value.args[0]


def read_results(output_directory):
    return read_csv(output_directory / "results.csv")


def has_equal_weights(first, second):
    first = first.state_dict()
    second = second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def make_clusters(sizes, num_classes, noise=0.1, seed=0):
    """Return features, logits and labels for `sizes[c]` samples around axis `c`.

    The logits are proportional to the first `num_classes` features, so any later cluster is an unknown class.
    """
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    unit_noise = torch.randn(len(labels), 32, generator=torch.Generator().manual_seed(seed))
    features = torch.eye(32)[labels] + noise * unit_noise
    return features, 5 * features[:, :num_classes], labels


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_scores(output_directory):
    """Return the rows of `results.csv`, with the nondeterministic `seconds` column cleared."""
    return [row | {"seconds": ""} for row in read_results(output_directory)]


def flatten_domain(domain, directory):
    """Copy the images of `domain` to `directory` under numeric names. Return {file name: true class}."""
    directory.mkdir(parents=True, exist_ok=True)
    image_paths = sorted(domain.glob("*/*.*"), key=lambda path: zlib.crc32(path.read_bytes()))
    source_by_copy = {
        directory / f"{index:04}{image_path.suffix}": image_path
        for index, image_path in enumerate(image_paths)
    }
    return {
        shutil.copy(image_path, copy_path).name: image_path.parent.name
        for copy_path, image_path in source_by_copy.items()
    }


def compute_accuracy(predictions_path, true_labels):
    rows = read_csv(predictions_path)
    assert len(rows) == len(true_labels)
    return 100 * sum(row["label"] == true_labels[Path(row["path"]).name] for row in rows) / len(rows)


def build_command(*arguments):
    """Return the command line that runs `cowa` with `arguments` in a subprocess."""
    return [sys.executable, "-m", "cowa_plugin", *map(str, arguments)]


def wait_until(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, (
            f"process exited with code {process.returncode} before the condition held"
        )
        assert time.monotonic() < deadline, f"condition is still false after timeout={timeout} seconds"
        time.sleep(0.005)


def make_result(method, seed, accuracy, task="AD", protocol=(), **fields):
    defaults = {"dataset": "Office31", "setting": "uda", "backbone": "resnet50.tv_in1k", "preset": "paper"}
    defaults |= {"frozen": False, "source_data": False, "scenario": "", "changed": "", "seconds": 2.0}
    details = {"protocol": {"standard": True, "data": task, "code": "c"} | dict(protocol)}
    result = Result(
        method=method,
        seed=seed,
        accuracy=accuracy,
        source=task[0],
        target=task[1],
        run="",
        details=details,
        **defaults | fields,
    )
    return replace(result, run=f"{abs(hash(repr(result))):x}")


def predict_pseudo_labels(features, logits, user_labels=None, class_prior=None, **labeler_options):
    """Run `PseudoLabeler` on the embeddings that an adaptation would derive from `features`."""
    embeddings = build_embeddings(fit_pca(features, EMBEDDING_DIM)(features))
    outputs = TargetOutputs(logits, embeddings, torch.ones(logits.shape[1], dtype=torch.bool))
    user_labels = torch.full((len(logits),), UNLABELED) if user_labels is None else user_labels
    return PseudoLabeler(**labeler_options).predict_labels(outputs, SideInformation(user_labels, class_prior))


def make_linear_head(num_classes, offset=0.0):
    """Return the classifier for `make_clusters`. `offset` biases class 0, to simulate a domain shift."""
    layer = torch.nn.Linear(32, num_classes)
    layer.weight.data = 5 * torch.eye(num_classes, 32)
    layer.bias.data = offset * torch.eye(num_classes)[0]
    return layer


def make_batch_norm_model(num_classes, offset=4.5):
    """Return `make_linear_head` behind a BatchNorm bottleneck, like the models of `cowa train`."""
    bottleneck = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32))
    bottleneck[0].weight.data = torch.eye(32)
    bottleneck[0].bias.data = torch.zeros(32)
    head = make_linear_head(num_classes, offset)
    return Classifier(Backbone.from_embedding_dim(32), bottleneck, head, num_classes).eval()


def require_program(*programs):
    """Return the path of the first of `programs` that is installed, or skip the test."""
    return next(filter(None, map(shutil.which, programs)), None) or pytest.skip(f"needs {programs[0]}")
