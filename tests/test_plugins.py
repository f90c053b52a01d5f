"""Tests of the registries, and of plugins installed through entry points."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from processes import run_python
from support import REPOSITORY, get_run_flags, read_results

from cowa_plugin import CowaError, register_method
from cowa_plugin.methods import METHODS, SourceFreeMethod
from cowa_plugin.registry import Registry

PLUGIN_SOURCE = """
from PIL import Image
from torch import nn
from cowa_plugin.data.dataset import Dataset
from cowa_plugin.data.domain import Domain
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.models.backbone import Backbone

class Colors(Dataset):
    backbone = "pixels"
    def domains(self):
        return ["RGB", "RGBA"]
    def read(self, domain):
        names = ("red", "blue") * 10
        return Domain(tuple(Image.new(domain, (4, 4), name) for name in names), names)

def create_pixel_backbone(pretrained):
    return Backbone.around(nn.Flatten(), Preprocessing(resize=4, crop=2), pretrained=True)
"""
ENTRY_POINTS = """
[project.entry-points."cowa_plugin.datasets"]
colors = "extras:Colors"
[project.entry-points."cowa_plugin.backbones"]
pixels = "extras:create_pixel_backbone"
broken = "extras:missing"
"""


def install_plugin(package, site_directory):
    """Install `package` into `site_directory`, and return a function that runs `cowa` with it."""
    pip_command = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip_command, "--target", site_directory, package], check=True)
    python_path = os.pathsep.join(filter(None, [str(site_directory), os.environ.get("PYTHONPATH")]))

    def run_cowa(*arguments):
        return run_python(
            "-m", "cowa_plugin", *arguments, cwd=site_directory.parent, PYTHONPATH=python_path
        ).stdout

    return run_cowa


def test_plugin_package_registers_method(dataset_root, tmp_path):
    package = shutil.copytree(REPOSITORY / "docs" / "examples" / "tent", tmp_path / "package")
    assert sum(len(file.read_text().splitlines()) for file in package.glob("*.*") if file.is_file()) < 50
    run_cowa = install_plugin(package, tmp_path / "site")
    run_cowa("run", "--method", "tent", *get_run_flags(dataset_root))
    assert "updates only the BatchNorm layers" in run_cowa(
        "list", "methods"
    )  # The plugin replaces the built-in tent.
    assert [row["method"] for row in read_results(tmp_path / "runs")] == ["source-only", "tent"]


def test_plugin_package_registers_dataset_and_backbone(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (package / "extras.py").write_text(PLUGIN_SOURCE)
    (package / "pyproject.toml").write_text(f'[project]\nname = "extras"\nversion = "1"\n{ENTRY_POINTS}')
    run_cowa = install_plugin(package, tmp_path / "site")
    run_cowa("run", "--dataset", "colors", "--method", "shot", "--epochs", 1)
    rows = read_results(tmp_path / "runs")
    assert [(row["backbone"], row["accuracy"]) for row in rows] == [("pixels", "100.00")] * 4
    assert "'broken' from extras:missing failed to load" in run_cowa("list", "backbones")


def test_documented_script_compares_its_method_with_cowa(run_cli, dataset_root, tmp_path, monkeypatch):
    page = (REPOSITORY / "docs/adding-a-method.md").read_text()
    other_methods = {name: method for name, method in METHODS._items.items() if name != "threshold"}
    monkeypatch.setattr(METHODS, "_items", other_methods)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "threshold"})
    run_arguments, report_arguments = map(
        shlex.split, re.findall(r"^python threshold.py (.*)", page, re.MULTILINE)
    )
    assert run_cli(*run_arguments, "--root", dataset_root, "--epochs", 1, "--source-epochs", 1)[0] == 0
    assert run_cli(*report_arguments)[0] == 0
    latex = (tmp_path / "runs/report.tex").read_text()
    assert re.findall(r"^(\w+) &", latex, re.MULTILINE) == ["method", "Source", "CoWA", "Ours"]
    assert "vs CoWA" in latex


def test_register_method_rejects_duplicate_name():
    with pytest.raises(CowaError, match="already registered"):
        register_method("CoWA")(SourceFreeMethod)


def test_registry_allows_one_replacement_when_entry_is_replaceable():
    registry = Registry("method", "no.such.group")
    registry.add_item("tent", "built-in", replaceable=True)
    registry.add_item("Tent", "plugin")
    assert registry.list_names() == ["Tent"]
    assert registry["tent"] == "plugin"
    with pytest.raises(CowaError, match="already registered"):
        registry.add_item("tent", "second plugin")
