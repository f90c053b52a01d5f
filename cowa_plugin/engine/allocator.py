"""Reduce page faults during CPU training.

By default glibc returns the pages of each large tensor to the kernel, and the next step faults them in
again. The setting affects the whole process, so only the command line applies it automatically.
"""

import ctypes
import os
import platform

# `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory instead of returning it to the kernel. Without glibc, do nothing.

    Call it before allocating a tensor: PyTorch reads its huge-page setting at the first allocation.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never trim the heap.
    libc.mallopt(_M_MMAP_MAX, 0)  # Never use mmap.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
