"""Teacher models (`guide`): frozen models that provide features and, for CLIP, zero-shot similarities."""

from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cowa_plugin.data.domain import NO_LABEL, Domain
from cowa_plugin.data.embeddings import Embeddings
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Subset, Target
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.engine.pipelines import CachedFeaturePipeline
from cowa_plugin.errors import CowaError, summarize_exception
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import create_backbone, resolve_backbone_name
from cowa_plugin.models.multiscale import create_multiscale_backbone
from cowa_plugin.presets import DEFAULT_PROMPT, DINO, PRESETS

CLIP = "clip"
CLIP_WEIGHTS = "hf-hub:timm/vit_base_patch32_clip_224.openai"
_PROMPT_BATCH_SIZE = 256


def check_teachers(names: Sequence[str], prompt: str) -> None:
    """Raise an error if `names` or `prompt` is invalid, without downloading anything."""
    for name in set(names) - {CLIP, DINO}:
        resolve_backbone_name(name)
    if CLIP in names and not find_spec("open_clip"):
        raise CowaError('`guide=clip` needs open_clip; in the repository, run pip install ".[clip]"')
    if prompt != DEFAULT_PROMPT and CLIP not in names:
        raise CowaError(f"`prompt` is {prompt!r}, but only `guide=clip` uses a prompt")
    if "{}" not in prompt:
        raise CowaError(f"`prompt` must contain {{}} as the placeholder for the class name, not {prompt!r}")


def compute_teacher_outputs(
    names: Sequence[str],
    target: Target | TorchDatasetSource,
    classes: Sequence[str] | None,
    prompt: str,
    device: torch.device,
) -> tuple[list[BatchSource], Tensor | None]:
    """Return each teacher's features of `target`, and CLIP's N x K cosine similarities to `classes`."""
    if not names:
        return [], None
    if CLIP in names and classes is None:
        raise CowaError("`guide=clip` needs the class names; pass them as `classes`")
    images = _get_image_files(target)
    features = {
        name: _create_teacher_pipeline(name, device).load_inputs(images) for name in sorted(set(names))
    }
    if classes is None or CLIP not in names:
        return list(features.values()), None
    prompts = tuple(prompt.replace("{}", name.replace("_", " ")) for name in classes)
    text_features = _encode_prompts(prompts).to(device)
    similarities = [
        functional.normalize(batch, dim=1) @ text_features.T for batch in features[CLIP].iter_test_batches()
    ]
    return list(features.values()), torch.cat(similarities)


def _get_image_files(target: Target | TorchDatasetSource) -> Target:
    """Return the image files of `target`. A teacher cannot use tensors preprocessed for another model."""
    if isinstance(target, Target) and not isinstance(target.domain, Embeddings):
        return target
    samples = getattr(target.array, "samples", None) if isinstance(target, TorchDatasetSource) else None
    if not samples:
        raise CowaError(
            "`guide` needs image files; pass a directory, or a dataset with a samples list like ImageFolder"
        )
    paths = tuple(Path(path) for path, _ in samples)
    return Subset.from_domain(Domain(paths, (NO_LABEL,) * len(paths))).drop_labels()


@lru_cache(maxsize=4)  # A sweep uses the same teachers in every run.
def _create_teacher_pipeline(name: str, device: torch.device) -> CachedFeaturePipeline:
    if name == CLIP:
        image_encoder = _load_clip()[0].visual
        config = image_encoder.preprocess_cfg
        image_size = config["size"][0]
        preprocessing = Preprocessing(
            image_size,
            image_size,
            tuple(config["mean"]),
            tuple(config["std"]),
            resize_mode="shorter",
            interpolation=config["interpolation"],
            round_margin=True,
        )
        backbone = Backbone.around(image_encoder, preprocessing, pretrained=True)
    elif name == DINO:  # Identical to the preset's backbone, so that they share cached features.
        backbone = create_multiscale_backbone(str(PRESETS[DINO].backbone))
    else:
        backbone = create_backbone(name)
    if not backbone.pretrained:
        raise CowaError(f"`guide` must be a pretrained model, but {name} has no pretrained weights")
    return CachedFeaturePipeline(backbone, device)


@lru_cache(maxsize=1)
def _load_clip() -> tuple[Any, Any]:
    """Return the CLIP model and its tokenizer."""
    import open_clip

    try:
        return open_clip.create_model(CLIP_WEIGHTS).eval(), open_clip.get_tokenizer(CLIP_WEIGHTS)
    except (OSError, RuntimeError) as error:
        raise CowaError(
            f"the weights of `guide=clip` could not be downloaded: {summarize_exception(error)}"
        ) from error


@lru_cache(maxsize=1)
@torch.no_grad()
def _encode_prompts(prompts: tuple[str, ...]) -> Tensor:
    model, tokenizer = _load_clip()
    token_batches = tokenizer(list(prompts)).split(_PROMPT_BATCH_SIZE)
    return torch.cat([model.encode_text(tokens, normalize=True) for tokens in token_batches])
