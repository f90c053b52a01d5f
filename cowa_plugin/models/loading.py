"""The public `load_model`, which accepts what the commands accept as `model`."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from cowa_plugin.data.parsers.class_names import read_class_names
from cowa_plugin.errors import create_choice_error
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.functions import ModelBuilder
from cowa_plugin.models.importers.architectures import LoadOptions
from cowa_plugin.models.importers.dispatch import import_model

logger = logging.getLogger(__name__)


def load_model(
    folder: Path | str,
    build: ModelBuilder | None = None,
    *,
    backbone: str | None = None,
    class_names: Sequence[str] | Path | str | None = None,
    only_to_predict: bool = False,
    **options: Any,
) -> tuple[Classifier, list[str]]:
    """Load a saved model, or import a third-party one and log what its files leave to be assumed.

    Args:
        folder: A saved model, the output directory of `cowa adapt`, a checkpoint file, a timm or Hugging Face
            directory or name, or `module:function`. Only a name needs network access.
        build: For a saved model that a function builds, that function. Code named in the files is never run.
        backbone: The architecture of a checkpoint, by name or as `module:function`.
        class_names: The class names in logit order, or a file that lists them, if the model has none.
        only_to_predict: Load DINOv2 as an inference-only network, which saves seconds by not importing timm.
        **options: Values that a checkpoint may omit, named as the commands' flags: `input_size`, `resize`,
            `resize_mode`, `interpolation`, `mean`, `std`, `activation`, `weights_key` and `reference`.
            `embedding_dim` is the input size of a `module:function` that takes embeddings.

    Returns:
        The model, on the CPU and in eval mode, and its class names.

    Raises:
        CowaError: If the files are missing, corrupt or inconsistent, or if a required argument is missing.
    """
    option_names = [field.name for field in fields(LoadOptions)]
    for name in options.keys() - option_names:
        raise create_choice_error("option of load_model", name, option_names)
    if isinstance(class_names, str | PathLike):
        class_names = read_class_names(Path(class_names))
    classes = None if class_names is None else list(map(str, class_names))
    model, classes = import_model(
        folder, backbone, classes, only_to_predict=only_to_predict, build=build, **options
    )
    for assumption in model.origin.assumptions if model.origin else ():
        logger.warning("%s: assumption: %s", folder, assumption)
    return model.eval(), classes
