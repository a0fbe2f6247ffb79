"""Reads many objects of one kind at once, with a column of addresses in place of each address.

Python allocates objects of one size side by side, so a few long reads get them all. Whatever can't be read
is 0. These reads don't count against a Runtime's limit, since their columns' lengths bound them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .layout import ABSENT
from .objects import HIGHEST_ADDRESS, LOWEST_ADDRESS, REMOVED_HASH
from .references import References

Column = NDArray[np.int64]
Mask = NDArray[np.bool_]

MANY = 64  # objects. Fewer are read faster one by one.
_MAX_GAP_BYTES = 2048  # copying so much costs as much as another read. It is less than a page.
_BATCH_ROWS = 1 << 14
_MAX_ATTRIBUTES = 64
_TYPE_DICT_OFFSET = 32  # from tp_base to tp_dictoffset


def column(addresses: Sequence[int]) -> Column:
    return np.array(addresses, np.uint64).view(np.int64)


def distinct(values: Column) -> Column:
    """Returns each value once, in order. np.unique takes ten times as long."""
    ordered = np.sort(values)
    is_first: Mask = np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]
    return ordered[is_first]


def mixed(*columns: Column | Mask) -> Column:
    """Returns a hash of each row of these columns."""
    digest = np.ones(len(columns[0]), np.uint64)
    for each in columns:
        digest += each.astype(np.uint64)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
            digest ^= digest >> np.uint64(30)
            digest *= np.uint64(factor)
    return digest.view(np.int64)


def rows_of(values: Column, ordered: Column) -> Column:
    """Returns the index of each value in a sorted column, or -1."""
    if not len(ordered):
        return np.full(len(values), -1)
    rows = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(ordered[rows] == values, rows, -1)


class BulkReader:
    def __init__(self, references: References) -> None:
        self._references, self._runtime = references, references.runtime
        self._layout = references.runtime.layout

    def words(self, addresses: Column, offsets: Sequence[int]) -> Column:
        """Returns a column for each offset, with the word at that distance from each address."""
        found = np.zeros((len(offsets), len(addresses)), np.int64)
        rows = np.flatnonzero((addresses > LOWEST_ADDRESS) & (addresses < HIGHEST_ADDRESS))
        rows = rows[np.argsort(addresses[rows])]
        first, indexes = min(offsets), (np.array(offsets)[:, None] - min(offsets)) // 8
        for start in range(0, len(rows), _BATCH_ROWS):
            batch = rows[start : start + _BATCH_ROWS]
            copy, places = self._copy((addresses[batch] + first) & ~7, 8 * int(indexes.max()) + 8)
            found[:, batch] = copy[places + indexes]
        return found

    def _copy(self, starts: Column, size: int) -> tuple[Column, Column]:
        """Returns the words of pieces of memory that are in order, and the index of each piece's first."""
        begins_run = np.append(True, np.diff(starts) > size + _MAX_GAP_BYTES)
        firsts, lasts = starts[begins_run], starts[np.append(begins_run[1:], True)]
        sizes, read = lasts + size - firsts, self._runtime.memory.whole.read_upto
        runs = zip(firsts.tolist(), sizes.tolist(), strict=True)
        copy = b"".join([read(address, length).ljust(length, b"\0") for address, length in runs])
        shifts = np.cumsum(sizes) - sizes - firsts
        return np.frombuffer(copy, np.int64), (starts + shifts[np.cumsum(begins_run) - 1]) // 8

    def pointers(self, addresses: Column, offset: int = 0) -> Column:
        found: Column = self.words(addresses, [offset])[0]
        return found

    def types(self, addresses: Column) -> Column:
        return self.pointers(addresses, self._layout.object_type)

    def are_named(self, types: Column, *names: str) -> Mask:
        """Returns whether each type, or one of its bases, has one of these names."""
        names_of = self._runtime.objects.names_of_type
        named = [each for each in distinct(types).tolist() if not set(names).isdisjoint(names_of(each))]
        return rows_of(types, np.array(named, np.int64)) >= 0

    def only(self, addresses: Sequence[int], *type_names: str) -> list[int]:
        """Returns those of the objects that are of one of these types."""
        if len(addresses) < MANY:
            return self._references.only(addresses, *type_names)
        objects = column(addresses)
        found: list[int] = objects[self.are_named(self.types(objects), *type_names)].tolist()
        return found

    def items(self, containers: Column, limit: int) -> tuple[Column, Column] | None:
        """Returns the row of each item's container, and the items, of these tuples, lists and sets.

        Returns None if they have more than `limit` slots in all.
        """
        layout, body = self._layout, self._layout.var_size
        # A list has its length and its array. A set has two counts, its mask and its table.
        types, length, array, mask, table = self.words(
            containers, [layout.object_type, *range(body, body + 32, 8)]
        )
        kinds = [self.are_named(types, name) for name in ("tuple", "list", "set")]
        starts = np.select(kinds, [containers + layout.tuple_items, array, table])
        counts = np.clip(np.select(kinds, [length, length, mask + 1]), 0, limit + 1)
        if counts.sum() > limit:
            return None
        rows = np.repeat(np.arange(len(containers)), counts)
        indexes, in_set = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows], kinds[2][rows]
        slots = starts[rows] + indexes * np.where(in_set, 16, 8)
        items, hashes = self.pointers(slots), self.pointers(slots * in_set, 8)
        is_used = (items != 0) & (hashes.view(np.uint64) != REMOVED_HASH)
        return rows[is_used], items[is_used]

    def fields(self, objects: Column) -> Column:
        """Returns the words of the C structs of objects of one type: every first word, then every second."""
        count = len(self._references.words_in(int(objects[-1]))) if len(objects) else 0
        return self.words(
            objects, range(self._layout.var_size, self._layout.var_size + 8 * (count or 1), 8)
        ).ravel()

    def in_tuples(self, objects: Column) -> Column:
        """Returns the items of those objects that are tuples, unless they have too many."""
        tuples = objects[self.are_named(self.types(objects), "tuple")]
        lengths = self.pointers(tuples, self._layout.var_size)
        found = self.items(
            tuples[(lengths > 0) & (lengths <= _MAX_ATTRIBUTES)], _MAX_ATTRIBUTES * len(tuples)
        )
        return found[1] if found else column([])

    def calls(self, objects: Column) -> list[tuple[int, int]]:
        """Returns the Python functions and methods among these objects: a function, and its `self` or 0."""
        types, layout = self.types(objects), self._layout
        methods = self.words(
            objects[self.are_named(types, "method")], [layout.var_size, layout.function_self]
        )
        functions = dict.fromkeys(objects[self.are_named(types, "function")].tolist(), 0)
        return list((functions | dict(zip(*methods.tolist(), strict=True))).items())

    def closures(self, functions: Column) -> Column:
        """Returns the values that these functions keep from the functions around them."""
        cells = self.in_tuples(distinct(self.fields(functions)))
        return self.pointers(cells[self.are_named(self.types(cells), "cell")], self._layout.var_size)

    def attributes(self, instances: Column, name: str, value: int) -> Column:
        """Returns an attribute of instances of one class, given its `value` in the first of them.

        An instance that keeps its attributes in another way than the first is asked by itself.
        """
        stores = self._attribute_stores(instances)
        first = self._references.array(int(stores[0]), _MAX_ATTRIBUTES)
        found = self.pointers(stores, 8 * first.index(value)) if value in first else np.zeros_like(instances)
        types = self.types(found)
        odd = np.flatnonzero((types != types[0]) | (types == 0))
        found[odd] = column([self._references.attribute(each, name) for each in instances[odd].tolist()])
        return found

    def _attribute_stores(self, instances: Column) -> Column:
        """Returns where each instance has its attributes: in an array of values, or in a dict's table."""
        layout, pointer = self._layout, self._runtime.pointer
        kind = pointer(int(instances[0]) + layout.object_type)
        offset = pointer(kind + layout.type_base + _TYPE_DICT_OFFSET)
        dicts = self.pointers(instances, offset if 0 < offset < 1 << 16 else -layout.object_dict_before)
        if layout.object_values_before != ABSENT:
            own = self.pointers(instances, -layout.object_values_before)
        elif layout.object_inline_values != ABSENT:  # tp_basicsize comes after tp_name
            own = instances + (pointer(kind + layout.type_name + 8) & 0xFFFF)
        else:
            own = dicts + 1
        has_dict = (dicts != 0) & (dicts & 1 == 0)
        keys, values = self.words(dicts * has_dict, [layout.dict_keys, layout.dict_values])
        return np.where(has_dict, np.where(values, values, keys), own)
