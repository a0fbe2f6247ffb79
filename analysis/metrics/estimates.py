"""Stacks for the GIL holds that were too short to be sampled, from those short holds that happened to be."""

from __future__ import annotations

import numpy as np

from ..timeline.crowds import is_held
from ..timeline.rows import Rows, classes, expand, has, repeats, sums
from .blame import DURING, ESTIMATED, SHORT


def with_guesses(blame: Rows) -> Rows:
    """Shares out each stackless row as the same holder's sampled short holds kept the same waiter.

    If none did, the row gets the stack of that holder's greatest sampled row. No total changes.
    """
    blame = blame[blame.value > 0]
    short = has(blame.basis, SHORT) & is_held(blame.holder)
    sampled = short & has(blame.basis, DURING)
    pair, pairs = classes(blame.lock, blame.holder, blame.waiter)
    holder, holders = classes(blame.lock, blame.holder)
    models = np.flatnonzero(sampled)
    models = models[np.argsort(blame.value[models], kind="stable")]
    greatest = np.full(len(holders), -1)
    greatest[holder[models]] = models  # of equal indexes, the last is stored
    blind = short & ~sampled & (greatest[holder] >= 0)
    weight = sums(pair[models], blame.value[models], len(pairs))

    lone = np.flatnonzero(blind & (weight[pair] == 0))
    whole = blame[lone]
    whole.site = blame.site[greatest[holder[lone]]]

    models = models[np.argsort(pair[models], kind="stable")]
    rows = np.flatnonzero(blind & (weight[pair] > 0))
    i, j = expand(*(np.searchsorted(pair[models], pair[rows], side) for side in ("left", "right")))
    shared, model = blame[rows[i]], models[j]
    shared.site = blame.site[model]
    shared.value = (shared.value * (blame.value[model] / weight[pair[model]])).astype(np.int64)
    shared.value[np.roll(~repeats(i), -1)] += blame.value[rows] - sums(i, shared.value, len(rows))

    guesses = whole + shared
    guesses.basis = guesses.basis | DURING | ESTIMATED
    return blame[~blind] + guesses
