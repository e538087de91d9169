"""How many cores this process may use."""


def usable_cores(sharers: int = 1) -> int:
    """One of `sharers` equal shares of the physical cores, within the affinity and the container's quota."""
    from loky import cpu_count  # type: ignore[import-untyped]

    return max(1, int(cpu_count(only_physical_cores=True)) // sharers)
