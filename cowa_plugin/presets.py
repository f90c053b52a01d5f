"""Presets that trade compute for accuracy. The CLI help lists them, so this module must not import torch."""

from dataclasses import dataclass, field

from cowa_plugin.config import Recipe
from cowa_plugin.errors import create_choice_error

PAPER = "paper"
FROZEN = "frozen"
FAST = "fast"
DINO = "dino"
LAST_STAGE = "last-stage"
DEFAULT_PROMPT = "a photo of a {}."
"""The text template of the CLIP teacher, with `{}` for the class name."""


@dataclass(frozen=True)
class Preset:
    name: str
    description: str
    frozen: bool = True
    multiscale: bool = False
    """Whether a newly trained source model uses `models/multiscale.py`. A loaded model is unaffected."""
    backbone: str | None = None
    """Overrides the dataset's default backbone."""
    recipe: Recipe = field(default_factory=dict)


def _build_recipe(source_weight_decay: float, **cowa_values: object) -> Recipe:
    return {"source": {"weight_decay": source_weight_decay}, "cowa": cowa_values}


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(PAPER, "Fine-tunes the whole network, as published.", frozen=False),
        Preset(LAST_STAGE, "Fine-tunes a ResNet's last stage, on activations computed once.", frozen=False),
        Preset(FROZEN, "The published hyperparameters, on cached features of the center crop."),
        Preset(
            FAST,
            "Cached features, at three scales for a ResNet, with hyperparameters tuned for them.",
            multiscale=True,
            recipe=_build_recipe(
                3e-2, epochs=25, lr=0.03, head_lr_scale=0.0, weight_power=0.5, backbone_label_epochs=4
            ),
        ),
        Preset(
            DINO,
            "Cached features of the center crop, from DINOv2 ViT-S/14.",
            multiscale=True,
            backbone="vit_small_patch14_dinov2.lvd142m",
            recipe=_build_recipe(1e-2, epochs=25, lr=0.03, weight_power=0.5),
        ),
    )
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise create_choice_error("preset", name, PRESETS)
    return PRESETS[name]


def choose_default_preset(backbone: str | None) -> str:
    """Return the preset with the best measured accuracy for its run time. `None` allows any backbone."""
    return DINO if backbone in (None, PRESETS[DINO].backbone) else FAST
