"""`madvise` calls for the memory of weights and caches. They do nothing outside Linux."""

import ctypes
import mmap
import sys

from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_PAGEOUT = 21  # Since Linux 5.4.
_MADV_COLLAPSE = 25  # Since Linux 6.1. Older kernels reject it, which is harmless.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def use_huge_pages(address: int, size: int) -> None:
    """Request huge pages: they avoid TLB misses in a forward pass, and are faster to fault in."""
    if size >= HUGE_PAGE_BYTES:
        _advise_pages(address, size, _MADV_HUGEPAGE, HUGE_PAGE_BYTES)
        _advise_pages(address, size, _MADV_COLLAPSE, HUGE_PAGE_BYTES)
        # Include the pages shared with adjacent memory. If that is unmapped, the whole call fails.
        margin = HUGE_PAGE_BYTES - 1
        _advise_pages(address - margin, size + 2 * margin, _MADV_COLLAPSE, HUGE_PAGE_BYTES)


def discard_pages(tensor: Tensor) -> None:
    """Release the memory of `tensor`, which must not be read again.

    Freeing isn't enough for a view of a mapped checkpoint, whose pages stay while any view lives.
    """
    if _libc and tensor.is_contiguous():
        _advise_pages(tensor.data_ptr(), tensor.nbytes, mmap.MADV_DONTNEED)


def page_out(tensor: Tensor) -> None:
    """Evict `tensor` from RAM, keeping its values, if it is file-backed or there is swap."""
    _advise_pages(tensor.data_ptr(), tensor.nbytes, _MADV_PAGEOUT)


def trim_heap() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]


def _advise_pages(address: int, size: int, advice: int, page_size: int = mmap.PAGESIZE) -> None:
    """Apply `advice` to the pages that lie entirely within `size` bytes from `address`."""
    start, end = -(-address // page_size) * page_size, (address + size) // page_size * page_size
    if _libc:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(0, end - start)), advice)
