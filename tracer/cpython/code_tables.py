"""A code object's tables: where in the source an instruction comes from, and what handles its errors.

The formats are those of Objects/lnotab_notes.txt and InternalDocs/. A table may be cut or garbage.
"""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from .frames import Code


class Location(NamedTuple):
    end: int  # it covers the bytecode from the previous one's end to here, in bytes
    line: int | None
    columns: tuple[int, int] | None = None  # from 3.11, in UTF-8 bytes; None if it spans lines


# co_lnotab has no end of its own, so one that was cut can't be told from a whole one.
_OPEN_END = 1 << 32
_SMALL_TABLE_BYTES = 2048


@functools.lru_cache(maxsize=8192)
def line_of(code: Code, instruction: int, minor: int) -> int | None:
    """Returns the source line of an instruction, which is given as in PythonFrame."""
    if instruction < 0:  # the frame has not started
        return code.first_line
    locations, index = _find(code, instruction, minor)
    line = locations[index].line if index < len(locations) else None
    return line if line is not None and 0 < line < 1 << 31 else None


def locations_back_from(code: Code, instruction: int, minor: int) -> tuple[Location, ...]:
    """Returns the instruction's location, and then those of the instructions before it."""
    locations, index = _find(code, instruction, minor)
    return locations[index::-1] if index < len(locations) else ()


def _find(code: Code, instruction: int, minor: int) -> tuple[tuple[Location, ...], int]:
    decode = _decode_small if len(code.line_table) <= _SMALL_TABLE_BYTES else _decode_large
    locations = decode(code.line_table, code.first_line, minor)
    offset = instruction * 2 if minor == 10 else instruction  # only 3.10 counts in instructions
    return locations, bisect_right(locations, offset, key=lambda location: location.end)


def _decode(table: bytes, first_line: int, minor: int) -> tuple[Location, ...]:
    decoder = _decode_3_8 if minor < 10 else _decode_3_10 if minor == 10 else _decode_3_11
    return tuple(decoder(table, first_line))


# Decoded, a table is some fifty times as large.
_decode_small = functools.lru_cache(maxsize=1024)(_decode)
_decode_large = functools.lru_cache(maxsize=16)(_decode)


def _pairs(table: bytes) -> Iterator[tuple[int, int]]:
    for step, change in zip(table[::2], table[1::2], strict=False):
        yield step, change - 256 if change > 127 else change


def _decode_3_8(table: bytes, line: int) -> Iterator[Location]:
    end = 0
    for step, change in _pairs(table):
        end += step
        yield Location(end, line)
        line += change
    yield Location(_OPEN_END, line)


def _decode_3_10(table: bytes, line: int) -> Iterator[Location]:
    end = 0
    for step, change in _pairs(table):
        end += step
        line += 0 if change == -128 else change
        yield Location(end, None if change == -128 else line)


def _decode_3_11(table: bytes, line: int) -> Iterator[Location]:
    data = iter(table)

    def unsigned() -> int:
        value = 0
        for shift in range(0, 36, 6):
            byte = next(data)
            value |= (byte & 63) << shift
            if not byte & 64:
                break
        return value

    def signed() -> int:
        value = unsigned()
        return -(value >> 1) if value & 1 else value >> 1

    end = 0
    try:
        for head in data:
            end += 2 * ((head & 7) + 1)
            form = head >> 3 & 15
            columns = None
            if form < 10:
                byte = next(data)
                start = form * 8 + (byte >> 4)
                columns = start, start + (byte & 15)
            elif form < 13:
                line += form - 10
                columns = next(data), next(data)
            elif form < 15:
                line += signed()
                if form == 14:
                    more_lines, start, stop = unsigned(), unsigned(), unsigned()
                    columns = (start - 1, stop - 1) if start and not more_lines else None
            yield Location(end, None if form == 15 else line, columns)
    except StopIteration:
        return


def handler_depth(table: bytes, instruction: int) -> int:
    """Returns how much of the value stack the instruction's exception handler keeps (from 3.11), or 0."""
    numbers, value = [], 0
    for byte in table:
        value = (value << 6 | byte & 63) & 0xFFFFFFFF
        if not byte & 64:
            numbers.append(value)
            value = 0
    for start, length, depth in zip(numbers[::4], numbers[1::4], numbers[3::4], strict=False):
        if start <= instruction // 2 < start + length:
            return depth >> 1
    return 0
