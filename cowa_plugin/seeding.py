"""Named random streams, so that no result depends on earlier random draws."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_seed(*stream_name: object) -> Iterator[None]:
    """Seed torch from a hash of `stream_name`, and restore the caller's random state on exit."""
    gpu_indices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    seed = int(hashlib.sha256(repr(stream_name).encode()).hexdigest()[:15], 16)
    with torch.random.fork_rng(gpu_indices):
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield
