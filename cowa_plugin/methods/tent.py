"""Tent: entropy minimization on the affine parameters of the normalization layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Adam, Optimizer

from cowa_plugin.errors import CowaError
from cowa_plugin.methods import source_free
from cowa_plugin.methods.registry import register_method
from cowa_plugin.scoring.confidence import entropy

NORMALIZATION_LAYERS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class TentConfig(source_free.Config):
    """From DequanWang/tent: `cfgs/tent.yaml`. The optimizer is Adam, and `momentum` is its first beta."""

    epochs: int = 1
    batch_size: int = 200
    lr: float = 1e-3
    backbone_lr_scale: float = 1.0
    lr_decay: float = 0.0
    weight_decay: float = 0.0


@register_method("tent", replaceable=True)
class Tent(source_free.SourceFreeMethod[TentConfig]):
    """Test entropy minimization (Wang et al., ICLR 2021), evaluated after adaptation, not online."""

    settings = ("uda",)
    Config = TentConfig

    def make_optimizers(self) -> list[Optimizer]:
        config, model = self.config, self.model
        norm_layers = [module for module in model.modules() if isinstance(module, NORMALIZATION_LAYERS)]
        norm_parameters = {parameter for layer in norm_layers for parameter in layer.parameters()}
        trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if norm_parameters.isdisjoint(trainable_parameters):
            raise CowaError("tent trains only normalization layers, and this model has no trainable one")
        self.frozen_parameters = [
            parameter for parameter in trainable_parameters if parameter not in norm_parameters
        ]
        for parameter in self.frozen_parameters:
            parameter.requires_grad_(False)
        backbone_parameters, scale = self.get_backbone_parameter_group()
        param_groups: list[dict[str, Any]] = [
            {"params": list(backbone_parameters), "lr": scale * config.lr},
            {"params": [*model.bottleneck.parameters(), *model.head.parameters()]},
        ]
        betas = (config.momentum, 0.999)
        return [Adam(param_groups, config.lr, betas, weight_decay=config.weight_decay, fused=True)]

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        yield entropy(self.model(self.inputs.test_view(indices))).mean()

    def finish_training(self) -> None:
        if self.config.epochs:
            for parameter in self.frozen_parameters:
                parameter.requires_grad_(True)
            self.update_batch_norm_statistics()
        super().finish_training()

    @torch.no_grad()
    def update_batch_norm_statistics(self) -> None:
        """Replace the BatchNorm running statistics with the target's.

        The authors use batch statistics at test time. Running statistics keep predictions batch-independent.
        """
        layers = [
            module for module in self.train().modules() if isinstance(module, _BatchNorm) and module.training
        ]
        if not layers:
            return
        momenta = [layer.momentum for layer in layers]
        for batch_count, indices in enumerate(self.sample_batches(), 1):
            for layer in layers:
                layer.momentum = 1 / batch_count  # A cumulative average over the batches.
            self.model(self.inputs.test_view(indices))
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
