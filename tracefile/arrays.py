"""Fast operations on the tables of a trace and on their columns, where numpy's own are too slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .events import EVENT
from .recording import Table

Column = npt.NDArray[Any]

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
_OPAQUE = np.dtype((np.void, EVENT.itemsize))


def join(tables: list[Table]) -> Table:
    """Returns a copy of these tables of events, one after another."""
    # numpy copies structured rows a field at a time, and opaque ones with memcpy.
    return np.concatenate([table.view(_OPAQUE) for table in tables]).view(EVENT)


def distinct(column: Column) -> Column:
    """Returns the distinct values in order. np.unique hashes since numpy 2.3, which is slower here."""
    ordered = np.sort(column)
    first = np.ones(len(ordered), bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return ordered[first]


def last_of_each(*keys: Column) -> Column:
    """Returns the index of the last row with each combination of the keys, in order."""
    keys = tuple(np.ascontiguousarray(key) for key in keys)
    rows = np.arange(len(keys[0]), dtype=np.int32)
    # A hash table in which the last row wins rules out most rows, and spares sorting them.
    slots = (digest(keys) >> np.uint64(46)).view(np.int64)
    table = np.empty(1 << 18, np.int32)
    table[slots] = rows
    winners = table.take(slots).astype(np.intp)
    beaten = winners > rows
    for key in keys:
        beaten &= key.take(winners) == key
    left = np.flatnonzero(~beaten)
    left = left[np.lexsort([key[left] for key in keys])] if (winners[left] != left).any() else left
    last = np.zeros(len(left), bool)
    last[-1:] = True
    for key in keys:
        last[:-1] |= key[left[1:]] != key[left[:-1]]
    return np.sort(left[last])


def digest(keys: Sequence[Column]) -> Column:
    """Returns a 64-bit hash of each combination of the keys."""
    result = np.zeros(len(keys[0]), np.uint64)
    for key in keys:
        result ^= result >> np.uint64(29)
        result ^= key.astype(np.uint64, copy=False)
        result *= HASH_MULTIPLIER
    return result
