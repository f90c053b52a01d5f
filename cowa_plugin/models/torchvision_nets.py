"""torchvision's classifiers as backbones."""

import numpy as np
from torch import nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.errors import CowaError, create_choice_error
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.importers.preprocessing import PreprocessingOverrides, get_library_defaults

TORCHVISION_PREFIX = "torchvision:"
# When pretrained, these models convert ImageNet normalization to mean 0.5 and std 0.5 in `forward`.
_INCEPTION_MODELS = ("googlenet", "inception_v3")


def list_torchvision_models() -> list[str]:
    from torchvision import models

    return models.list_models(models)


def create_torchvision_backbone(name: str, crop: int, keeps_hidden_layers: bool = True) -> Backbone:
    """Build the model `name` without its last Linear layer, or without its entire `classifier` block."""
    from torchvision import models

    if name not in list_torchvision_models():
        raise create_choice_error("torchvision model", name, list_torchvision_models())
    options: dict[str, object] = {"image_size": crop} if name.startswith("vit_") else {}
    if name in _INCEPTION_MODELS:
        options = {"aux_logits": False, "init_weights": False}
    net = models.get_model(name, weights=None, num_classes=1, **options)
    linear_names = [key for key, layer in net.named_modules() if isinstance(layer, nn.Linear)]
    if not linear_names:
        raise CowaError(f"torchvision's {name} has no Linear head, so it cannot be adapted")
    head_name = linear_names[-1] if keeps_hidden_layers else linear_names[-1].partition(".")[0]
    net.set_submodule(head_name, nn.Identity())
    backbone = Backbone.around(net, Preprocessing(crop, crop), pretrained=False)
    backbone.name = TORCHVISION_PREFIX + name
    backbone.options = {"keeps_hidden_layers": keeps_hidden_layers}
    return backbone


def fold_input_transform(name: str, stored: PreprocessingOverrides) -> PreprocessingOverrides:
    """Compose the `stored` normalization with the `transform_input` step of `name`, if it has one."""
    if name not in _INCEPTION_MODELS or not {"mean", "std"} <= stored.values.keys():
        return stored
    std = np.array(stored.values["std"]) * 0.5 / Preprocessing.std
    mean = stored.values["mean"] - (2 * np.array(Preprocessing.mean) - 1) * std
    values = {**stored.values, "mean": mean.tolist(), "std": std.tolist()}
    return PreprocessingOverrides(values, f"{stored.source}, with transform_input=True assumed")


def get_torchvision_preprocessing(name: str) -> PreprocessingOverrides:
    """Return the preprocessing of the first pretrained weights of `name`, without downloading them."""
    from torchvision import models

    transform = next(iter(models.get_model_weights(name))).transforms()
    return get_library_defaults(
        "torchvision",
        crop=transform.crop_size[0],
        resize=transform.resize_size[0],
        resize_mode="shorter",
        interpolation=transform.interpolation.value,
        **({"mean": [0.5], "std": [0.5]} if name in _INCEPTION_MODELS else {}),
    )
