"""Import any supported model as a `Classifier` with the same logits and preprocessing."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cowa_plugin.data.names import normalize_name
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models import functions, hugging_face
from cowa_plugin.models.backbones import (
    FUNCTION_PREFIX,
    create_timm_model,
    get_timm_config,
    resolve_backbone_name,
)
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.importers.architectures import (
    MERGE_ADAPTER_HELP,
    LoadOptions,
    add_assumptions,
    import_checkpoint,
    is_same_architecture,
    select_architecture,
)
from cowa_plugin.models.importers.checkpoints import Checkpoint, StateDict, read_checkpoint
from cowa_plugin.models.importers.matching import restore_classifier
from cowa_plugin.models.importers.metadata import find_class_names
from cowa_plugin.models.importers.preprocessing import (
    get_library_defaults,
    resolve_preprocessing,
    to_overrides,
)
from cowa_plugin.models.importers.probing import check_transform
from cowa_plugin.models.importers.reference import ReferenceMismatchError, check_reference
from cowa_plugin.models.layers import list_layer_types
from cowa_plugin.models.store import DESCRIPTION_FILE, WEIGHTS_FILE, load_model

DEFAULT_BACKBONE = "resnet50.tv_in1k"
_PREPROCESSING_PREFIX = "preprocessing at import: "

ImportedModel = tuple[Classifier, Sequence[str] | None]
"""A model, and its class names if its files have them."""


def import_model(
    location: str | Path,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    default_backbone: str = DEFAULT_BACKBONE,
    get_default_classes: Callable[[], Sequence[str] | None] = lambda: None,
    only_to_predict: bool = False,
    build: functions.ModelBuilder | None = None,
    **load_options: Any,
) -> tuple[Classifier, list[str]]:
    """Return the model at `location` (a path, a timm or Hub name, or `module:function`) and its class names.

    `backbone`, `classes` and `load_options` (the fields of `LoadOptions`) come from the user.
    `default_backbone` and `get_default_classes()` apply if neither the user nor the files specify a value.
    `only_to_predict` and `build` are passed to `load_model`.
    """
    options = LoadOptions(**load_options)
    path = Path(str(location).removeprefix("local-dir:"))
    is_saved_weights = path.name == WEIGHTS_FILE and path.with_name(DESCRIPTION_FILE).is_file()
    if is_saved_weights or path.name in (DESCRIPTION_FILE, hugging_face.CONFIG_FILE):
        path = path.parent
    function_name = backbone if backbone and functions.is_builder_reference(backbone) else None
    saved_directories = [
        directory for directory in (path, path / "model") if (directory / DESCRIPTION_FILE).is_file()
    ]
    stored_classes: Sequence[str] | None
    if saved_directories:
        model, stored_classes = _load_saved_model(saved_directories[0], function_name, build, only_to_predict)
        _check_overrides_match(location, model, stored_classes, classes, options)
    elif build:
        raise CowaError(f"`build` requires a saved model, got {location}; set `backbone=module:function`")
    elif path.exists() and not _is_hugging_face_directory(path):
        model, stored_classes = _import_file(path, backbone, default_backbone, options)
        backbone = None  # It selected the architecture, so it needs no check below.
    else:
        model, stored_classes = _import_from_library(str(location), path, options)
    uses_function = function_name and model.backbone.name.startswith(FUNCTION_PREFIX)
    if backbone and not (uses_function or is_same_architecture(backbone, model.backbone.name)):
        raise CowaError(f"{location} is a {model.backbone.name}, but `backbone` is {backbone}")
    if not saved_directories:
        _check_forward_pass(location, model)
        if (
            "assumed" in (source := model.backbone.preprocessing.source)
            and not model.backbone.takes_embeddings
        ):
            add_assumptions(model, [f"{_PREPROCESSING_PREFIX}{source}"])
    class_names = _validate_class_names(location, model, classes or stored_classes or get_default_classes())
    if options.reference:
        _verify_import(model, class_names, Path(options.reference))
    return model, class_names


def _verify_import(model: Classifier, classes: Sequence[str], reference: Path) -> None:
    try:
        check_reference(model, classes, reference)
    except ReferenceMismatchError as error:
        details = "; ".join(describe_import(model))
        raise CowaError(f"{error}; check `class_names` and the following. {details}") from None


def describe_import(model: Classifier) -> list[str]:
    """Return a line for the preprocessing of `model`, and one for each assumption of its import."""
    preprocessing = model.backbone.preprocessing
    assumptions = model.origin.assumptions if model.origin else ()
    lines = [] if model.backbone.takes_embeddings else [f"preprocessing: {preprocessing}"]
    redundant_text = _PREPROCESSING_PREFIX + preprocessing.source
    return lines + [f"assumption: {text}" for text in assumptions if text != redundant_text]


def _is_hugging_face_directory(path: Path) -> bool:
    has_config = any(
        (path / name).is_file() for name in (hugging_face.CONFIG_FILE, hugging_face.ADAPTER_FILE)
    )
    return has_config and not any(path.glob("*_F*.pt"))


def _import_file(
    path: Path, backbone: str | None, default_backbone: str, options: LoadOptions
) -> ImportedModel:
    checkpoint = read_checkpoint(path, options.weights_key)
    if backbone and functions.is_builder_reference(backbone):
        model = _import_function(backbone, options, path, checkpoint)
    else:
        architecture = select_architecture(checkpoint, backbone, default_backbone)
        model = import_checkpoint(path, checkpoint, architecture, options)
        if not backbone and not model.backbone.takes_embeddings:
            add_assumptions(model, [f"the backbone is {architecture}"])
    add_assumptions(model, checkpoint.assumptions)
    return model, find_class_names(checkpoint.metadata)


def _import_from_library(location: str, path: Path, options: LoadOptions) -> ImportedModel:
    """Import a Hugging Face directory or name, a function or a timm name."""
    options.reject_options(location, "is not a checkpoint file", "weights_key")
    if path.exists():
        return _import_directory(path, options)
    if repository := hugging_face.parse_hub_name(location):
        return _import_directory(hugging_face.download_model(repository), options)
    if functions.is_builder_reference(location):
        return _import_function(location, options), None
    return _import_pretrained_timm(location, options)


def _load_saved_model(
    directory: Path, function_name: str | None, build: functions.ModelBuilder | None, only_to_predict: bool
) -> tuple[Classifier, list[str]]:
    build = functions.get_model_builder(FUNCTION_PREFIX + function_name) if function_name else build
    model, classes = load_model(directory, build, only_to_predict=only_to_predict)
    if function_name and model.backbone.name.startswith(FUNCTION_PREFIX):
        model.backbone.name = FUNCTION_PREFIX + function_name  # The function may have moved since the save.
    return model, classes


def _validate_class_names(location: object, model: Classifier, names: Sequence[str] | None) -> list[str]:
    if not names:
        raise CowaError(
            f"{location} contains no class names, and their order cannot be inferred; set `class_names` to "
            "a file with one name per line, or to the image list that the model was trained on"
        )
    if len(names) != model.num_classes:
        raise CowaError(
            f"{location} has {model.num_classes} classes, but {len(names)} are named; check `class_names`"
        )
    return list(names)


def _check_overrides_match(
    location: object,
    model: Classifier,
    stored_classes: Sequence[str],
    classes: Sequence[str] | None,
    options: LoadOptions,
) -> None:
    """Raise if `classes` or `options` differ from the values that a saved model stores."""
    if classes and list(classes) != stored_classes:
        raise CowaError(f"{location} stores its class names, and `class_names` differs from them; omit it")
    layer_types = {"none", *list_layer_types(model.bottleneck), *list_layer_types(model.head)}
    if options.activation and not set(options.activation.split(",")) <= layer_types:
        options.reject_options(location, "stores its layers", "activation")
    options.reject_options(location, "stores one model", "weights_key")
    if not options.preprocessing.values:
        return
    stored = model.backbone.preprocessing
    requested = resolve_preprocessing([to_overrides(stored, ""), options.preprocessing], stored.grey)
    if to_overrides(requested, "") != to_overrides(stored, ""):
        raise CowaError(f"{location} stores its preprocessing, and the options differ from it; omit them")


@torch.no_grad()
def _check_forward_pass(location: object, model: Classifier) -> None:
    shape = model.backbone.input_shape
    try:
        logits = model(torch.zeros(1, *shape))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise CowaError(
            f"{location} fails on an input of shape {shape}: {summarize_exception(error)}"
        ) from error
    if not logits.isfinite().all():
        raise CowaError(f"{location} has weights that are NaN or infinite")


def _import_function(
    name: str, options: LoadOptions, location: object = None, checkpoint: Checkpoint | None = None
) -> Classifier:
    options.reject_options(name, "builds its own layers", "activation")
    module = functions.unwrap_compiled_modules(functions.build_module(name))
    flags = options.preprocessing
    overrides = [get_library_defaults("torchvision", resize_mode="shorter")]
    if checkpoint:
        prefix = functions.load_checkpoint_weights(module, location, checkpoint)
    is_grayscale = functions.has_grayscale_input(module)
    if not options.embedding_dim:
        stored = [checkpoint.read_preprocessing("from the checkpoint", flags.values)] if checkpoint else []
        overridden = [field for values, _ in (*stored, flags) for field in values]
        overrides += functions.find_module_preprocessing(module, overridden) + stored
        overrides += functions.find_input_normalization(module, resolve_preprocessing([*overrides, flags]))
    preprocessing = resolve_preprocessing([*overrides, flags], is_grayscale)
    try:
        model = functions.wrap_module(module, name, preprocessing, options.embedding_dim)
    except CowaError as error:
        raise CowaError(f"{name}: {error}; `input_size` sets the image size") from error
    if checkpoint and model.origin:
        model.origin = model.origin.add_key_prefix(prefix, checkpoint.candidate_state_dicts[-1].weights)
    return model


def _import_directory(directory: Path, options: LoadOptions) -> ImportedModel:
    if (directory / hugging_face.ADAPTER_FILE).is_file():
        raise CowaError(f"{directory} contains PEFT adapter weights, such as LoRA's; {MERGE_ADAPTER_HELP}")
    config = hugging_face.read_config(directory / hugging_face.CONFIG_FILE)
    if not hugging_face.is_timm_config(config):
        return _import_transformers(directory, config, options)
    weights_path = next(filter(Path.is_file, (directory / name for name in hugging_face.WEIGHT_FILES)), None)
    if not weights_path:
        raise CowaError(f"{directory} contains neither {' nor '.join(hugging_face.WEIGHT_FILES)}")
    metadata = {"label_names": config.get("labels")} | config.get("pretrained_cfg", {}) | config
    model_kwargs = {"global_pool": config.get("global_pool")} | (config.get("model_args") or {})
    metadata |= {"model_kwargs": model_kwargs}
    if (image_size := model_kwargs.get("img_size")) and metadata.get("fixed_input_size"):  # As in timm.
        metadata["input_size"] = (3, *image_size) if isinstance(image_size, list) else (3, *[image_size] * 2)
    checkpoint = replace(read_checkpoint(weights_path), metadata=metadata)
    return _import_timm(directory, checkpoint, config["architecture"], options, "from config.json")


def _import_timm(
    location: object, checkpoint: Checkpoint, name: str, options: LoadOptions, source: str
) -> ImportedModel:
    """Import a model whose `checkpoint.metadata` is a timm configuration, and verify its preprocessing."""
    from timm.data import create_transform, resolve_data_config

    data_config = resolve_data_config(pretrained_cfg=checkpoint.metadata)
    metadata = checkpoint.metadata | data_config
    model = import_checkpoint(location, replace(checkpoint, metadata=metadata), name, options, source)
    if not options.preprocessing.values:
        preprocessing = model.backbone.preprocessing
        if preprocessing.grey:  # timm's transform fails on one channel with three means.
            data_config |= {"mean": preprocessing.mean[:1], "std": preprocessing.std[:1]}
        check_transform(preprocessing, create_transform(**data_config), f"timm's transform for {location}")
    _set_export_format(model, "timm")
    return model, find_class_names(metadata) or _get_imagenet_names(metadata)


def _import_pretrained_timm(name: str, options: LoadOptions) -> ImportedModel:
    try:
        name = resolve_backbone_name(name)
        config = get_timm_config(name).to_dict()
    except CowaError as error:
        raise CowaError(f"no file or directory {name}, and no such timm model: {error}") from None
    if not config["num_classes"]:
        raise CowaError(f"{name} has no head; train one with cowa train `backbone={name}`")
    state_dict = StateDict.from_mapping(create_timm_model(name, pretrained=True).state_dict())
    return _import_timm(
        name, Checkpoint([state_dict], config), name, options, "from timm's data configuration"
    )


def _get_imagenet_names(config: dict[str, Any]) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not (subset := infer_imagenet_subset(config)):
        return None
    imagenet = ImageNetInfo(subset)
    synsets = imagenet.label_names()
    names = [imagenet.label_name_to_description(synset).partition(",")[0] for synset in synsets]
    name_counts = Counter(
        map(normalize_name, names)
    )  # Some names are ambiguous: "crane" is a bird and a machine.
    return [
        name if name_counts[normalize_name(name)] == 1 else f"{name} ({synset})"
        for name, synset in zip(names, synsets, strict=True)
    ]


def _import_transformers(directory: Path, config: dict[str, Any], options: LoadOptions) -> ImportedModel:
    options.reject_options(directory, "stores its layers", "activation")
    original = hugging_face.load_transformers_model(directory)
    is_grayscale = functions.has_grayscale_input(original)
    overrides, preprocessor = hugging_face.read_transformers_preprocessing(
        directory, config, is_grayscale, options.preprocessing.values
    )
    preprocessing = resolve_preprocessing([*overrides, options.preprocessing], is_grayscale)
    backbone = hugging_face.create_transformers_backbone(config, preprocessing)
    model = restore_classifier(directory, backbone, StateDict.from_mapping(original.state_dict())).model
    if preprocessing != resolve_preprocessing(overrides, is_grayscale):
        preprocessor = None  # An export reuses the processor only if `options` left it unchanged.
    _set_export_format(model, "transformers", preprocessor)
    return model, find_class_names({"id2label": original.config.id2label})


def _set_export_format(model: Classifier, library: str, preprocessor: dict[str, Any] | None = None) -> None:
    """Record the library whose configuration defines the layers, so that none of them is an assumption."""
    assert model.origin
    model.origin = replace(model.origin, form=library, preprocessor=preprocessor, assumptions=())
