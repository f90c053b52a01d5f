"""Avoid full garbage collections, which take seconds once torch and timm are imported."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_FULL_COLLECTION_THRESHOLD = 1000  # Generation 1 collections per full collection. Python's default is 10.


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Make full collections rare. Do not use it in sweeps, which need them to free finished models."""
    atexit.unregister(_skip_exit_collections)  # Register the callback only once.
    atexit.register(_skip_exit_collections)
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], _FULL_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _skip_exit_collections() -> None:
    """Skip the collections at interpreter exit: the operating system frees the memory faster."""
    if "triton" not in sys.modules:  # Triton prints long leak warnings for uncollected objects.
        gc.freeze()
