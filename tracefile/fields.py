"""Stores records as JSON. The dataclasses' annotations are the schema, which every value is checked against.

A field at its default is left out, and an unknown field or record is ignored, so both can be added.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from .chunks import RECORDS, SITES, Malformed, Payload, TooLarge, pack
from .records import Coverage, Frame, Gap, Process, Record, Site, TaskWaits

T = TypeVar("T")
Convert = Callable[[Any], Any]

TIMES = range(1 << 62)  # 146 years, and the sum of two fits an int64
IDS = range(1 << 32)
MAX_FRAMES = 1 << 14

_UNSIGNED = range(1 << 64)
_SIGNED = range(-(1 << 63), 1 << 63)
_RANGES = {
    **dict.fromkeys(("time", "start", "end", "since", "kept_from", "told_to_end"), TIMES),
    **dict.fromkeys(("wall_start", "switch_interval", "asleep_ns", "still_ns"), TIMES),
    **dict.fromkeys(("throttled_ns", "stopped_ns"), TIMES),
    **dict.fromkeys(("waited_ns", "total_ns", "max_ns", "count", "left_out"), TIMES),
    **dict.fromkeys(("id", "process", "parent", "thread", "pid", "tid", "ns_tid"), IDS),
    **dict.fromkeys(("Site.id", "site", "lock", "address", "offset", "switch_number"), _UNSIGNED),
    "lost": range(1 << 48),
}
_RECORDS = {cls.__name__: cls for cls in get_args(Record) if cls is not Site}


def to_json(record: object) -> dict[str, Any]:
    return {
        name: write(value)
        for name, default, write, _ in _schema(cast(Any, type(record)))
        if (value := getattr(record, name)) != default
    }


def from_json(cls: type[T], data: object) -> T:
    if not isinstance(data, dict):
        raise Malformed(f"a {cls.__name__} is no object")
    values = {}
    for name, default, _, read in _schema(cast(Any, cls)):
        try:
            if name in data:
                values[name] = read(data[name])
            elif default is dataclasses.MISSING:
                raise ValueError
        except ValueError:
            raise Malformed(f"a {cls.__name__} has a bad {name}") from None
    return cls(**values)


def integer(value: object, allowed: range) -> int:
    """Returns the value if it is an integer in range, and otherwise raises Malformed."""
    if type(value) is not int or value not in allowed:
        raise Malformed("a number is out of range")
    return value


def array(value: object) -> list[Any]:
    """Returns the value if it is a list, and otherwise raises Malformed."""
    if not isinstance(value, list):
        raise Malformed("a list is missing")
    return value


def pack_records(records: Sequence[Record]) -> Iterator[Payload]:
    """Yields as few payloads as these records fit in. Raises TooLarge if one record alone doesn't fit."""
    if not records:
        return
    try:
        data = pack({"records": [[type(record).__name__, to_json(record)] for record in records]})
    except TooLarge:
        if len(records) == 1:
            raise
        yield from pack_records(records[: len(records) // 2])
        yield from pack_records(records[len(records) // 2 :])
    else:
        yield Payload(RECORDS, data, losses=sum(isinstance(r, Gap) and r.lost > 0 for r in records))


def read_record(entry: object) -> Record | None:
    """Returns the record in an entry of a chunk, or None for a sort that a later gilscope added."""
    match entry:
        case [str(name), data]:
            if name not in _RECORDS:
                return None
            record: Record = from_json(_RECORDS[name], data)
        case _:
            raise Malformed("a record has no name")
    if isinstance(record, Coverage | Gap | TaskWaits) and record.end < record.start:
        raise Malformed(f"a {name} ends before it starts")
    if isinstance(record, Process) and record.parent == record.id:
        raise Malformed("a Process is its own parent")
    return record


def pack_sites(sites: Sequence[Site]) -> Iterator[tuple[list[int], Payload]]:
    """Yields payloads with their Sites' ids. Each has its own frames, so it can be copied or lost alone."""
    if not sites:
        return
    numbers: dict[Frame, int] = {}
    known: dict[int, int] = {}  # by identity too: hashing a Frame takes ten times as long
    rows = []
    for site in sites:
        site = _shorten(site, MAX_FRAMES)
        for frame in site.frames:
            if id(frame) not in known:
                known[id(frame)] = numbers.setdefault(frame, len(numbers))
        stack = [known[id(frame)] for frame in site.frames]
        rows.append(to_json(dataclasses.replace(site, frames=())) | {"stack": stack})
        del rows[-1]["frames"]
    try:
        data = pack({"frames": [to_json(frame) for frame in numbers], "sites": rows})
    except TooLarge:
        if len(sites) > 1:
            yield from pack_sites(sites[: len(sites) // 2])
            yield from pack_sites(sites[len(sites) // 2 :])
        elif site.frames:
            yield from pack_sites([_shorten(site, len(site.frames) // 2)])
        else:
            raise
    else:
        yield [site.id for site in sites], Payload(SITES, data)


def read_sites(summary: dict[str, Any], interned: dict[Frame, Frame]) -> Iterator[Site]:
    """Yields the Sites of a chunk. Equal frames become one object, through `interned`."""
    parsed = (from_json(Frame, data) for data in array(summary.get("frames")))
    frames = [interned.setdefault(frame, frame) for frame in parsed]
    for data in array(summary.get("sites")):
        stack = array(data.get("stack") if isinstance(data, dict) else None)
        site = from_json(Site, data | {"frames": []})
        if len(stack) > MAX_FRAMES:
            raise Malformed(f"a stack has more than {MAX_FRAMES:,} frames")
        if not (_are_indexes(stack, len(frames)) and _are_indexes(site.sections, len(stack))):
            raise Malformed("a Site refers to a frame that is not there")
        yield dataclasses.replace(site, frames=tuple(map(frames.__getitem__, stack)))


def _are_indexes(values: Sequence[Any], size: int) -> bool:
    return not values or (set(map(type, values)) == {int} and min(values) >= 0 and max(values) < size)


def _shorten(site: Site, depth: int) -> Site:
    if len(site.frames) <= depth:
        return site
    sections = tuple(index for index in site.sections if index < depth)
    return dataclasses.replace(site, frames=site.frames[:depth], cut=True, sections=sections)


@cache
def _schema(cls: Any) -> list[tuple[str, Any, Convert, Convert]]:
    """Returns each field's name and default, and the functions that write and read it."""
    hints = get_type_hints(cls)
    schema = []
    for field in dataclasses.fields(cls):
        allowed = _RANGES.get(f"{cls.__name__}.{field.name}") or _RANGES.get(field.name, _SIGNED)
        schema.append((field.name, field.default, *_converters(hints[field.name], allowed)))
    return schema


def _converters(hint: Any, allowed: range) -> tuple[Convert, Convert]:
    """Returns a function that writes a value of this type, and one that reads it or raises ValueError."""
    if get_origin(hint) in (UnionType, tuple):
        write, read = _converters(get_args(hint)[0], allowed)
        if get_origin(hint) is tuple:
            return (lambda v: list(map(write, v))), (lambda v: tuple(map(read, _exactly(list, v))))
        return (lambda v: None if v is None else write(v)), (lambda v: None if v is None else read(v))
    if dataclasses.is_dataclass(hint):
        return to_json, lambda v: from_json(cast(Any, hint), v)
    if issubclass(hint, IntEnum):
        return int, lambda v: hint(_exactly(int, v))

    def whole(value: Any) -> Any:
        return _valid(value, type(value) is int and value in allowed)

    def real(value: Any) -> Any:
        return _valid(value, type(value) is float and math.isfinite(value))

    return hint, {int: whole, float: real, str: _text, bool: lambda v: _exactly(bool, v)}[hint]


def _valid(value: T, condition: bool) -> T:
    if not condition:
        raise ValueError
    return value


def _exactly(cls: type, value: Any) -> Any:
    return _valid(value, type(value) is cls)


def _text(value: Any) -> str:
    # A lone surrogate, which is how Python spells a file name that is not UTF-8, can't be printed.
    return sys.intern(_exactly(str, value).encode(errors="backslashreplace").decode())
