"""Run the script of docs/weekly-job.md in bash."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
from support import CLASSES, REPOSITORY, compute_accuracy, flatten_domain, require_program, write_domain

# The script's `cowa` commands run in the test's process, which has already imported torch.
COWA_FUNCTION = 'cowa() { printf "%q " "$@"; echo; read -r code; return "$code"; }\n'


def write_week(week, label_by_class):
    """Write 60 images, and labels for 48 of them. Return the label of each file name."""
    write_domain(Path("sorted", week), CLASSES, count=15)
    classes = flatten_domain(Path("sorted", week), Path("batches", week))
    labels = {name: label_by_class(class_name) for name, class_name in classes.items()}
    rows = [f"batches/{week}/{name},{label}\n" for name, label in list(labels.items())[:48]]
    Path("labels").mkdir(exist_ok=True)
    Path("labels", f"{week}.csv").write_text("path,label\n" + "".join(rows))
    return labels


def run_script(run_cli, week):
    script = re.search(r"```bash\n(.*?)```", (REPOSITORY / "docs/weekly-job.md").read_text(), re.DOTALL)[1]
    command = [require_program("bash"), "-c", COWA_FUNCTION + script, "weekly.sh", week]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(run_cli(*shlex.split(line))[0], file=process.stdin, flush=True)
    return process.returncode


def test_weekly_job_deploys_only_models_that_pass_gate(run_cli, model_directory):
    Path("deployed").symlink_to(model_directory)
    swapped_classes = {"ant": "bee", "bee": "ant", "cat": "cat", "dog": "dog"}
    labels = write_week("1", swapped_classes.get)
    assert run_script(run_cli, "1") == 0
    assert Path("deployed").readlink() == Path("models/1/model")
    assert compute_accuracy(Path("results/1.csv"), labels) > 80

    write_week("2", swapped_classes.get)
    assert run_script(run_cli, "2") == 0
    assert not Path("models/2").exists()

    generator = np.random.default_rng(0)
    write_week("3", lambda _: generator.choice(CLASSES))
    assert run_script(run_cli, "3") == 3
    assert Path("deployed").readlink() == Path("models/1/model")
    assert json.loads(Path("results/3-adapt.json").read_text())["accuracy"]["label_count"] == 48
    assert json.loads(Path("models/3/adaptation.json").read_text())["answers"] == 3 * 48
