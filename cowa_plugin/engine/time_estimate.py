"""Estimate the duration of fine-tuning before it starts."""

import logging
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from cowa_plugin.data.inputs import choose_inference_batch_size
from cowa_plugin.engine.pipelines import InputPipeline
from cowa_plugin.methods.base import Method
from cowa_plugin.presets import FAST

logger = logging.getLogger(__name__)

MIN_LOGGED_SECONDS = 300
# Costs per image, in forward passes.
TRAINING_STEP_COST = 3.5
MAX_MULTISCALE_COST = 4.3  # A ResNet at three scales.


class Workload(NamedTuple):
    method: type[Method]
    config: Any
    image_count: int

    def count_forward_passes(self) -> float:
        """Return the cost of training, of pseudo-labeling in each epoch, and of the final prediction."""
        epochs = self.config.epochs
        trained_count = self.method.images_trained(self.config, self.image_count) if epochs else 0
        return epochs * (TRAINING_STEP_COST * trained_count + self.image_count) + self.image_count


@torch.no_grad()
def measure_seconds_per_image(pipeline: InputPipeline) -> float:
    backbone = pipeline.backbone.eval()
    image_size = backbone.preprocessing.crop
    batch_size = min(64, choose_inference_batch_size(image_size**2, pipeline.device))
    shape = (batch_size, image_size, image_size, 3)
    images = torch.zeros(shape, device=pipeline.device).permute(0, 3, 1, 2)
    backbone(images).cpu()  # The first pass builds the kernels.
    start_time = time.perf_counter()
    backbone(images).cpu()
    return (time.perf_counter() - start_time) / len(images)


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def log_time_estimate(pipeline: InputPipeline, workloads: Iterable[Workload], image_count: int) -> None:
    """Log the duration of `workloads` if it is long. `image_count` is their number of unique images."""
    if pipeline.is_frozen:
        return
    seconds_per_image = measure_seconds_per_image(pipeline)
    pass_count = pipeline.training_cost * sum(workload.count_forward_passes() for workload in workloads)
    seconds = seconds_per_image * pass_count
    if seconds >= MIN_LOGGED_SECONDS:
        logger.info(
            "fine-tuning %s will take about %s on one %s device; "
            "`preset=%s` freezes the backbone, and takes at most %s to compute its features",
            pipeline.backbone.name,
            format_duration(seconds),
            pipeline.device.type,
            FAST,
            format_duration(seconds_per_image * image_count * MAX_MULTISCALE_COST),
        )
