"""Stores the tables of events and of the lock order as compressed columns.

An event's time is a delta, and each other column is an index into the chunk's dictionary of its values.
Numbers are split into *planes*. A plane is one byte of every number, and gets its own Huffman code.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .arrays import HASH_MULTIPLIER, Column, distinct
from .chunks import EVENTS, ORDERS, Malformed, Parts, Payload, pack
from .events import ORDER, Type
from .fields import IDS, TIMES, array, integer
from .kinds import Kind
from .recording import Table

MAX_CHUNK_EVENTS = 1 << 18
MAX_CHUNK_ORDERS = 1 << 16

# EVENT, with flags, type and kind as one word: they go together, and there are few combinations.
_WORDS = np.dtype(
    [("time", "<i8"), ("lock", "<u8"), ("site", "<u8"), ("thread", "<u4"), ("arg", "<u4"), ("what", "<u4")]
)
_DICTIONARIES_IN_PLANES = ("lock", "site", "arg")  # the other dictionaries are in the summary
_TYPES, _KINDS = frozenset(Type), frozenset(Kind)
_BLOCK_ROWS = 8192  # rows that stay in the cache while each of their columns is filled
_SLOT_BITS = 18
_RETAINED_KEY = "carried"  # its name in format version 1


class EventSummary(NamedTuple):
    """What is known of a chunk of events without inflating them."""

    rows: int
    first: int  # the time of the first event
    last: int
    width: int  # of a delta, in bytes
    threads: list[int]
    whats: list[int]  # the distinct combinations of flags, type and kind
    children: list[int]  # the Process ids that FORK events name
    sizes: list[int]  # of the dictionaries in _DICTIONARIES_IN_PLANES
    retained: bool  # a flight recorder kept these from before its cut


def pack_events(events: Table, *, retained: bool = False) -> Iterator[Payload]:
    for start in range(0, len(events), MAX_CHUNK_EVENTS):
        yield _pack_events(events[start : start + MAX_CHUNK_EVENTS], retained)


def _pack_events(events: Table, retained: bool) -> Payload:
    words = events.view(_WORDS)
    times = words["time"]
    deltas = np.diff(times, prepend=times[0])
    width = _width(int(deltas.max()))
    planes = _to_planes(deltas, width)
    dictionaries = {}
    for name in ("thread", "what", *_DICTIONARIES_IN_PLANES):
        values, indexes = _factorize(words[name].astype(np.uint64))
        dictionaries[name] = values
        if name in _DICTIONARIES_IN_PLANES:
            planes += _to_planes(values, _WORDS[name].itemsize)
        planes += _to_planes(indexes, _width(len(values) - 1))
    summary = EventSummary(
        rows=len(events),
        first=int(times[0]),
        last=int(times[-1]),
        width=width,
        threads=dictionaries["thread"].tolist(),
        whats=dictionaries["what"].tolist(),
        children=np.unique(events["arg"][events["type"] == Type.FORK]).tolist(),
        sizes=[len(dictionaries[name]) for name in _DICTIONARIES_IN_PLANES],
        retained=retained,
    )
    data = summary._asdict()
    data[_RETAINED_KEY] = data.pop("retained")
    return Payload(EVENTS, pack(data, planes), events=len(events))


def read_summary(data: dict[str, Any]) -> EventSummary:
    """Returns the summary of a chunk of events, or raises Malformed if a value is out of range."""
    rows = integer(data.get("rows"), range(1, MAX_CHUNK_EVENTS + 1))
    first = integer(data.get("first"), TIMES)

    def numbers(name: str, allowed: range, lengths: range) -> list[int]:
        values = array(data.get(name))
        integer(len(values), lengths)
        return [integer(value, allowed) for value in values]

    some = range(1, rows + 1)
    summary = EventSummary(
        rows=rows,
        first=first,
        last=integer(data.get("last"), TIMES[first:]),
        width=integer(data.get("width"), range(9)),
        threads=numbers("threads", IDS, some),
        whats=numbers("whats", IDS, some),
        children=numbers("children", IDS, range(rows + 1)),
        sizes=numbers("sizes", some, range(len(_DICTIONARIES_IN_PLANES), len(_DICTIONARIES_IN_PLANES) + 1)),
        retained=data.get(_RETAINED_KEY) is True,
    )
    if any(what >> 16 & 0xFF not in _TYPES or what >> 24 not in _KINDS for what in summary.whats):
        raise Malformed("an event has an unknown type or kind")
    return summary


def read_events(parts: Parts, summary: EventSummary, events: Table) -> None:
    """Fills `events`, and checks them against all that the summary promised."""
    rows = summary.rows
    words = events.view(_WORDS)
    deltas = _read_planes(parts, rows, summary.width)
    longest = int(deltas.max())
    # Deltas that could add up past 64 bits are summed as Python's ints, which don't wrap around.
    span = int(deltas.sum(dtype=np.uint64)) if longest * rows < 1 << 64 else sum(deltas.tolist())
    if deltas[0] or span != summary.last - summary.first:
        raise Malformed("the times of events are not as declared")

    def coded(values: Column) -> tuple[Column, Column]:
        indexes = _read_planes(parts, rows, _width(len(values) - 1))
        if indexes.max() >= len(values):
            raise Malformed("an index is beyond its dictionary")
        return values, indexes

    codes = {
        "thread": coded(np.array(summary.threads, np.uint32)),
        "what": coded(np.array(summary.whats, np.uint32)),
    }
    for name, size in zip(_DICTIONARIES_IN_PLANES, summary.sizes, strict=True):
        codes[name] = coded(_read_planes(parts, size, _WORDS[name].itemsize))
    time = summary.first
    for start in range(0, rows, _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        times = deltas[block].astype(np.int64)
        times[0] += time
        words["time"][block] = times.cumsum(out=times)
        time = int(times[-1])
        for name, (values, indexes) in codes.items():
            words[name][block] = values.take(indexes[block], mode="clip")
    forks = any(what >> 16 & 0xFF == Type.FORK for what in summary.whats)
    if forks and not np.isin(events["arg"][events["type"] == Type.FORK], summary.children).all():
        raise Malformed("a fork names a child that was not declared")


def pack_orders(orders: Table) -> Iterator[Payload]:
    while len(orders):
        rows = orders[:MAX_CHUNK_ORDERS]
        if len(orders) > len(rows):  # the rows of one request stay in one chunk
            following = orders[len(rows)]
            other = np.flatnonzero(
                (rows["time"] != following["time"]) | (rows["thread"] != following["thread"])
            )
            rows = rows[: other[-1] + 1] if len(other) else rows
        names = ORDER.names or ()
        columns = [rows[name].tobytes() for name in names]
        yield Payload(ORDERS, pack({"rows": len(rows), "columns": names}, columns))
        orders = orders[len(rows) :]


def read_orders(parts: Parts, summary: dict[str, Any]) -> Table:
    orders = np.zeros(integer(summary.get("rows"), range(1, MAX_CHUNK_ORDERS + 1)), ORDER)
    names = array(summary.get("columns"))
    known = ORDER.names or ()
    if any(name not in names for name in known[: known.index("held_kind") + 1]):  # later ones may be absent
        raise Malformed("a column of the lock order is missing")
    for name in names:
        if name in known:
            orders[name] = np.frombuffer(parts.take(orders[name].nbytes), ORDER[name])
        else:
            parts.take()
    for name in ("time", "held_since"):
        integer(int(orders[name].min()), TIMES)
        integer(int(orders[name].max()), TIMES)
    if not _KINDS.issuperset(np.union1d(orders["kind"], orders["held_kind"]).tolist()):
        raise Malformed("a lock has an unknown kind")
    return orders


def _factorize(column: Column) -> tuple[Column, Column]:
    """Returns the distinct values and each row's index. The commonest come first, so high bytes are 0."""
    values = distinct(column)
    # A table without collision handling places nearly every row, far faster than a binary search.
    shift = np.uint64(64 - _SLOT_BITS)
    slots = np.zeros(1 << _SLOT_BITS, np.int32)
    slots[values * HASH_MULTIPLIER >> shift] = np.arange(len(values))
    indexes = slots.take((column * HASH_MULTIPLIER >> shift).view(np.int64)).astype(np.intp)
    missed = np.flatnonzero(values.take(indexes) != column)
    indexes[missed] = np.searchsorted(values, column[missed])
    order = np.argsort(-np.bincount(indexes), kind="stable")
    ranks = np.empty(len(values), np.uint32)
    ranks[order] = np.arange(len(values))
    return values[order], ranks.take(indexes)


def _width(largest: int) -> int:
    """Returns how many bytes it takes to store numbers up to this one."""
    return (largest.bit_length() + 7) // 8


def _to_planes(column: Column, width: int) -> list[bytes]:
    return [(column >> column.dtype.type(8 * byte)).astype(np.uint8).tobytes() for byte in range(width)]


def _read_planes(parts: Parts, rows: int, width: int) -> Column:
    dtype = np.min_scalar_type((1 << 8 * width) - 1)
    planes = [np.frombuffer(parts.take(rows), np.uint8) for _ in range(width)]
    numbers = planes.pop().astype(dtype) if planes else np.zeros(rows, dtype)
    while planes:
        numbers <<= 8
        numbers |= planes.pop()
    return numbers
