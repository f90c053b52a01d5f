"""The argument parser. An omitted flag is absent from the result, so the command's default applies."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from cowa_plugin import __version__
from cowa_plugin.bench.repetition import DEFAULT_OUTPUT_DIRECTORY, is_run_record
from cowa_plugin.cli.config_file import read_config_arguments
from cowa_plugin.presets import DEFAULT_PROMPT, DINO, FAST, FROZEN, PAPER, PRESETS
from cowa_plugin.settings import SETTINGS

_MODEL_HELP = "a saved model, a checkpoint, a timm or Hugging Face directory or name, or module:function"
_DEVICE_HELP = "cpu, cuda or cuda:N; default: cuda if available"
_TARGET_HELP = "a directory, an image list, a table, one image, or embeddings in an .npy or .npz file"
_SCRATCH_HELP = "initialize the backbone with random weights"
_SKIP_BROKEN_HELP = "skip and list images that cannot be decoded"
# Options for loading a third-party model. A command receives them in one dictionary, `load_options`.
_LOAD_OPTION_NAMES = (
    "input_size",
    "resize",
    "resize_mode",
    "interpolation",
    "mean",
    "std",
    "activation",
    "weights_key",
    "reference",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"cowa: error: {message} (see {self.prog} --help)\n")

    def add_option(self, flag: str, metavar: str, help_text: str, **options: Any) -> None:
        self.add_argument(flag, metavar=metavar, help=help_text, **options)

    def add_list_option(
        self, flag: str, dest: str, metavar: str, help_text: str, nargs: str = "+", **options: Any
    ) -> None:
        self.add_option(flag, metavar, help_text, dest=dest, nargs=nargs, action="extend", **options)

    def add_flag(self, flag: str, help_text: str) -> None:
        self.add_argument(flag, action="store_true", help=help_text)


def _add_hyperparameter_arguments(parser: _Parser, default_preset: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--preset", choices=PRESETS, help=f"see `cowa list presets`; default: {default_preset}"
    )
    help_text = f"same as --preset {FROZEN}: train on cached features"
    group.add_argument("--freeze-backbone", dest="preset", action="store_const", const=FROZEN, help=help_text)
    parser.add_option("--epochs", "N", "default: set by the method and preset", type=int)
    help_text = "override hyperparameters: lr=0.001 cowa.alpha=4. In run and study, 'lr=[0.01,0.1]' is a grid"
    parser.add_list_option("--set", "overrides", "KEY=VALUE", help_text)


def _add_load_arguments(parser: _Parser) -> None:
    """Add overrides for the values that a checkpoint may omit."""
    help_text = "a checkpoint's class names in label order, one per line, or its training image list"
    parser.add_option("--class-names", "FILE", help_text, type=Path)
    help_text = "model input size in pixels; default: from the checkpoint or its library"
    parser.add_option("--input-size", "N", help_text, type=int)
    parser.add_option("--resize", "N", "image size in pixels before the center crop", type=int)
    help_text = "resize the shorter side and keep the aspect ratio, or resize both sides"
    parser.add_option("--resize-mode", "shorter|squash", help_text, choices=("shorter", "squash"))
    parser.add_option("--interpolation", "NAME", "bilinear, bicubic, nearest, lanczos, box or hamming")
    for name in ("mean", "std"):
        help_text = f"normalization {name} in 0..1: one value or three"
        parser.add_list_option(f"--{name}", name, "X", help_text, type=float)
    help_text = "activation between the Linear layers of a checkpoint's head: relu, gelu, none..."
    parser.add_option("--activation", "NAME", help_text)
    parser.add_option("--weights-key", "KEY", "the state dict to load if a checkpoint contains several")
    help_text = "image paths with the labels or probabilities from your own code; a mismatch is an error"
    parser.add_option("--reference", "FILE.csv", help_text)


def _add_model_arguments(parser: _Parser) -> None:
    parser.add_option("--model", "MODEL", _MODEL_HELP, required=True)
    help_text = "checkpoint architecture: a timm or torchvision name, or module:function; default: resnet50"
    parser.add_option("--backbone", "NAME", help_text)
    _add_load_arguments(parser)


def _add_teacher_arguments(parser: _Parser) -> None:
    help_text = "frozen teacher models to download and use: dino, clip or timm model names"
    parser.add_list_option("--guide", "teachers", "NAME", help_text)
    parser.add_option("--prompt", "TEXT", f"zero-shot prompt template for clip; default: '{DEFAULT_PROMPT}'")


def _add_experiment_arguments(parser: _Parser) -> None:
    """Add the arguments that `run` and `study` share."""
    help_text = "digits (built in, the default), folder, or a TLlib dataset such as Office31"
    parser.add_option("--dataset", "NAME", help_text)
    parser.add_option("--root", "DIR", "dataset directory", type=Path)
    parser.add_list_option("--source", "sources", "DOMAIN", "default: every ordered pair of domains")
    parser.add_list_option("--target", "targets", "DOMAIN", "default: every ordered pair of domains")
    parser.add_flag("--combine-sources", "merge each target's source domains into one training set")
    help_text = "the target classes in pda, or the known classes in oda"
    parser.add_list_option("--shared-classes", "shared_classes", "NAME", help_text)
    parser.add_option("--class-shares", "even", "give cowa+ a uniform target class prior", choices=["even"])
    _add_teacher_arguments(parser)
    help_text = "label N of cowa+'s active-learning queries with the target's ground truth"
    parser.add_option("--answers", "N", help_text, dest="user_label_count", type=int)
    parser.add_flag("--skip-broken", _SKIP_BROKEN_HELP)
    help_text = "any timm model, or see `cowa list backbones`; default: set by the dataset"
    parser.add_list_option("--backbone", "backbones", "NAME", help_text)
    parser.add_flag("--scratch", _SCRATCH_HELP)
    parser.add_option("--source-model", "PATH", f"start from {_MODEL_HELP}")
    _add_load_arguments(parser)
    parser.add_list_option("--seed", "seeds", "N", "default: 0", type=int)
    _add_hyperparameter_arguments(parser, PAPER)
    help_text = "source training epochs; --set source.KEY=VALUE overrides other source hyperparameters"
    parser.add_option("--source-epochs", "N", help_text, type=int)
    parser.add_option("--out", "DIR", "output directory; default: runs", type=Path)


def _add_run_arguments(parser: _Parser) -> None:
    help_text = (
        "a TOML file of flags, table1 to table4, or a result.json to repeat; other flags take precedence"
    )
    parser.add_option("--config", "FILE", help_text)
    parser.add_list_option("--method", "methods", "NAME", "default: shot cowa; source-only always runs too")
    help_text = "closed (the default), partial, open or open-partial set"
    parser.add_list_option("--setting", "settings", "uda|pda|oda|opda", help_text, choices=SETTINGS)
    _add_experiment_arguments(parser)
    parser.add_list_option("--device", "devices", "D", f"one process per device: {_DEVICE_HELP}")
    help_text = "submit a job array: partition=gpu gpus_per_node=1 time=240"
    parser.add_list_option("--slurm", "slurm", "KEY=VALUE", help_text, nargs="*")
    parser.add_flag("--dry-run", "list the runs without starting them")
    parser.add_flag("--save-models", "save the adapted model of each source-free run")
    parser.add_flag("--save-features", "save the source and target features of each run")
    parser.add_flag("--analyse", "compute the A-distance and a t-SNE embedding of each run for the report")
    help_text = "log losses and accuracy by epoch to OUT/logs: tensorboard, or a plugin's logger"
    parser.add_list_option("--logger", "loggers", "NAME", help_text)


def _add_study_arguments(parser: _Parser) -> None:
    parser.add_argument("name", choices=("ablation", "mixup", "confidence", "mixes", "partial", "open"))
    help_text = "for mixes and open (default: cowa cowa+), and partial (default: shot cowa)"
    parser.add_list_option("--method", "methods", "NAME", help_text)
    help_text = "for mixes; default: uda"
    parser.add_option("--setting", "uda|pda", help_text, dest="settings", nargs=1, choices=("uda", "pda"))
    choices = ("natural", "tail", "dominant", "partial", "tiny")
    help_text = f"class distributions, for mixes (default: {' '.join(choices)}) and open (the first three)"
    parser.add_list_option("--mix", "class_distributions", "NAME", help_text, choices=choices)
    _add_experiment_arguments(parser)
    parser.add_option("--device", "D", _DEVICE_HELP, dest="devices", nargs=1)


def _add_training_arguments(parser: _Parser) -> None:
    _add_hyperparameter_arguments(parser, f"{DINO} for that preset's backbone, otherwise {FAST}")
    parser.add_option("--seed", "N", "default: 0", type=int)
    parser.add_flag(
        "--flip", "augment with horizontal flips when fine-tuning; only if they preserve the class"
    )


def _add_image_arguments(parser: _Parser) -> None:
    help_text = "base directory of the paths in an image list; default: inferred from the list's location"
    parser.add_option("--root", "DIR", help_text, type=Path)
    parser.add_flag("--skip-broken", _SKIP_BROKEN_HELP)
    parser.add_option("--device", "D", _DEVICE_HELP)


def _add_train_arguments(parser: _Parser) -> None:
    help_text = "a directory with one subdirectory per class, an image list or a table"
    parser.add_option("--images", "DIR_OR_LIST", help_text, type=Path, required=True)
    parser.add_option("--out", "MODEL", "output directory for the model", type=Path, required=True)
    help_text = "any timm model; default: DINOv2 ViT-S/14, or resnet50.tv_in1k with another --preset"
    parser.add_option("--backbone", "NAME", help_text)
    parser.add_flag("--scratch", _SCRATCH_HELP)
    _add_training_arguments(parser)
    _add_image_arguments(parser)


def _add_gate_arguments(parser: _Parser, baseline: str) -> None:
    help_text = "exit with status 3 unless the accuracy's confidence interval is above this percentage"
    parser.add_option("--min-accuracy", "X", help_text, type=float)
    help_text = f"exit with status 3 unless the labels show that the model is better than {baseline}"
    parser.add_flag("--require-improvement", help_text)


def _add_evaluate_arguments(parser: _Parser) -> None:
    _add_model_arguments(parser)
    parser.add_option("--images", "DIR_OR_LIST", _TARGET_HELP, type=Path, required=True)
    help_text = "labels for a random sample of the images: a table, an export or class directories"
    parser.add_list_option("--labels", "labels", "FILE", help_text, type=Path)
    parser.add_option("--baseline", "MODEL", "a model to compare with, such as the deployed one")
    help_text = "images of the source domain, for the shift test of an imported model"
    parser.add_option("--source-images", "DIR_OR_LIST", help_text, type=Path)
    _add_gate_arguments(parser, "--baseline")
    _add_image_arguments(parser)


def _add_adapt_arguments(parser: _Parser) -> None:
    _add_model_arguments(parser)
    parser.add_option("--images", "DIR_OR_LIST", _TARGET_HELP, type=Path, required=True)
    help_text = "output directory for model/, predictions.csv and questions.html"
    parser.add_option("--out", "DIR", help_text, type=Path, required=True)
    parser.add_option("--method", "NAME", "any source-free method; default: cowa+")
    help_text = (
        "target class prior: even (uniform), or a file with a class and its count or proportion per line"
    )
    parser.add_option("--class-shares", "even|FILE", help_text)
    help_text = "labels saved from questions.html, a table, a labeling tool's export, or class directories"
    parser.add_list_option("--labels", "labels", "FILE", help_text, type=Path)
    _add_teacher_arguments(parser)
    help_text = "the target has all of the model's classes (the default), a subset, unknown classes, or both"
    parser.add_option("--setting", "uda|pda|oda|opda", help_text, choices=SETTINGS)
    _add_gate_arguments(parser, "the original")
    _add_training_arguments(parser)
    _add_image_arguments(parser)


def _add_predict_arguments(parser: _Parser) -> None:
    _add_model_arguments(parser)
    parser.add_option("--images", "DIR_OR_LIST", _TARGET_HELP, type=Path, required=True)
    parser.add_option("--out", "FILE.csv", "output with path, label and confidence", type=Path, required=True)
    parser.add_flag("--overwrite", "replace --out if its content differs")
    help_text = "abstain: leave the label empty where the confidence is below X, from 0 to 1"
    parser.add_option("--min-confidence", "X", help_text, type=float)
    parser.add_flag("--probabilities", "add a column with the probability of each class")
    _add_image_arguments(parser)


def _add_export_arguments(parser: _Parser) -> None:
    _add_model_arguments(parser)
    help_text = (
        "FILE.onnx; FILE.pth or FILE.safetensors (state dict); or a timm, transformers or SHOT directory"
    )
    parser.add_option("--out", "FILE|DIR", help_text, type=Path, required=True)
    parser.add_flag("--overwrite", "replace --out if it exists")


def _add_label_arguments(parser: _Parser) -> None:
    parser.add_option("output_directory", "ADAPT_OUT", "the --out of adapt", type=Path)
    parser.add_option("--port", "N", "the port on 127.0.0.1; default: any free port", type=int)


def _add_report_arguments(parser: _Parser) -> None:
    parser.add_option("output_directory", "DIR", "the --out of run or adapt", type=Path)
    help_text = (
        "label-free model selection score: auto (the default for a grid), agreement, ensv, jmds, entropy..."
    )
    parser.add_option("--pick", "SCORE", help_text)
    help_text = "columns to show, in order: tasks, one task such as A:W, mean, gain..."
    parser.add_list_option("--columns", "columns", "NAME", help_text)
    parser.add_flag("--combine-backbones", "one table for the backbones and presets that ran the same tasks")
    parser.add_option("--baseline", "METHOD", "the method to compare the others with; default: shot")
    help_text = "rows to show, in order, each with an optional label: shot=SHOT 'cowa lr=0.1=CoWA'"
    parser.add_list_option("--methods", "methods", "NAME[=LABEL]", help_text)
    parser.add_flag("--all-versions", "also show the runs of a method's earlier code")


def _build_parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """Return the top-level parser, and the subparsers by command name."""
    parser = _Parser(
        prog="cowa", description="Source-free domain adaptation with CoWA, SHOT and TLlib's methods."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> _Parser:
        return commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )

    _add_run_arguments(add_command("run", "compare methods on a dataset's tasks"))
    _add_train_arguments(add_command("train", "train a source model on labeled images"))
    _add_adapt_arguments(add_command("adapt", "adapt a model to unlabeled images"))
    _add_label_arguments(add_command("label", "label images in a browser, and adapt again"))
    _add_evaluate_arguments(add_command("evaluate", "estimate a model's accuracy, and test for a shift"))
    _add_predict_arguments(add_command("predict", "predict a label for each image"))
    _add_export_arguments(
        add_command("export", "export a model as ONNX, or as weights in its original format")
    )
    _add_report_arguments(
        add_command("report", "write tables and an HTML page for the output of run or adapt")
    )
    _add_study_arguments(
        add_command("study", "reproduce a study in the paper, or evaluate under label shift")
    )
    list_parser = add_command("list", "list methods, datasets, backbones or presets")
    categories = ("methods", "datasets", "backbones", "presets")
    list_parser.add_argument("category", nargs="?", default=None, choices=categories)
    cache_parser = add_command("cache", "show or clear the cache")
    cache_parser.add_argument("action", nargs="?", default=None, choices=("clear",))
    for command_parser in commands.choices.values():
        help_text = "write the result as JSON to FILE, or with - to standard output in place of the summary"
        command_parser.add_option("--json", "FILE|-", help_text, type=Path)
        command_parser.add_flag("--quiet", "print only warnings and errors")
    return parser, commands.choices


def list_flags() -> set[str]:
    """Return the flags of all commands."""
    _, subparsers = _build_parsers()
    return {flag for parser in subparsers.values() for flag in parser._option_string_actions}


def parse_arguments(argv: Sequence[str]) -> dict[str, Any]:
    """Parse `argv` and any `--config` file into `command` and that command's keyword arguments."""
    parser, subparsers = _build_parsers()
    arguments = vars(parser.parse_args(argv))
    if arguments["command"] == "study":
        study = arguments["name"]
        if "settings" in arguments and study != "mixes":
            parser.error(f"--setting is for cowa study mixes only, got study {study}")
        if study in ("mixes", "open"):
            arguments.setdefault("methods", ["cowa", "cowa+"])
        elif "class_distributions" in arguments:
            parser.error(f"--mix is for cowa study mixes and open only, got study {study}")
    if arguments["command"] == "adapt":
        arguments["argv"] = list(argv)
    if "config" in arguments:
        config_arguments = _parse_config(arguments.pop("config"), subparsers["run"])
        arguments = config_arguments | arguments
    load_options = {name: arguments.pop(name) for name in _LOAD_OPTION_NAMES if name in arguments}
    if load_options:
        arguments["load_options"] = load_options
    return arguments


def _parse_config(name: str, run_parser: _Parser) -> dict[str, Any]:
    nargs_by_flag = {
        action.option_strings[-1].removeprefix("--"): action.nargs
        for action in run_parser._actions
        if action.dest not in ("help", "config")
    }
    arguments = vars(run_parser.parse_args(read_config_arguments(name, nargs_by_flag)))
    if is_run_record(Path(name)):
        arguments |= {"record": Path(name), "out": DEFAULT_OUTPUT_DIRECTORY}
    return arguments
