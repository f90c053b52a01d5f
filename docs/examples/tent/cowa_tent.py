"""A method plugin: `pip install` this directory, then `cowa run --method tent`."""

from dataclasses import dataclass

from torch import nn

from cowa_plugin.methods import SourceFreeMethod, source_free
from cowa_plugin.scoring.confidence import entropy


class Tent(SourceFreeMethod):
    """Entropy minimization that updates only the BatchNorm layers."""

    settings = ("uda",)

    @dataclass(frozen=True)
    class Config(source_free.Config):
        epochs: int = 5
        lr: float = 1e-3

    def make_optimizers(self):
        norm_layers = [
            layer for layer in self.model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        ]
        return [self.sgd((nn.ModuleList(norm_layers).parameters(), 1.0))]

    def losses(self, indices):
        yield entropy(self.model(self.inputs.train_view(indices))).mean()
