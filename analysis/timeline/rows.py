"""Tables whose columns are the fields of a dataclass, so that mypy checks their names.

Separate columns are several times faster to gather and compare than the fields of a structured array.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from .arrays import Array, number_distinct, sums

if TYPE_CHECKING:
    from typing_extensions import Self

_MIN_UNSUMMED_ROWS = 1 << 14  # Fewer are not worth summing yet.
_MAX_UNSUMMED_ROWS = 1 << 20


@dataclass
class Rows:
    """The base of all tables. A subclass declares its columns, which are arrays of equal length.

    A table with more columns is a subclass of one with fewer, which lets mypy check `of` and `+`.
    Tables may share arrays, so copy a column before you change it in place.
    """

    @classmethod
    def empty(cls) -> Self:
        return cls(**{name: np.empty(0, np.int64) for name in cls.__dataclass_fields__})

    @classmethod
    def of(cls, wider: Self) -> Self:
        """Returns only this class's columns of a table, without copying them."""
        return cls(**{name: getattr(wider, name) for name in cls.__dataclass_fields__})

    @classmethod
    def joined(cls, *tables: Self) -> Self:
        """Returns this class's columns of several tables, one after another."""
        filled = [table for table in tables if len(table)] or [tables[0]]
        if len(filled) == 1:
            return cls.of(filled[0])
        names = cls.__dataclass_fields__
        return cls(**{name: np.concatenate([getattr(table, name) for table in filled]) for name in names})

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: Array) -> Self:
        """Returns the rows that a mask or an array of indexes selects."""
        if index.dtype == bool:
            if index.all():
                return self.of(self)
            index = index.nonzero()[0]
        return type(self)(**{name: column.take(index) for name, column in vars(self).items()})

    def __add__(self, other: Self) -> Self:
        return self.joined(self, other)

    def grow(self, size: int) -> None:
        """Adds rows of zeros, up to `size` rows in all."""
        for name, column in vars(self).items():
            setattr(self, name, np.pad(column, (0, size - len(column))))


def tuples(*columns: Array) -> Iterator[tuple[Any, ...]]:
    """Yields the rows of some columns as tuples of Python values."""
    return zip(*(column.tolist() for column in columns), strict=True)


@dataclass(kw_only=True)
class LockSums(Rows):
    """A sum for each lock. The further columns of a subclass are further keys."""

    lock: Array
    value: Array


_Sums = TypeVar("_Sums", bound=LockSums)


class Tally(Generic[_Sums]):
    """Sums `value` over the rows that are equal in all their other columns."""

    def __init__(self, table: type[_Sums]) -> None:
        self._rows = table.empty()
        self._unsummed: list[_Sums] = []
        self._unsummed_count = 0

    @property
    def size(self) -> int:
        """The number of rows when they were last summed, which trails the true number by a bounded factor."""
        return len(self._rows)

    def add(self, rows: _Sums) -> None:
        if len(rows):
            self._unsummed.append(rows)
            self._unsummed_count += len(rows)
            if self._unsummed_count > min(4 * self.size, self.size + _MAX_UNSUMMED_ROWS) + _MIN_UNSUMMED_ROWS:
                self.rows()

    def rows(self) -> _Sums:
        """Returns the sums. The table is the tally's own, so a change to it changes the tally."""
        rows = self._rows.joined(self._rows, *self._unsummed)
        number, first = number_distinct(*(column for name, column in vars(rows).items() if name != "value"))
        self._rows, self._unsummed, self._unsummed_count = rows[first], [], 0
        self._rows.value = sums(number, rows.value, len(first))
        return self._rows

    def keep(self, mask: Array) -> None:
        """Keeps only the sums of the locks in this mask."""
        rows = self.rows()
        self._rows = rows[mask[rows.lock]]

    def move(self, new_locks: Array) -> None:
        """Gives the sums of each lock i to new_locks[i]."""
        rows = self.rows()
        rows.lock = new_locks[rows.lock]
        self.rows()
