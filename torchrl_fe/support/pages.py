"""Large tensors on huge pages, where Linux gives those only on request. Torch does not ask."""

import ctypes
import mmap

from torch import Tensor

_LEAST_BYTES = 1 << 22
_LEAST_BYTES_TO_MAKE_ROOM = 1 << 29


def on_huge_pages(fresh: Tensor) -> Tensor:
    """For a tensor that has not been written yet. It is then touched, and read at random, far more quickly."""
    if fresh.is_cpu and fresh.nbytes >= _LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(fresh.data_ptr() + skipped)
        length = ctypes.c_size_t((fresh.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)
        libc = ctypes.CDLL(None)
        libc.madvise(start, length, mmap.MADV_HUGEPAGE)
        if fresh.nbytes >= _LEAST_BYTES_TO_MAKE_ROOM and hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)  # glibc keeps what smaller tensors have freed, and this one cannot use that
    return fresh
