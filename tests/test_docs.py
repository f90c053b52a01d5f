"""Tests of the documentation's links and examples, using small datasets at the documented paths."""

import re
import shlex

import pytest
import torch
from support import CLASSES, REPOSITORY, flatten_domain, write_domain
from torchvision import models

from cowa_plugin.data import standard

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_path = page.parent / target if target else page
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        # tests/evaluation/test_weekly_job.py runs that page's script.
        if page.name != "weekly-job.md" and re.search("^(cowa |```python)", page.read_text(), re.MULTILINE)
    ],
    ids=lambda page: page.name,
)
def test_documentation_examples_run_in_order(run_cli, tmp_path, page):
    """Skip shell setup commands, and add --dry-run on standard datasets, where a run would take hours."""
    for directory in ("labelled", "mine/studio", "mine/field"):
        write_domain(tmp_path / "data" / directory, CLASSES, count=3)
    flatten_domain(tmp_path / "data/mine/field", tmp_path / "data/new")
    for name, dataset in (("office31", standard.Office31()), ("office-home", standard.OfficeHome())):
        for directory in dataset.directories.values():
            write_domain(tmp_path / "data" / name / directory, dataset.get_class_names())
    torch.save(models.resnet18(num_classes=len(CLASSES)).state_dict(), tmp_path / "best.pth")
    (tmp_path / "names.txt").write_text("\n".join(CLASSES))
    namespace = {"__name__": "example"}
    example_count = 0
    for language, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        if language == "python":
            exec(code, namespace)
            example_count += 1
        elif language == "toml":
            (tmp_path / code.split()[1]).write_text(code)  # The first line is a comment with the file name.
        for line in re.findall(r"^cowa (.*)", code.replace("\\\n", ""), re.MULTILINE):
            arguments = shlex.split(line, comments=True)
            if "tent" not in arguments:  # test_plugins.py installs and runs it.
                arguments = [re.sub("cuda:[01]", "cpu", argument) for argument in arguments]
                if re.search("data/office|--config", line):
                    arguments.append("--dry-run")
                exit_code, _, stderr = run_cli(*arguments)
                assert exit_code == 0, f"{line}\n{stderr}"
                example_count += 1
    assert example_count
