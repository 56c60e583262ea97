"""Making glibc's allocator behave alike in every contender's process."""

import ctypes

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3


def fix_allocator(*, keep_freed: bool) -> None:
    """Have freed tensors always kept for reuse, or always handed back to the kernel.

    Left alone, glibc decides by what the process happens to have allocated. That moves a wide model's step time by
    up to a quarter, and its peak memory by a few percent, whichever trainer runs it.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(TRIM_THRESHOLD, 2**30 if keep_freed else 2**17)
    mallopt(MMAP_THRESHOLD, 2**25 if keep_freed else 2**17)
