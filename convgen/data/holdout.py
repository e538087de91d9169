"""Chooses the samples that a score may count."""

from dataclasses import replace

import numpy as np

from convgen.data.arrays import counted
from convgen.data.split import Split
from convgen.runtime.engine import Array

HELD_OUT_SHARE = 0.1


def held_out(hashes: Array, labels: Array | None, is_trained: Array, was_held: Array, *, grouped: bool) -> Array:
    """Marks a tenth of the samples, from each class alike, in an order that only their `hashes` decide.

    Samples that share a hash form a cluster, which stays on one side. A cluster that was held out stays so, and any
    other that is trained is not taken. With `grouped`, a class of several clusters gives one at least.
    """
    cluster = _clusters(hashes)
    sizes = np.bincount(cluster)
    ranks = _least(hashes[:, 0], cluster)
    strata = np.zeros(len(sizes), np.int64)
    if labels is not None:  # clusters of several classes form a stratum of their own
        classes = np.unique(labels, return_inverse=True)[1].ravel() + 1
        strata = _least(classes, cluster)
        strata[strata != -_least(-classes, cluster)] = 0
    quotas = np.round(np.bincount(strata, sizes) * HELD_OUT_SHARE)[strata]
    is_free, stays = np.bincount(cluster, is_trained) == 0, np.bincount(cluster, was_held) > 0

    order = np.lexsort((ranks, np.where(sizes > 2 * quotas, sizes, 0), ~stays, strata))
    order = order[(is_free | stays)[order]]
    ahead = np.cumsum(sizes[order]) - sizes[order]
    ahead -= ahead[np.searchsorted(strata[order], strata[order])]  # within its stratum
    is_taken = stays[order] | (ahead + sizes[order] / 2 <= quotas[order])
    if grouped:
        is_taken |= (ahead == 0) & (quotas[order] > 0) & (np.bincount(strata)[strata[order]] > 1)
    return np.isin(cluster, order[is_taken])


def held_out_by_seed(count: int, labels: Array | None, random: np.random.Generator) -> Array:
    """The tenth that runs of format version 1 hold out, by the samples' places."""
    order = random.permutation(count)
    strata = [order]
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
        strata = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
    held = np.zeros(count, bool)
    for stratum in strata:
        held[stratum[: round(len(stratum) * HELD_OUT_SHARE)]] = True
    return held


def without_trained(split: Split, is_trained: Array) -> Split:
    """The samples that are not marked as trained. There may be none."""
    if not is_trained.any():
        return split
    count, first = counted(int(is_trained.sum()), "sample"), split.name(int(is_trained.argmax()))
    why = "the model is trained on these or their groups"
    left_out = f"{count} of {split.origin}, such as {first}, from its score: {why}"
    return replace(split.part(~is_trained), left_out=(*split.left_out, left_out))


def _clusters(hashes: Array) -> Array:
    """Each sample's connected component, numbered from 0."""
    keys = [np.unique(column, return_inverse=True)[1] for column in hashes.T]
    cluster, before = keys[0], keys[0][:0]
    while len(keys) > 1 and not np.array_equal(cluster, before):
        before = cluster
        for key in keys:
            cluster = _least(cluster, key)[key]
    return cluster if len(keys) == 1 else np.unique(cluster, return_inverse=True)[1]


def _least(values: Array, groups: Array) -> Array:
    least = np.full(groups.max() + 1, values.max())
    np.minimum.at(least, groups, values)
    return least
