"""Extract a frozen backbone's features from image files, without caching the decoded images.

Kernels may round differently at another batch size, or at another index in the batch. So the batch size is
fixed, and an image's hash determines its index. Its features are then independent of the other images.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np
import torch

from cowa_plugin.data.decoding import try_decode_hashed_image
from cowa_plugin.data.domain import ImageSource
from cowa_plugin.data.formats import suppress_size_warnings
from cowa_plugin.data.inputs import ImageBatchSource, choose_inference_batch_size
from cowa_plugin.data.threads import map_in_threads
from cowa_plugin.engine.device import use_device
from cowa_plugin.engine.feature_cache import FeatureCallback
from cowa_plugin.errors import CowaError
from cowa_plugin.models.backbone import Backbone
from cowa_plugin.models.copying import copy_with_shared_weights
from cowa_plugin.models.inference import optimize_for_inference
from cowa_plugin.progress import create_progress_bar

# Each CPU core processes a separate batch, which is fastest if it fits in that core's cache.
CPU_BATCH_PIXEL_COUNT = 2**17
MAX_CPU_BATCH_SIZE = 8
MAX_BATCH_SIZE = 64

Batch = Sequence[str | None]
"""An image hash for each index in the batch, or `None` for padding."""


def choose_batch_size(pixel_count: int, device: torch.device) -> int:
    if device.type == "cpu":
        return min(MAX_CPU_BATCH_SIZE, max(1, CPU_BATCH_PIXEL_COUNT // pixel_count))
    return min(MAX_BATCH_SIZE, choose_inference_batch_size(pixel_count, device))


def group_into_batches(hashes: Sequence[str], batch_size: int) -> Iterator[Batch]:
    queues: list[list[str]] = [[] for _ in range(batch_size)]
    for image_hash in hashes:
        queues[int(image_hash[-8:], 16) % batch_size].append(image_hash)
    return zip_longest(*queues)


def check_finite(features: np.ndarray) -> np.ndarray:
    if not np.isfinite(features).all():
        raise CowaError("the backbone's features are NaN or infinite; check its weights and inputs")
    return features


class FeatureExtractor:
    """One pass of `backbone` over `images`, which are keyed by hash.

    Attributes:
        decoding_errors: After `extract_features`, the error message of each corrupt image, by hash.
    """

    def __init__(
        self, backbone: Backbone, device: torch.device, images: Mapping[str, ImageSource], skip_broken: bool
    ) -> None:
        self.backbone = optimize_for_inference(backbone, device)
        self.device = device
        self.images = images
        self.skip_broken = skip_broken
        self.decoding_errors: dict[str, str] = {}
        self._thread_state = threading.local()

    def extract_features(self, *callbacks: FeatureCallback) -> None:
        """Pass the features of each batch to `callbacks`.

        Without `skip_broken`, the images after the first corrupt one are only decoded, to report all errors.
        """
        batch_size = choose_batch_size(self.backbone.preprocessing.crop**2, self.device)
        batches = group_into_batches(list(self.images), batch_size)
        # On a CPU, each thread decodes a batch and runs it. A GPU runs a batch while threads decode the next.
        is_cpu = self.device.type == "cpu"

        def process_batch(batch: Batch) -> tuple[Batch, np.ndarray]:
            pixels = self._decode_batch(batch)
            if is_cpu and self._should_run_backbone():
                return batch, self._run_backbone(pixels)
            return batch, pixels

        with (
            suppress_size_warnings(),
            use_device(self.device),
            create_progress_bar("features", len(self.images), "image") as progress_bar,
            map_in_threads(process_batch, batches) as results,
        ):
            for batch, result in results:
                if self._should_run_backbone() and (valid_hashes := self._get_valid_hashes(batch)):
                    padded_features = result if is_cpu else self._run_backbone(result)
                    features = check_finite(padded_features[list(valid_hashes)])
                    for callback in callbacks:
                        callback(list(valid_hashes.values()), features)
                progress_bar.update(sum(image_hash is not None for image_hash in batch))

    def _should_run_backbone(self) -> bool:
        return self.skip_broken or not self.decoding_errors

    def _get_valid_hashes(self, batch: Batch) -> dict[int, str]:
        """Return the hashes by index, without padding and images known to be corrupt."""
        return {index: key for index, key in enumerate(batch) if key and key not in self.decoding_errors}

    def _decode_batch(self, batch: Batch) -> np.ndarray:
        preprocessing = self.backbone.preprocessing
        pixels = np.zeros((len(batch), preprocessing.resize, preprocessing.resize, 3), np.uint8)
        for index, image_hash in self._get_valid_hashes(batch).items():
            image_or_error = try_decode_hashed_image(self.images[image_hash], image_hash, preprocessing)
            if isinstance(image_or_error, str):
                self.decoding_errors[image_hash] = image_or_error
            else:
                pixels[index] = image_or_error
        return pixels

    @torch.no_grad()
    def _run_backbone(self, pixels: np.ndarray) -> np.ndarray:
        # Each thread needs a copy, since layers may store state during a forward pass.
        if not hasattr(self._thread_state, "backbone"):
            self._thread_state.backbone = copy_with_shared_weights(self.backbone)
        indices = torch.arange(len(pixels))
        images = ImageBatchSource(
            pixels, indices.numpy(), self.device, self.backbone.preprocessing, flip=False
        )
        return self._thread_state.backbone(images.test_view(indices)).cpu().numpy()
