"""What every reader gives."""

from dataclasses import dataclass

import numpy as np

from convgen.runtime.engine import Array

HELD_OUT_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    """Samples in their own units and type. `origin` says, for messages, where they came from."""

    inputs: Array
    targets: Array
    origin: str

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Dataset:
    """It has at least one of the two."""

    train: Split | None
    test: Split | None


def hold_out(samples: Split, random: np.random.Generator, *, by_class: bool) -> tuple[Split, Split | None]:
    """A part to train on and, unless the samples are too few, a part to validate on."""
    order = random.permutation(len(samples))
    groups = [order]
    if by_class:
        order = order[np.argsort(samples.targets[order], kind="stable")]
        groups = np.split(order, np.unique(samples.targets[order], return_index=True)[1][1:])
    held = np.zeros(len(samples), bool)
    for group in groups:
        held[group[: round(len(group) * HELD_OUT_SHARE)]] = True
    if not held.any():
        return samples, None
    return (
        Split(samples.inputs[~held], samples.targets[~held], samples.origin),
        Split(samples.inputs[held], samples.targets[held], f"a held-out part of {samples.origin}"),
    )
