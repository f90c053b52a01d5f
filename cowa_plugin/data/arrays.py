"""Arrays that may be larger than memory: written row by row, and read through a memory map."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from cowa_plugin.files import write_atomically


@contextmanager
def create_array_file(path: Path, shape: tuple[int, ...], dtype: type) -> Iterator[BinaryIO]:
    """Yield a `.npy` file to append rows to. A writable memory map would raise SIGBUS on a full disk."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        yield file


def read_array(path: Path) -> np.ndarray:
    return np.load(path, mmap_mode="r")


def memory_map_rows(file: IO[bytes], row_count: int) -> np.ndarray:
    """Memory-map the float32 rows written to `file`. The map stays valid after a temporary file closes."""
    file.flush()
    if not row_count:
        return np.empty((0, 0), np.float32)
    return np.memmap(file, np.float32, "r").reshape(row_count, -1)
