"""The alignment of tensors in the state and in arenas."""

ALIGNMENT = 16  # elements: a cache line of float32, and the widest vector


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned_bytes(size: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-size // 64) * 64
