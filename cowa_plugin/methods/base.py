"""The interface between a method and the training loop."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from cowa_plugin.config import ValidatedConfig, create_bounded_field
from cowa_plugin.data.inputs import BatchSource
from cowa_plugin.models.classifier import Classifier, Prediction
from cowa_plugin.settings import Setting

ParameterGroup = tuple[Iterable[nn.Parameter], float]
"""Parameters and their multiple of `config.lr`."""


@dataclass(frozen=True)
class Config(ValidatedConfig):
    """The hyperparameters of every method. A method extends it, and users can override each field."""

    epochs: int = 15
    batch_size: int = create_bounded_field(64, minimum=2)
    lr: float = 1e-2
    backbone_lr_scale: float = 0.1
    lr_decay: float = 10.0
    """The learning rate is `lr * (1 + lr_decay * t) ** -0.75`, for training progress `t` from 0 to 1."""
    momentum: float = create_bounded_field(0.9, maximum=1)
    weight_decay: float = 1e-3


def sample_shuffled_batches(sample_count: int, batch_size: int) -> tuple[Tensor, ...]:
    """Split shuffled indices into batches of near-equal size, so that BatchNorm never gets a tiny batch."""
    order = torch.randperm(sample_count) if sample_count > 1 else torch.zeros(2, dtype=torch.long)
    return order.tensor_split(min(math.ceil(sample_count / batch_size), len(order) // 2))


class Method[ConfigT: Config](nn.Module):
    """A training procedure for `self.model`. Its submodules and buffers are saved in each checkpoint.

    Most methods define only `losses`. Extend `SourceFreeMethod` or `SourceDataMethod`, not this class.
    """

    Config: ClassVar[Any] = Config
    settings: ClassVar[tuple[Setting, ...]] = ("uda",)
    needs_tllib: ClassVar[bool] = False

    def __init__(self, config: ConfigT, model: Classifier, inputs: BatchSource) -> None:
        super().__init__()
        self.config = config
        self.model = model
        self.inputs = inputs
        # The training loop updates these.
        self.optimizers: list[Optimizer] = []
        self.epoch = 0
        self.global_step = 0
        self.progress = 0.0
        self.logged_losses: dict[str, Tensor] = {}

    @classmethod
    def images_trained(cls, config: ConfigT, count: int) -> int:
        """Count the forward-backward passes of one epoch, for the time estimate.

        Args:
            config: The hyperparameters.
            count: The number of target images.

        Returns:
            The number of passes, in images.
        """
        return count

    def make_optimizers(self) -> list[Optimizer]:
        """Create the optimizers.

        Returns:
            By default, one SGD optimizer for all parameters that require a gradient.
        """
        backbone_parameters = set(self.model.backbone.parameters())
        other_parameters = [
            parameter for parameter in self.parameters() if parameter not in backbone_parameters
        ]
        return [self.sgd(self.get_backbone_parameter_group(), (other_parameters, 1.0))]

    def get_backbone_parameter_group(self) -> ParameterGroup:
        """Return the backbone's group. A backbone that is not pretrained uses the full learning rate."""
        backbone = self.model.backbone
        return backbone.parameters(), self.config.backbone_lr_scale if backbone.pretrained else 1.0

    def sgd(self, *groups: ParameterGroup, **options: Any) -> SGD:
        """Create a Nesterov SGD optimizer from `self.config`.

        Args:
            *groups: Pairs of parameters and their multiple of `config.lr`.
            **options: Overrides for the arguments of `torch.optim.SGD`.

        Returns:
            The optimizer.
        """
        config = self.config
        defaults: dict[str, Any] = {
            "momentum": config.momentum,
            "nesterov": config.momentum > 0,
            "weight_decay": config.weight_decay,
        }
        param_groups = [{"params": list(parameters), "lr": scale * config.lr} for parameters, scale in groups]
        return SGD(param_groups, fused=True, **(defaults | options))

    def get_lr_factor(self, step: int, step_count: int) -> float:
        """Return the factor on the learning rate at `step` of `step_count`, in addition to `lr_decay`."""
        return 1.0

    def get_lr_name(self) -> str:
        """Return the name of the hyperparameter that sets the learning rate."""
        return "lr"

    def sample_batches(self) -> Iterable[Tensor]:
        """Return the indices into `self.inputs` for each step of an epoch. Their number must not vary."""
        return sample_shuffled_batches(len(self.inputs), self.config.batch_size)

    def gather_batch(self, values: Tensor, indices: Tensor) -> Tensor:
        """Return `values[indices]` without synchronizing with the GPU."""
        return values[indices.to(values.device, non_blocking=True)]

    def start_epoch(self) -> None:
        """Run before each epoch. The loop then sets the method to train mode."""

    def end_epoch(self) -> None:
        """Run after each epoch, before its checkpoint is saved."""

    def finish_training(self) -> None:
        """Run once, after the last epoch."""

    def losses(self, indices: Tensor) -> Iterator[Tensor]:
        """Compute the loss of one step.

        Args:
            indices: The batch, as indices into `self.inputs`.

        Yields:
            One term per forward pass. Each is back-propagated before the next is computed, to save memory.
        """
        raise NotImplementedError

    def log(self, name: str, loss: Tensor) -> Tensor:
        """Record a loss term in this epoch's history.

        Args:
            name: The term's key in the history.
            loss: Its scalar value at this step.

        Returns:
            `loss`, unchanged.
        """
        self.logged_losses[name] = self.logged_losses.get(name, 0) + loss.detach()
        return loss

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A BatchNorm layer with frozen weights stays in eval mode, to keep its statistics."""
        for module in super().train(mode).modules():
            if hasattr(module, "running_mean") and not getattr(module.weight, "requires_grad", True):
                module.eval()
        return self

    def step(self, indices: Tensor) -> Tensor:
        """Update the weights once.

        Args:
            indices: The batch, as indices into `self.inputs`.

        Returns:
            The detached total loss.
        """
        return self.optimize_losses(self.losses(indices), self.optimizers)

    def optimize_losses(self, losses: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> Tensor:
        """Back-propagate `losses`, step `optimizers`, and return the detached total loss."""
        self.zero_grad()
        total_loss = torch.zeros((), device=self.inputs.device)
        for loss in losses:
            loss.backward()
            total_loss += loss.detach()
        for optimizer in optimizers:
            optimizer.step()
        return total_loss

    def predict(self, inputs: BatchSource) -> Prediction:
        """Classify samples with the trained model.

        Args:
            inputs: The samples.

        Returns:
            Their labels, confidence and logits.
        """
        return self.model.predict(inputs)
