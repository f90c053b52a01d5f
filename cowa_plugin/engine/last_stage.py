"""Fine-tune only a ResNet's last stage, on precomputed activations of the earlier stages."""

import numpy as np
import torch
from torch import nn

from cowa_plugin import cache
from cowa_plugin.data.inputs import ActivationBatchSource, BatchSource
from cowa_plugin.data.samples import TorchDatasetSource
from cowa_plugin.data.subset import Subset, Target
from cowa_plugin.data.views import Preprocessing
from cowa_plugin.engine.pipelines import ImagePipeline
from cowa_plugin.errors import CowaError
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.classifier import Classifier
from cowa_plugin.models.copying import copy_module
from cowa_plugin.models.inference import is_resnet
from cowa_plugin.models.wrapping import Tap
from cowa_plugin.presets import LAST_STAGE, PAPER

# In execution order. timm's `act1` is torchvision's `relu`.
_FROZEN_LAYER_NAMES = ("conv1", "bn1", "act1", "relu", "maxpool", "layer1", "layer2", "layer3")


class LastStagePipeline(ImagePipeline):
    """The inputs are the activations of `layer3`, and the training backbone starts at `layer4`."""

    training_cost = 0.25

    def __init__(self, backbone: Backbone, flip: bool, device: torch.device) -> None:
        network = backbone.net.model if isinstance(backbone.net, Tap) else backbone.net
        if not is_resnet(network) or backbone.preprocessing.scales:
            raise CowaError(
                f"`preset={LAST_STAGE}` needs a ResNet from timm or torchvision with one input scale; "
                f"`preset={PAPER}` fine-tunes any backbone"
            )
        super().__init__(backbone, flip, device)
        self._frozen_layers = [
            getattr(network, name) for name in _FROZEN_LAYER_NAMES if hasattr(network, name)
        ]

    def load_inputs(self, data: Subset | Target | TorchDatasetSource) -> BatchSource:
        images = super().load_inputs(data)
        frozen_stages = self._wrap_network(nn.Sequential(*self._frozen_layers), self.backbone.preprocessing)
        cache.get_directory().mkdir(parents=True, exist_ok=True)
        activations = self._compute_memory_mapped_outputs(frozen_stages, images, cache.get_directory())
        return ActivationBatchSource(activations, np.arange(len(images)), self.device)

    def build_training_backbone(self) -> Backbone:
        last_stage = copy_module(
            self.backbone.net, {id(layer): nn.Identity() for layer in self._frozen_layers}
        )
        return self._wrap_network(last_stage, Preprocessing())

    def restore_full_model(self, model: Classifier) -> Classifier:
        full_backbone = copy_module(self.backbone)
        full_backbone.load_state_dict(model.backbone.state_dict(), strict=False)
        return model.copy_with_backbone(full_backbone)

    def _wrap_network(self, network: nn.Module, preprocessing: Preprocessing) -> Backbone:
        wrapper = Backbone(network, self.backbone.out_features, preprocessing, self.backbone.pretrained)
        wrapper.use_bfloat16 = self.backbone.use_bfloat16
        wrapper.allows_fast_path = self.backbone.allows_fast_path
        return wrapper
