"""Tests of `host.install` and of scripts in TLlib's style. They use subprocesses, because it is permanent."""

import subprocess
import sys

import torch
from support import REPOSITORY, skip_without_tllib, write_domain

from cowa_plugin import host
from cowa_plugin.data.standard import Office31

SCRIPT = """
import socket, sys
import torch
from HOST.modules.grl import WarmStartGradientReverseLayer
from HOST.vision.datasets import Office31
from HOST.vision.models import resnet18

def reject_connection(*arguments, **options):
    raise SystemExit("the dataset opened a connection")

socket.getaddrinfo = socket.create_connection = reject_connection
for download in (True, False):
    dataset = Office31(sys.argv[1], "W", download=download, transform=lambda image: image.width)
    _, labels = next(iter(torch.utils.data.DataLoader(dataset, 31, num_workers=1)))
    assert [dataset.classes[label] for label in labels] == sorted(dataset.CLASSES)
try:
    Office31(sys.argv[1], "A")
except FileNotFoundError as error:
    print(error)
WarmStartGradientReverseLayer()(resnet18()(torch.ones(2, 3, 8, 8))).sum().backward()
"""


def write_office31(root, *directories):
    for directory in directories:
        write_domain(root / directory / "images", Office31().get_class_names())


def test_host_module_runs_unmodified_script_without_download(tmp_path):
    write_office31(tmp_path / "data", "webcam")
    (tmp_path / "script.py").write_text(SCRIPT.replace("HOST", host.get_host_library()))
    command = [sys.executable, "-m", "cowa_plugin.host", tmp_path / "script.py", tmp_path / "data"]
    assert "image_list/amazon.txt" in subprocess.check_output(command, text=True)
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["webcam"]


def test_tllib_example_trains_and_adapts_source_model(tmp_path):
    skip_without_tllib()
    write_office31(tmp_path, "dslr", "webcam")
    flags = "-s D -t W --scratch --resize-size 16 --pretrain-epochs 1 --epochs 1 -i 2 -b 4"
    command = [sys.executable, REPOSITORY / "docs/examples/cowa.py", tmp_path, *flags.split()]
    assert "test_acc1 = " in subprocess.check_output([*command, "--log", tmp_path / "log"], text=True)
    source_bias, adapted_bias = (
        torch.load(tmp_path / f"log/checkpoints/{name}.pth")["head.bias"] for name in ("source", "latest")
    )
    assert adapted_bias.isfinite().all()
    assert not torch.equal(source_bias, adapted_bias)
