"""Estimates the stacks of GIL holds that were too short to be sampled, from the short holds that were."""

from __future__ import annotations

import numpy as np

from ..timeline.arrays import expand, has, number_distinct, repeats, sums
from .blame_tables import DURING, ESTIMATED, SHORT, BlameSums, is_held


def with_estimated_stacks(blame: BlameSums) -> BlameSums:
    """Shares out each row without a stack over the stacks of the same holder's sampled short holds.

    The shares follow how long those kept the same waiter. If none did, the row gets the stack of that
    holder's greatest sampled row. No total changes.
    """
    blame = blame[blame.value > 0]
    short = has(blame.basis, SHORT) & is_held(blame.holder)
    sampled = short & has(blame.basis, DURING)
    pair, pairs = number_distinct(blame.lock, blame.holder, blame.waiter)
    holder, holders = number_distinct(blame.lock, blame.holder)
    examples = np.flatnonzero(sampled)
    examples = examples[np.argsort(blame.value[examples], kind="stable")]
    greatest = np.full(len(holders), -1)
    greatest[holder[examples]] = examples  # of equal indexes, the last is stored
    unsampled = short & ~sampled & (greatest[holder] >= 0)
    weight = sums(pair[examples], blame.value[examples], len(pairs))

    lone = np.flatnonzero(unsampled & (weight[pair] == 0))
    whole = blame[lone]
    whole.site = blame.site[greatest[holder[lone]]]

    examples = examples[np.argsort(pair[examples], kind="stable")]
    rows = np.flatnonzero(unsampled & (weight[pair] > 0))
    i, j = expand(*(np.searchsorted(pair[examples], pair[rows], side) for side in ("left", "right")))
    shared, example = blame[rows[i]], examples[j]
    shared.site = blame.site[example]
    shared.value = (shared.value * (blame.value[example] / weight[pair[example]])).astype(np.int64)
    shared.value[np.roll(~repeats(i), -1)] += blame.value[rows] - sums(i, shared.value, len(rows))

    estimates = whole + shared
    estimates.basis = estimates.basis | DURING | ESTIMATED
    return blame[~unsampled] + estimates
