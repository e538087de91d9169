"""Rounding up, and the alignment of tensors in the state and in arenas."""

ALIGNMENT = 16  # elements: a cache line of float32, and the widest vector


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> int:
    """Rounded up to whole cache lines."""
    return ceil_div(size, 64) * 64
