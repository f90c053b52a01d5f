"""A parallel map that uses torch's thread count."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


@contextmanager
def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], prefetch_count: int = 2
) -> Iterator[Iterator[R]]:
    """Yield `map(function, items)`, buffering at most `prefetch_count` results per thread.

    torch is single-threaded inside `function`, so workers never block each other and results do not
    depend on the number of threads.
    """
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count, initializer=_use_single_thread)
    try:
        yield pool.map(function, items, buffersize=prefetch_count * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # The last call sets the default for new threads.


def _use_single_thread() -> None:
    torch.get_num_threads()  # The first torch call in a thread resets the limit, so it must come first.
    torch.set_num_threads(1)
