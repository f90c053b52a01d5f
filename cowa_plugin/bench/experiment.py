"""The arguments of `cowa run` and `cowa study`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cowa_plugin.presets import DEFAULT_PROMPT, PAPER
from cowa_plugin.settings import Setting


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The command-line arguments. There is a run for each method, setting, domain pair, backbone and seed."""

    methods: Sequence[str] = ("shot", "cowa")
    settings: Sequence[Setting] = ("uda",)
    dataset: str = "digits"
    root: Path | None = None
    sources: Sequence[str] = ()
    targets: Sequence[str] = ()
    combine_sources: bool = False
    shared_classes: Sequence[str] = ()
    class_distributions: Sequence[str] = ()
    """The values of `--mix`. Empty selects the study's defaults."""
    class_shares: Literal["even"] | None = None
    """The class prior given to `cowa+`."""
    teachers: Sequence[str] = ()
    prompt: str = DEFAULT_PROMPT
    user_label_count: int = 0
    """The number of active-learning queries to label from the ground truth."""
    skip_broken: bool = False
    """Whether to skip corrupt images."""
    backbones: Sequence[str] = ()
    preset: str = PAPER
    scratch: bool = False
    """Whether to initialize the backbone randomly."""
    source_model: str | None = None
    class_names: Path | None = None
    load_options: Mapping[str, Any] = field(default_factory=dict)
    """The options for loading `source_model`."""
    seeds: Sequence[int] = (0,)
    epochs: int | None = None
    source_epochs: int | None = None
    overrides: Sequence[str] = ()
    devices: Sequence[str] = ()
    slurm: Sequence[str] | None = None
    """`KEY=VALUE` options for submitit, or `None` to run locally."""
    dry_run: bool = False
    out: Path = Path("runs")
    save_models: bool = False
    save_features: bool = False
    analyse: bool = False
    loggers: Sequence[str] = ()
    record: Path | None = None
    """The `result.json` that the experiment repeats, if any."""
