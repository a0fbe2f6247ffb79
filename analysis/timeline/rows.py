"""Tables as plain columns, and the few sorts, searches and sums that the timeline is made of.

Columns are several times faster to gather and compare than the fields of a structured array.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

NEVER = 1 << 62
_MIX = np.uint64(0x9E3779B97F4A7C15)
_FEW = 1 << 14  # rows, which are not worth summing yet
_MANY = 1 << 20


class Rows:
    """Equally long arrays as attributes. `+` appends, and keeps the columns that the left side has."""

    def __init__(self, **columns: Array) -> None:
        self.__dict__.update(columns)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array: ...

        def __setattr__(self, name: str, value: Array) -> None: ...

    @classmethod
    def empty(cls, names: str) -> Rows:
        return cls(**{name: np.empty(0, np.int64) for name in names.split()})

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: Array) -> Rows:
        if index.dtype == bool:
            if index.all():
                return Rows(**vars(self))
            index = index.nonzero()[0]
        return Rows(**{name: column.take(index) for name, column in vars(self).items()})

    def __add__(self, other: Rows) -> Rows:
        if not len(other):
            return Rows(**vars(self))
        if not len(self):
            return other.only(" ".join(vars(self)))
        return Rows(**{name: np.concatenate((mine, vars(other)[name])) for name, mine in vars(self).items()})

    def only(self, names: str) -> Rows:
        return Rows(**{name: vars(self)[name] for name in names.split()})

    def tuples(self, names: str) -> Iterator[tuple[Any, ...]]:
        return zip(*(vars(self)[name].tolist() for name in names.split()), strict=True)


def has(flags: Array, flag: int) -> Array:
    result: Array = (flags & int(flag)) != 0
    return result


def among(values: Array, *members: int) -> Array:
    result: Array = values == int(members[0])
    for member in members[1:]:
        result |= values == int(member)
    return result


def repeats(*columns: Array) -> Array:
    """Whether each row equals the one before it."""
    same = np.zeros(len(columns[0]), bool)
    same[1:] = columns[0][1:] == columns[0][:-1]
    for column in columns[1:]:
        same[1:] &= column[1:] == column[:-1]
    return same


def following(column: Array, last: int) -> Array:
    """Each row's successor."""
    result = np.empty_like(column)
    result[:-1] = column[1:]
    result[-1:] = last
    return result


def stable_order(*keys: Array) -> Array:
    """Sorts by small non-negative keys, the first most significant. numpy radix-sorts up to 16 bits."""
    key = keys[0]
    for minor in keys[1:]:
        key = key * (int(minor.max(initial=0)) + 1) + minor
    top = int(key.max(initial=0))
    if top == key.min(initial=top):
        return np.arange(len(key))
    order = np.argsort(key.astype(np.uint8 if top < 256 else np.uint16), kind="stable")
    for shift in range(16, top.bit_length(), 16):
        order = order[np.argsort((key[order] >> shift).astype(np.uint16), kind="stable")]
    return order


def time_order(key: Array, time: Array) -> Array:
    """Sorts by key, then time. Fast where the times come in a few ascending runs."""
    order = np.argsort(time, kind="stable")
    result: Array = order[stable_order(key[order])]
    return result


def search(keys: Array, times: Array, key: Array, time: Array, side: Literal["left", "right"]) -> Array:
    """np.searchsorted in pairs that are sorted by key, then time."""
    if not len(keys) or not len(key):
        return np.zeros(len(key), np.int64)
    low, high = int(time.min()) - 1, int(time.max()) + 1
    span = high - low + 1
    if span * (max(int(keys[-1]), int(key.max())) + 1) < NEVER:
        if keys[0] == keys[-1] == key.min() == key.max():
            return np.searchsorted(times, time, side)
        pairs, wanted = keys * span + np.clip(times, low, high), key * span + time
    else:
        pairs, wanted = keys + 1j * times, key + 1j * time  # complex numbers sort as pairs
    result: Array = np.searchsorted(pairs, wanted, side)
    return result


def expand(first: Array, stop: Array) -> tuple[Array, Array]:
    """Every (i, j) with first[i] <= j < stop[i]."""
    counts = np.maximum(stop - first, 0)
    i = np.repeat(np.arange(len(counts)), counts)
    return i, np.arange(len(i)) + np.repeat(first - np.cumsum(counts) + counts, counts)


def classes(*columns: Array) -> tuple[Array, Array]:
    """Numbers the distinct rows in order of appearance: (each row's number, each number's first row).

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
    """Each row's bucket, and each bucket's first row or -1."""
    bucket = (hashes >> np.uint64(64 - bits)).view(np.int64)
    table = np.full(1 << bits, -1)
    table[bucket[::-1]] = np.arange(len(hashes) - 1, -1, -1)  # of equal indexes, the last is stored
    return bucket, table


def sums(index: Array, values: Array, size: int) -> Array:
    """np.bincount, exact in integers."""
    result = np.zeros(size, np.int64)
    np.add.at(result, index, values)
    return result


class Tally:
    """Sums of `value` by the other columns, the first of which is `lock`."""

    def __init__(self, keys: str) -> None:
        self._keys = keys.split()
        self._rows = Rows.empty(keys + " value")
        self._fresh: list[Rows] = []
        self._count = 0  # of rows in `_fresh`

    @property
    def size(self) -> int:
        """The number of rows when they were last summed, which trails the true number by a bounded factor."""
        return len(self._rows)

    def add(self, **columns: Array) -> None:
        if len(rows := Rows(**columns)):
            self._fresh.append(rows)
            self._count += len(rows)
            if self._count > min(4 * len(self._rows), len(self._rows) + _MANY) + _FEW:
                self.rows()

    def rows(self) -> Rows:
        parts = [vars(rows) for rows in (self._rows, *self._fresh)]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self._rows, self._fresh, self._count = self._summed(Rows(**joined)), [], 0
        return self._rows

    def move(self, locks: Array) -> None:
        """Gives the sums of each lock i to locks[i]."""
        rows = self.rows()
        rows.lock = locks[rows.lock]
        self.rows()

    def _summed(self, rows: Rows) -> Rows:
        number, first = classes(*(getattr(rows, key) for key in self._keys))
        result = rows[first]
        result.value = sums(number, rows.value, len(first))
        return result
