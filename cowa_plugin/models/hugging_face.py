"""transformers and timm models in Hugging Face's directory format, on disk or on the Hub."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.files import read_text
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.importers.preprocessing import (
    PreprocessingOverrides,
    get_library_defaults,
    parse_preprocessing,
    to_overrides,
)
from cowa_plugin.models.importers.probing import measure_transform

TRANSFORMERS_PREFIX = "transformers:"
CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
ADAPTER_FILE = "adapter_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_NAME_PATTERN = re.compile(
    r"hf[-_]hub:(.+)|([\w-]+/[\w.-]+(?<!\.pt)(?<!\.pth)(?<!\.tar)(?<!\.ckpt)(?<!\.safetensors))"
)
# Configuration keys that would make transformers download or import code.
_CODE_KEY_PATTERN = re.compile(r"^_|auto_map|implementation|quantization|kernel_config")
# Tensors of earlier transformers versions, or for pretraining, that do not affect the logits.
_UNUSED_KEY_PATTERN = re.compile(r"(position_ids|relative_position_index|num_batches_tracked|mask_token)$")


def parse_hub_name(location: str) -> str | None:
    """Return the repository in `hf-hub:owner/name`, or in `owner/name` if no directory `owner` exists."""
    match = _HUB_NAME_PATTERN.fullmatch(location)
    if not match:
        return None
    return match[1] or (None if Path(location).parent.exists() else match[2])


def download_model(name: str) -> Path:
    """Download a repository's configuration and one weights file, and return their cache directory."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        directory = Path(hf_hub_download(repository, CONFIG_FILE, revision=revision or None)).parent
        if not is_timm_config(read_config(directory / CONFIG_FILE)):
            _download_first_file(repository, revision or None, (PREPROCESSOR_FILE, PROCESSOR_FILE))
        _download_first_file(repository, revision or None, WEIGHT_FILES)
    except Exception as error:  # The client raises the exceptions of several HTTP libraries.
        raise CowaError(
            f"no file or directory {name}, and the Hub download failed: {summarize_exception(error)}"
        ) from error
    return directory


def _download_first_file(repository: str, revision: str | None, filenames: Sequence[str]) -> None:
    """Download the first of `filenames` that exists. A failed request does not mean that a file is absent."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    failed_names = []
    for filename in filenames:
        try:
            hf_hub_download(repository, filename, revision=revision)
            return
        except LocalEntryNotFoundError:
            if try_to_load_from_cache(repository, filename, revision=revision) is None:
                failed_names.append(filename)
        except EntryNotFoundError:
            continue
    if failed_names:
        raise OSError(f"{failed_names[0]} is not cached, and the Hub is unreachable")


def read_config(path: Path) -> dict[str, Any]:
    with suppress(json.JSONDecodeError):
        if isinstance(config := json.loads(read_text(path)), dict):
            return config
    raise CowaError(f"{path} is corrupt: it must contain a JSON object")


def is_timm_config(config: Mapping[str, Any]) -> bool:
    return "architecture" in config


@contextmanager
def use_transformers() -> Iterator[Any]:
    """Yield the transformers module, with its progress bars and loading reports disabled."""
    try:
        import transformers
    except ImportError:
        raise CowaError("this model needs transformers: pip install 'cowa_plugin[transformers]'") from None
    logging = transformers.logging
    previous_verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(previous_verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def remove_code_entries(config: Any) -> Any:
    """Return `config` without the entries, at any depth, that refer to code."""
    if not isinstance(config, dict):
        return config
    return {
        key: remove_code_entries(value)
        for key, value in config.items()
        if not _CODE_KEY_PATTERN.search(str(key))
    }


def _create_auto_config(transformers: Any, config: Mapping[str, Any]) -> Any:
    if is_timm_config(config) or "timm" in str(config.get("model_type")):
        raise CowaError("a timm model must be built by timm, but this configuration uses transformers")
    return transformers.AutoConfig.for_model(**remove_code_entries(dict(config)))


def create_transformers_model(config: Mapping[str, Any]) -> Any:
    """Build the classifier that `config` describes, with random weights."""
    with use_transformers() as transformers:
        return transformers.AutoModelForImageClassification.from_config(
            _create_auto_config(transformers, config), trust_remote_code=False, dtype=torch.float32
        )


def load_transformers_model(directory: Path) -> Any:
    """Load the classifier in `directory`, in float32 and eval mode."""
    with use_transformers() as transformers:
        try:
            model, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
                directory,
                config=_create_auto_config(transformers, read_config(directory / CONFIG_FILE)),
                dtype=torch.float32,
                local_files_only=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, RuntimeError, SafetensorError, TypeError, ValueError, UnpicklingError) as error:
            raise CowaError(
                f"cannot load an image classifier from {directory}: {summarize_exception(error)[:200]}"
            ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise CowaError(f"{directory} contains no trained classifier: {missing_keys[0]} is missing")
    if unused_keys := sorted(filterfalse(_UNUSED_KEY_PATTERN.search, loading_info["unexpected_keys"])):
        raise CowaError(
            f"{directory} has {unused_keys[0]}, which fits no layer of {type(model).__name__}; "
            "set `model` to a module:function that loads it with its own class"
        )
    return model.eval()


class Logits(nn.Module):
    """Returns the `logits` field of a transformers model's output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, return_dict=True).logits


def create_transformers_backbone(config: Mapping[str, Any], preprocessing: Preprocessing) -> Backbone:
    """Build a transformers classifier without its last Linear layer."""
    model = create_transformers_model(config)
    heads = [
        name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "classifier" in name
    ]
    if len({name.partition(".")[0] for name in heads}) != 1:
        raise CowaError(f"{type(model).__name__} has {len(heads)} Linear heads; adaptation needs exactly one")
    model.set_submodule(heads[-1], nn.Identity())
    backbone = Backbone.around(Logits(model), preprocessing, pretrained=False)
    backbone.name = TRANSFORMERS_PREFIX + config["model_type"]
    backbone.options = {"config": remove_code_entries(dict(config))}
    return backbone


def read_transformers_preprocessing(
    location: Path | str, config: Mapping[str, Any], is_grayscale: bool, overridden: Collection[str]
) -> tuple[list[PreprocessingOverrides], dict[str, Any] | None]:
    """Return the preprocessing of the image processor at `location`, and that processor's configuration.

    Without a processor, `overridden` must include `mean` and `std`.
    """
    defaults = get_library_defaults("transformers", crop_pct=1, round_margin=False)
    with use_transformers() as transformers:
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                location, local_files_only=True, trust_remote_code=False, backend="pil"
            )
        except (ImportError, OSError, ValueError) as error:
            if any(Path(location, name).is_file() for name in (PREPROCESSOR_FILE, PROCESSOR_FILE)):
                raise CowaError(
                    f"cannot load the image processor in {location}: {summarize_exception(error)[:200]}"
                ) from error
            if not {"mean", "std"} <= set(overridden):
                raise CowaError(
                    f"{location} has no {PREPROCESSOR_FILE}; save the image processor there, or set `mean` "
                    "and `std`, with `input_size`, `resize` and `resize_mode`"
                ) from None
            size = {"image_size": config.get("image_size")}
            return [defaults, parse_preprocessing(size, f"from {CONFIG_FILE}", overridden)], None
        values = to_overrides(_measure_processor(processor, is_grayscale), "transformers").values
    overrides = [defaults, PreprocessingOverrides(values, "from the image processor")]
    return overrides, remove_code_entries(json.loads(processor.to_json_string()))


def _measure_processor(processor: Any, is_grayscale: bool) -> Preprocessing:
    name = type(processor).__name__

    def transform_image(image: Image.Image) -> Tensor:
        return processor(image, return_tensors="pt").pixel_values[0]

    try:
        mean, std = (
            tuple(torch.tensor(getattr(processor, key, None) or 1, dtype=torch.float64).expand(3).tolist())
            for key in ("image_mean", "image_std")
        )
        interpolation = Image.Resampling(processor.resample).name.lower()
        declared = Preprocessing(mean=mean, std=std, interpolation=interpolation, grey=is_grayscale)
        return measure_transform(transform_image, name, declared)
    except CowaError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CowaError(f"{name} is not supported: {summarize_exception(error)[:200]}") from error
