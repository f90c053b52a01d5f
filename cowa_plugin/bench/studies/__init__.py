"""Each study takes an `Experiment` and returns the text to print."""

from cowa_plugin.bench.studies.class_distributions import run_class_distribution_study
from cowa_plugin.bench.studies.confidence import run_confidence_study
from cowa_plugin.bench.studies.open_sets import run_open_set_study
from cowa_plugin.bench.studies.partial_sets import run_partial_set_study
from cowa_plugin.bench.studies.variants import run_ablation_study, run_mixup_study

STUDIES = {
    "ablation": run_ablation_study,
    "mixup": run_mixup_study,
    "confidence": run_confidence_study,
    "mixes": run_class_distribution_study,
    "partial": run_partial_set_study,
    "open": run_open_set_study,
}
