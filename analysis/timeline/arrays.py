"""The few sorts, searches and sums over columns that the timeline and the metrics are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

NEVER_NS = 1 << 62  # later than any time
_MIX = np.uint64(0x9E3779B97F4A7C15)


def has(flags: Array, flag: int) -> Array:
    """Returns whether each row has any of the bits in `flag`."""
    result: Array = (flags & int(flag)) != 0
    return result


def among(values: Array, *members: int) -> Array:
    """Returns whether each value is one of a few members."""
    result: Array = values == int(members[0])
    for member in members[1:]:
        result |= values == int(member)
    return result


def repeats(*columns: Array) -> Array:
    """Returns whether each row equals the one before it."""
    same = np.zeros(len(columns[0]), bool)
    same[1:] = columns[0][1:] == columns[0][:-1]
    for column in columns[1:]:
        same[1:] &= column[1:] == column[:-1]
    return same


def following(column: Array, last: int) -> Array:
    """Returns the next row's value for each row, and `last` for the last row."""
    result = np.empty_like(column)
    result[:-1] = column[1:]
    result[-1:] = last
    return result


def stable_order(*keys: Array) -> Array:
    """Returns the order by small non-negative keys, the first most significant. Equal rows stay in order."""
    key = keys[0]
    for minor in keys[1:]:
        key = key * (int(minor.max(initial=0)) + 1) + minor
    top = int(key.max(initial=0))
    if top == key.min(initial=top):
        return np.arange(len(key))
    # numpy has a radix sort for up to 16 bits.
    order = np.argsort(key.astype(np.uint8 if top < 256 else np.uint16), kind="stable")
    for shift in range(16, top.bit_length(), 16):
        order = order[np.argsort((key[order] >> shift).astype(np.uint16), kind="stable")]
    return order


def time_order(key: Array, time: Array) -> Array:
    """Returns the order by key, then time. It is fast where the times come in a few ascending runs."""
    order = np.argsort(time, kind="stable")
    result: Array = order[stable_order(key[order])]
    return result


def search(keys: Array, times: Array, key: Array, time: Array, side: Literal["left", "right"]) -> Array:
    """Returns where each (key, time) belongs among pairs that are sorted so, as np.searchsorted does."""
    if not len(keys) or not len(key):
        return np.zeros(len(key), np.int64)
    low, high = int(time.min()) - 1, int(time.max()) + 1
    span = high - low + 1
    if span * (max(int(keys[-1]), int(key.max())) + 1) < NEVER_NS:
        if keys[0] == keys[-1] == key.min() == key.max():
            return np.searchsorted(times, time, side)
        pairs, wanted = keys * span + np.clip(times, low, high), key * span + time
    else:
        pairs, wanted = keys + 1j * times, key + 1j * time  # complex numbers sort as pairs
    result: Array = np.searchsorted(pairs, wanted, side)
    return result


def expand(first: Array, stop: Array) -> tuple[Array, Array]:
    """Returns every (i, j) with first[i] <= j < stop[i]."""
    counts = np.maximum(stop - first, 0)
    i = np.repeat(np.arange(len(counts)), counts)
    return i, np.arange(len(i)) + np.repeat(first - np.cumsum(counts) + counts, counts)


def number_distinct(*columns: Array) -> tuple[Array, Array]:
    """Numbers the distinct rows as they appear. Returns each row's number, and each number's first row.

    Hashing is several times faster than np.unique's sort. Rows are told apart by 64 bits.
    """
    mixed = np.multiply(columns[0], _MIX, dtype=np.uint64, casting="unsafe")
    for column in columns[1:]:
        mixed ^= mixed >> np.uint64(29)
        np.add(mixed, column, out=mixed, dtype=np.uint64, casting="unsafe")
        mixed *= _MIX
    # Most tables have few distinct rows, so the first try is with buckets that fit in the cache.
    bucket, table = _buckets(mixed, 12)
    first = np.sort(table[table >= 0])
    number, owner = np.empty(len(table), np.int64), np.empty(len(table), np.uint64)
    number[bucket[first]], owner[bucket[first]] = np.arange(len(first)), mixed[first]
    left = np.flatnonzero(owner.take(bucket) != mixed)
    if not len(left):
        return number.take(bucket), first
    leader, hashes = table[bucket], mixed[left]
    while len(left):
        hashes *= _MIX
        bucket, table = _buckets(hashes, len(left).bit_length() + 1)
        found = table[bucket]
        leader[left] = left[found]
        clashed = np.flatnonzero(hashes[found] != hashes)
        left, hashes = left[clashed], hashes[clashed]
    first = np.flatnonzero(leader == np.arange(len(mixed)))
    number = np.empty(len(mixed), np.int64)
    number[first] = np.arange(len(first))
    return number[leader], first


def _buckets(hashes: Array, bits: int) -> tuple[Array, Array]:
    """Returns each row's bucket, and each bucket's first row or -1."""
    bucket = (hashes >> np.uint64(64 - bits)).view(np.int64)
    table = np.full(1 << bits, -1)
    table[bucket[::-1]] = np.arange(len(hashes) - 1, -1, -1)  # of equal indexes, the last is stored
    return bucket, table


def sums(index: Array, values: Array, size: int) -> Array:
    """Returns the sum of the values at each index. Unlike np.bincount, it is exact in integers."""
    result = np.zeros(size, np.int64)
    np.add.at(result, index, values)
    return result


def replacements(changes: Mapping[int, int], size: int) -> Array:
    """Returns an array that maps each index to its value in `changes`, or else to itself."""
    result = np.arange(size)
    result[list(changes)] = list(changes.values())
    return result
