"""Results quoted from the CoWA paper (ICLR 2022 submission). All are from fine-tuned models."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cowa_plugin.records.results import Result


class PublishedTable(NamedTuple):
    architecture: str
    task_count: int
    means: Mapping[str, float]


# Mean accuracies in Tables 5, 9 and 11, keyed by the variant names of `cowa study`.
VARIANTS = {
    "source model": {"Office31": 78.6},
    "source model, mixture's labels": {"Office31": 83.4},
    "argmax labels, CE": {"Office31": 80.6},
    "argmax labels, Maxprob, CE": {"Office31": 83.6},
    "PPL, CE": {"Office31": 87.7},
    "LPG, CE": {"Office31": 89.5},
    "JMDS, CE": {"Office31": 90.1, "OfficeHome": 71.9, "VisDA2017": 83.1},
    "JMDS, CE, weight mixup": {"Office31": 90.0, "OfficeHome": 72.1, "VisDA2017": 86.5},
    "JMDS, CE, second view": {"Office31": 89.7, "OfficeHome": 71.9, "VisDA2017": 83.4},
    "JMDS, CE, both": {"Office31": 90.5, "OfficeHome": 72.3, "VisDA2017": 86.7},
    "JMDS, SCE, both (CoWA)": {"Office31": 90.9, "OfficeHome": 72.9, "VisDA2017": 88.3},
    "mixup, alpha 0.5": {"Office31": 87.3},
    "mixup, alpha 1": {"Office31": 87.5},
    "mixup, alpha 4": {"Office31": 88.7},
    "mixup, alpha 16": {"Office31": 89.0},
    "weight mixup, alpha 0.5": {"Office31": 90.1},
    "weight mixup, alpha 1": {"Office31": 90.3},
    "weight mixup, alpha 4": {"Office31": 90.4},
    "weight mixup, alpha 16": {"Office31": 90.6},
}

# Means over the tasks in Table 10, in the order of `scoring.confidence.SCORES`.
AURC = {
    "Office31": (0.0742, 0.0790, 0.0515, 0.0540, 0.0612, 0.0545, 0.0517),
    "OfficeHome": (0.1922, 0.2002, 0.1661, 0.1615, 0.1687, 0.1675, 0.1514),
    "VisDA2017": (0.274, 0.284, 0.261, 0.202, 0.204, 0.172, 0.162),
}

# Tables 1 to 4.
_TABLES = {
    ("Office31", "uda"): PublishedTable("resnet50", 6, {"shot": 88.6, "cowa": 90.6}),
    ("OfficeHome", "uda"): PublishedTable("resnet50", 12, {"shot": 71.8, "cowa": 72.9}),
    ("VisDA2017", "uda"): PublishedTable("resnet101", 1, {"shot": 82.9, "cowa": 88.2}),
    ("OfficeHome", "oda"): PublishedTable("resnet50", 12, {"shot": 72.8, "cowa": 74.0}),  # These two are OS.
    ("OfficeHome", "pda"): PublishedTable("resnet50", 12, {"shot": 79.3, "cowa": 82.4}),
}
_PAPER_OVERRIDES = {"class_filter=paper", "unknown_detector=entropy"}


def get_published_mean(runs: Sequence[Result]) -> float | None:
    """Return the paper's mean for one method, if `runs` follow its protocol on all of its tasks."""
    first_run = runs[0]
    table = _TABLES.get((first_run.dataset, first_run.setting))
    is_comparable = (
        table
        and first_run.preset == "paper"
        and first_run.backbone in (f"{table.architecture}.tv_in1k", f"host:{table.architecture}")
        and set(first_run.changed.split()) <= _PAPER_OVERRIDES
        and not first_run.scenario
        and all(run.details.get("protocol", {}).get("standard") for run in runs)
        and len({run.task for run in runs}) == table.task_count
    )
    return table.means.get(first_run.method) if table and is_comparable else None
