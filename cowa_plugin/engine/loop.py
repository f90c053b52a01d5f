"""The training loop of every method, on images or cached features."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from cowa_plugin.engine.checkpoint import Checkpoint, TrainingRecord
from cowa_plugin.engine.device import move_to_device, use_device
from cowa_plugin.errors import CowaError
from cowa_plugin.methods.base import Method
from cowa_plugin.methods.hook_checks import validate_predict_hook
from cowa_plugin.progress import create_progress_bar
from cowa_plugin.seeding import use_seed

LOSS_CHECK_INTERVAL = 16  # In steps. Reading the loss synchronizes with the GPU.

Monitor = Callable[[Method], Mapping[str, float]]
"""A callback for the start of each epoch. The metrics that it returns are added to the history."""
EpochCallback = Callable[[list[dict[str, float]]], None]
"""A callback that receives the history after each epoch."""


def run_training(
    method: Method,
    seed: int,
    description: str = "training",
    checkpoint_path: Path | None = None,
    monitor: Monitor | None = None,
    on_epoch_end: EpochCallback | None = None,
    fingerprint: str = "",
) -> TrainingRecord:
    """Train `method` for `method.config.epochs`, with `description` on the progress bar.

    Epochs are saved to `checkpoint_path`. A later call resumes from it and reaches the same weights, because
    each epoch has a separate random stream.
    """
    with use_device(method.inputs.device):
        move_to_device(method, method.inputs.device)
        validate_predict_hook(method)
        checkpoint = Checkpoint(method, checkpoint_path, fingerprint)
        if method.config.epochs:
            _train_epochs(method, seed, description, checkpoint, monitor, on_epoch_end)
        with use_seed(seed, "finish"):
            method.finish_training()
    method.eval().zero_grad()
    return checkpoint.get_record()


def _train_epochs(
    method: Method,
    seed: int,
    description: str,
    checkpoint: Checkpoint,
    monitor: Monitor | None,
    on_epoch_end: EpochCallback | None,
) -> None:
    config = method.config
    method.optimizers = method.make_optimizers()
    first_epoch = checkpoint.load_state()
    with use_seed(seed, "count"):
        steps_per_epoch = sum(1 for _ in method.sample_batches())
    first_step, step_count = first_epoch * steps_per_epoch, config.epochs * steps_per_epoch

    def compute_lr_decay(completed_steps: int) -> float:
        # SHOT and CoWA count steps from 1.
        return (1 + config.lr_decay * (first_step + completed_steps + 1) / step_count) ** -0.75

    schedulers = [LambdaLR(optimizer, compute_lr_decay) for optimizer in method.optimizers]
    with create_progress_bar(description, step_count - first_step, "step") as bar:
        for epoch in range(first_epoch, config.epochs):
            method.epoch = epoch
            with use_seed(seed, epoch):
                method.start_epoch()
                metrics = monitor(method) if monitor else {}
                total_loss = torch.zeros((), device=method.inputs.device)
                method.train().logged_losses.clear()
                for step, indices in enumerate(method.sample_batches(), 1):
                    total_loss += _run_step(method, indices, epoch * steps_per_epoch + step - 1, step_count)
                    for scheduler in schedulers:
                        scheduler.step()
                    if step % LOSS_CHECK_INTERVAL == 0 or step == steps_per_epoch:
                        _raise_if_diverged(method, total_loss, description)
                    bar.update()
                method.end_epoch()
            loss_sums = {"loss": total_loss, **method.logged_losses}
            mean_losses = {name: value.item() / steps_per_epoch for name, value in loss_sums.items()}
            checkpoint.add_epoch({**mean_losses, **metrics})
            if on_epoch_end:
                on_epoch_end(checkpoint.get_record().history)


def _run_step(method: Method, indices: Tensor, global_step: int, step_count: int) -> Tensor:
    method.global_step = global_step
    method.progress = global_step / step_count
    # The factor does not accumulate, because the scheduler resets the learning rate after each step.
    lr_factor = method.get_lr_factor(global_step, step_count)
    for optimizer in method.optimizers:
        for param_group in optimizer.param_groups:
            param_group["lr"] *= lr_factor
    return method.step(indices)


def _raise_if_diverged(method: Method, loss: Tensor, description: str) -> None:
    if not loss.isfinite():
        lr_name = method.get_lr_name()
        raise CowaError(
            f"{description}: the loss diverged to {loss.item()} in epoch {method.epoch + 1} with "
            f"{lr_name}={getattr(method.config, lr_name):g}; set a lower value for this hyperparameter"
        )
