"""Backbones of the `fast` and `dino` presets: a ResNet averages three input scales, other models use one."""

from dataclasses import replace

from torch import Tensor, nn

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.backbones import create_backbone
from cowa_plugin.models.dinov2 import is_dinov2
from cowa_plugin.presets import DINO, PRESETS

# (center crop size, output size) pairs, as fractions of the image size.
RESNET_SCALES = ((1, 1), (1, 10 / 8), (11 / 16, 7 / 8))
DINO_IMAGE_SIZE = 196  # 14 x 14 patches. 224 pixels take a third longer, for almost the same accuracy.


class CubicMean(nn.Module):
    """Generalized-mean (GeM) pooling with p=3, which favors objects over background. Must follow a ReLU."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        # Halving gives about the scale of average pooling, which the learning rates assume.
        return feature_maps.float().pow(3).mean((2, 3)).clamp_min(1e-12).pow(1 / 3) / 2


def enable_cubic_pooling(backbone: Backbone) -> None:
    backbone.net.global_pool = CubicMean()


def has_cubic_pooling(backbone: Backbone) -> bool:
    return isinstance(getattr(backbone.net, "global_pool", None), CubicMean)


def create_multiscale_backbone(name: str, pretrained: bool = True) -> Backbone:
    """Build the backbone `name`, with scales only if pretrained: training from scratch needs random crops."""
    crop = DINO_IMAGE_SIZE if is_dinov2(name, {}) else Preprocessing.crop
    backbone = create_backbone(name, pretrained, crop)
    if backbone.pretrained:
        add_scales(backbone)
        backbone.allows_int8 = backbone.name == PRESETS[DINO].backbone  # Its accuracy in int8 is measured.
    return backbone


def add_scales(backbone: Backbone) -> None:
    """Add `RESNET_SCALES` and cubic pooling to a timm ResNet. Other models may need a fixed input size."""
    from timm.models import ResNet

    if isinstance(backbone.net, ResNet):
        enable_cubic_pooling(backbone)
        image_size = backbone.preprocessing.resize
        scales = tuple((round(crop * image_size), round(size * image_size)) for crop, size in RESNET_SCALES)
        backbone.preprocessing = replace(backbone.preprocessing, crop=image_size, scales=scales)
