"""Select one run of a hyperparameter grid with a label-free score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cowa_plugin.records.predictions import OUTPUTS_FILENAME, read_outputs
from cowa_plugin.records.results import LABEL_FREE_SCORES, Result, ResultStore
from cowa_plugin.report.groups import RunGroup, group_by, parse_overrides

AUTO_SCORE = "auto"
SELECTION_SCORES = (AUTO_SCORE, *LABEL_FREE_SCORES, "ensv")
# Above this entropy (uniform over five classes), the source model's most predicted classes reflect domain
# shift more often than class size, so agreement with labels derived from them is unreliable.
MAX_SOURCE_ENTROPY = math.log(5)


@dataclass(frozen=True)
class CandidateSet:
    """The candidate runs for one task and seed, keyed by row label."""

    runs: Mapping[str, Result]
    ensv_scores: Mapping[str, float]

    @classmethod
    def from_runs(cls, runs: Mapping[str, Result], results: ResultStore) -> CandidateSet:
        return cls(runs, dict(zip(runs, _compute_ensv_scores(list(runs.values()), results), strict=True)))

    @property
    def first_run(self) -> Result:
        return next(iter(self.runs.values()))

    def select_run(self, score: str) -> str | None:
        """Return the label of the first run with the highest `score`, or `None` if no run has that score."""
        if score == AUTO_SCORE:
            score = "ensv" if self.first_run.details["source_entropy"] > MAX_SOURCE_ENTROPY else "agreement"
        stored = {label: run.label_free[score] for label, run in self.runs.items() if score in run.label_free}
        values = self.ensv_scores if score == "ensv" else stored
        return max(values, key=values.__getitem__, default=None)

    def select_oracle_run(self, metric: str) -> str:
        """Return the label of the run with the highest `metric` on the target labels."""
        return max(self.runs, key=lambda label: getattr(self.runs[label], metric))

    def get_value(self, label: str | None, metric: str) -> float | None:
        return getattr(self.runs[label], metric) if label else None

    def get_oracle_value(self, metric: str) -> float:
        return max(getattr(run, metric) for run in self.runs.values())


def build_candidate_sets(
    group: RunGroup, results: ResultStore, method: str | None = None
) -> list[CandidateSet]:
    """Return the sets of two or more runs, optionally of one `method`. Runs given labels are excluded."""
    candidates = [
        (row.label, run)
        for row in group.rows
        for run in row.runs
        if run.label_free and "answers" not in parse_overrides(run).keys and method in (None, run.method)
    ]
    by_task_and_seed = group_by(candidates, lambda pair: (pair[1].task, pair[1].seed))
    return [
        CandidateSet.from_runs(dict(pairs), results) for pairs in by_task_and_seed.values() if len(pairs) > 1
    ]


def _compute_ensv_scores(runs: Sequence[Result], results: ResultStore) -> list[float]:
    """Return EnsV: the fraction of images on which each run agrees with the mean softmax of all `runs`."""
    from scipy.special import softmax

    probability_sum = np.zeros(())
    predictions = []
    for run in runs:
        outputs = read_outputs(results.get_run_directory(run.run) / OUTPUTS_FILENAME)
        labels = outputs["labels"]
        class_count = len(outputs["classes"])
        probabilities = np.eye(class_count + 1, dtype=np.float32)[labels]  # Unknown (-1) is the last column.
        if "logits" in outputs:
            is_known = labels >= 0
            probabilities[is_known, :class_count] = softmax(outputs["logits"][is_known, :class_count], axis=1)
        probability_sum = probability_sum + probabilities
        predictions.append(labels % (class_count + 1))
    return [float(np.mean(labels == probability_sum.argmax(1))) for labels in predictions]
