"""Convert a `result.json` to the arguments that repeat its run, and compare the two results."""

from pathlib import Path
from typing import Any

from cowa_plugin.errors import CowaError
from cowa_plugin.records.results import Result, read_result
from cowa_plugin.report.comparison import METRIC_TITLES, get_metric
from cowa_plugin.report.groups import get_protocol_value, parse_overrides

DEFAULT_OUTPUT_DIRECTORY = Path("repeated-runs")
"""It differs from that of other runs, where the recorded run would be skipped as finished."""
_SCRATCH_SUFFIX = " (scratch)"


def is_run_record(path: Path) -> bool:
    return path.suffix == ".json"


def read_run_arguments(path: Path) -> dict[str, Any]:
    """Return the arguments of the run recorded in `path`, with the keys of a config file."""
    result = read_result(path)
    if result.scenario:
        raise CowaError(
            f"{path} has the subsampled target {result.scenario!r}; repeat its cowa study command"
        )
    arguments = {
        **{
            name: getattr(result, name)
            for name in ("dataset", "setting", "target", "method", "seed", "preset")
        },
        **(result.details.get("arguments") or _infer_arguments(result, path)),
    }
    return {key: value for key, value in arguments.items() if value not in (None, "", [])}


def _infer_arguments(result: Result, path: Path) -> dict[str, Any]:
    """Return the arguments for a record from version 0.2 or earlier, which has no `arguments`."""
    if options := get_protocol_value(result, "split") or get_protocol_value(result, "source_model"):
        raise CowaError(
            f"{path} does not record the arguments for its {options}; repeat the original command"
        )
    items = dict(item.split("=", 1) for item in result.changed.split() if "=" in item)
    config = {f"{result.method}.{key}": value for key, value in result.details.get("config", {}).items()}
    overrides = [f"{key}={value}" for key, value in config.items() if key.rpartition(".")[2] in items]
    return {
        "source": result.source,
        "backbone": result.backbone.removesuffix(_SCRATCH_SUFFIX),
        "scratch": result.backbone.endswith(_SCRATCH_SUFFIX),
        "set": [*parse_overrides(result).source.split(), *overrides],
        "class_shares": items.get("class_shares"),
        "guide": items["guide"].split(",") if "guide" in items else None,
        "prompt": items.get("prompt", "").replace("_", " "),
        "answers": items.get("answers"),
    }


def format_repetition(path: Path, results: list[Result]) -> str:
    """Compare the record in `path` with the same run among `results`. Return "" if they lack that run."""
    recorded = read_result(path)
    metric = get_metric([recorded])
    for result in results:
        if all(getattr(result, name) == getattr(recorded, name) for name in ("method", "task", "seed")):
            expected, actual = _describe_conditions(recorded), _describe_conditions(result)
            differences = ", ".join(name for name in expected if expected[name] != actual[name])
            if getattr(recorded, metric) is not None and getattr(result, metric) is not None:
                scores = f"recorded {getattr(recorded, metric):.2f}, repeated {getattr(result, metric):.2f}"
                return (
                    f"{METRIC_TITLES[metric]}: {scores}; differences from the record: {differences or 'none'}"
                )
    return ""


def _describe_conditions(result: Result) -> dict[str, object]:
    provenance = result.details.get("provenance", {})
    return {
        **{name: getattr(result, name) for name in ("setting", "backbone", "preset")},
        **{name: get_protocol_value(result, name) for name in ("data", "code", "source_model")},
        "hyperparameters": (
            result.changed,
            result.details.get("config"),
            result.details.get("source_config"),
        ),
        **{name: provenance.get(name) for name in ("hardware", "torch", "timm", "host")},
    }
