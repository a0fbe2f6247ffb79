"""Source lines from DWARF, read one compilation unit at a time.

An address in inlined code has several: one in each inlined function, and one in the function that was
really called.
"""

from __future__ import annotations

import posixpath
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from .dwarf_cursor import Cursor
from .dwarf_sections import Budget, DwarfSections, OverBudget
from .dwarf_units import AT_COMP_DIR, AT_STMT_LIST, CompilationUnit, read_value
from .files import BadBinary
from .headers import ElfHeaders, records

_MAX_PROGRAM_BYTES = (
    1 << 20
)  # about a second's work. Link-time optimization can make one unit of a whole program.
_MAX_ROWS = 500_000  # of 16 bytes: for one table, and for all that are kept of one file
_UNIT_ROWS = 16_384  # what a unit's abbreviations count for
_MAX_FILES = 8192
_UINT32_END = 1 << 32


class SourceLine(NamedTuple):
    """Where an address is within one function."""

    inlined: str | None  # the function's name, if it was inlined
    file: str | None
    line: int | None


class _AddressRanges:
    """A table of address ranges, each with two numbers, which is searched by address."""

    def __init__(self, rows: Iterable[tuple[int, int, int, int]]) -> None:
        flat = array("I")
        for row in islice(rows, _MAX_ROWS):
            if min(row) >= 0 and max(row) < _UINT32_END:
                flat.extend(row)
        self._columns = np.array(flat, np.uint32).reshape(-1, 4).T.copy()

    def __len__(self) -> int:
        return int(self._columns.shape[1])

    def at(self, address: int) -> tuple[int, int] | None:
        starts, ends, first, second = self._columns
        hits = np.flatnonzero((starts <= np.uint32(address)) & (np.uint32(address) < ends))
        return (int(first[hits[0]]), int(second[hits[0]])) if len(hits) else None


class LineTable:
    """Finds the source line of an address in one binary."""

    def __init__(self, headers: ElfHeaders, budget: Budget) -> None:
        self._data = DwarfSections(headers, budget)
        self._index: _AddressRanges | None = None
        self._units: dict[int, _UnitLines | None] = {}

    def at(self, address: int) -> list[SourceLine]:
        """Returns the lines, innermost first. There are none if the DWARF is malformed or too expensive."""
        if "line" not in self._data or not 0 <= address < _UINT32_END:
            return []
        self._data.budget.begin()
        try:
            if self._index is None:
                self._index = _AddressRanges(self._unit_ranges())
            found = self._index.at(address)
            lines = self._unit(found[0]) if found else None
            return lines.at(address) if lines else []
        except BadBinary:
            return []
        finally:
            with suppress(OverBudget):
                self._data.budget.charge()

    def _unit(self, offset: int) -> _UnitLines | None:
        if offset not in self._units:
            self._data.budget.charge()
            if sum(lines.rows for lines in self._units.values() if lines) > _MAX_ROWS:
                self._units.clear()
            self._units[offset] = None  # so that one that fails, or uses up the budget, is not tried again
            self._units[offset] = _UnitLines(CompilationUnit(self._data, offset))
        return self._units[offset]

    def _offsets(self, section: str) -> Iterator[tuple[int, int]]:
        """Yields the offset and size of each of a section's parts."""
        offset = 0
        while length := self._data.number(section, offset, 4):
            self._data.budget.charge()
            yield offset, length + 4
            offset += length + 4

    def _unit_ranges(self) -> Iterator[tuple[int, int, int, int]]:
        """Yields each unit's address ranges. .debug_aranges has them ready, but not for clang's units."""
        listed = set()
        for offset, size in self._offsets("aranges"):
            part = self._data.read("aranges", offset, min(size, _MAX_PROGRAM_BYTES))
            listed.add(unit := int.from_bytes(part[6:10], "little"))
            yield from (
                (start, start + length, unit, 0) for start, length in records("<QQ", part[16:]) if start > 1
            )
        for offset, _ in self._offsets("info"):
            if offset not in listed:
                with suppress(BadBinary):
                    other = CompilationUnit(self._data, offset)
                    yield from ((start, end, offset, 0) for start, end in other.ranges(other.root))


class _UnitLines:
    def __init__(self, unit: CompilationUnit) -> None:
        if AT_STMT_LIST not in unit.root:
            raise BadBinary("A DWARF unit has no lines.")
        offset = unit.root[AT_STMT_LIST].number
        length = unit.data.number("line", offset, 4)
        if length > _MAX_PROGRAM_BYTES:
            raise BadBinary("A line table is too large.")
        cursor = Cursor(unit.data.read("line", offset + 4, length))
        version = cursor.unsigned(2)
        cursor.take(2 if version >= 5 else 0)
        header = Cursor(cursor.take(cursor.unsigned(4)))
        step = header.byte()
        header.take(2 if version >= 4 else 1)
        line_base, line_range = header.signed(1), header.byte()
        operands = header.take(header.byte() - 1)
        if not 2 <= version <= 5 or not line_range:
            raise BadBinary("Unknown kind of line table.")
        self._folders, self._files = (
            _file_names(header, unit) if version >= 5 else _file_names_before_v5(header, unit)
        )
        self._unit = unit
        self._calls = _AddressRanges(unit.inlined_calls())
        self._lines = _AddressRanges(
            _run_line_program(cursor, unit.data.budget, step, line_base, line_range, operands)
        )
        self.rows = len(self._calls) + len(self._lines) + 8 * len(self._files) + _UNIT_ROWS

    def at(self, address: int) -> list[SourceLine]:
        outermost = self._calls.at(address)
        calls = self._unit.calls_at(outermost[0], address) if outermost else []
        places = [*((call.file, call.line) for call in calls), self._lines.at(address) or (0, 0)]
        names = [None, *(call.function for call in calls)]
        return [self._line(name, *place) for name, place in zip(names, places, strict=True)][::-1]

    def _line(self, inlined: str | None, file: int, line: int) -> SourceLine:
        name, folder = self._files[file] if line and file < len(self._files) else ("", 0)
        if not name or not 0 <= folder < len(self._folders):
            return SourceLine(inlined, None, None)
        # The first folder is the compiler's working folder, and the others may be relative to it.
        path = posixpath.join(self._folders[0], self._folders[folder] if folder else "", name)
        return SourceLine(inlined, posixpath.normpath(path), line)


def _file_names_before_v5(header: Cursor, unit: CompilationUnit) -> tuple[list[str], list[tuple[str, int]]]:
    folders, files = [unit.text(unit.root.get(AT_COMP_DIR))], [("", 0)]
    while name := header.string():
        folders.append(name.decode(errors="replace"))
        _check_count(len(folders))
    while name := header.string():
        files.append((name.decode(errors="replace"), header.uleb()))
        header.uleb(), header.uleb()  # its time and size
        _check_count(len(files))
    return folders, files


def _file_names(header: Cursor, unit: CompilationUnit) -> tuple[list[str], list[tuple[str, int]]]:
    def table() -> Iterator[tuple[str, int]]:
        columns = [(header.uleb(), header.uleb()) for _ in range(header.byte())]
        for _ in range(_check_count(header.uleb())):
            unit.data.budget.charge()
            values = {content: read_value(header, form) for content, form in columns}
            yield unit.text(values.get(1)), values[2].number if 2 in values else 0  # path and folder

    return [name for name, _ in table()], list(table())


def _check_count(count: int) -> int:
    if count > _MAX_FILES:
        raise BadBinary("A line table names too many files.")
    return count


def _run_line_program(
    cursor: Cursor, budget: Budget, step: int, line_base: int, line_range: int, operands: bytes
) -> Iterator[tuple[int, int, int, int]]:
    """Runs a line program, and yields the start, end, file and line of each stretch of code."""
    data, first_special = cursor.data, len(operands) + 1
    address, file, line = 0, 1, 1
    start, start_file, start_line = 0, 0, 0
    discarded = False
    next_charge = 0
    while (at := cursor.at) < len(data):
        op, ends = data[at], False
        cursor.at = at + 1
        if at > next_charge:
            budget.charge()
            next_charge = at + 16384
        if op >= first_special:
            address += (op - first_special) // line_range * step
            line += line_base + (op - first_special) % line_range
        elif op == 0:
            extended = cursor.block()
            if extended[:1] == b"\2":  # set_address
                address = int.from_bytes(extended[1:9], "little")
                discarded = discarded or address <= 1  # by the linker, so it would overlap real code
            if not (ends := extended[:1] == b"\1"):  # end_sequence
                continue
        elif op != 1:  # all but copy
            if op == 2:  # advance_pc
                address += cursor.uleb() * step
            elif op == 3:  # advance_line
                line += cursor.sleb()
            elif op == 4:  # set_file
                file = cursor.uleb()
            elif op == 8:  # const_add_pc
                address += (255 - first_special) // line_range * step
            elif op == 9:  # fixed_advance_pc
                address += cursor.unsigned(2)
            else:
                for _ in range(operands[op - 1]):
                    cursor.uleb()
            continue
        if ends or line != start_line or file != start_file:
            if 0 < start < address and not discarded:
                yield start, address, start_file, start_line
            start, start_file, start_line = address, file, line
        if ends:
            address, file, line, start, start_file, start_line, discarded = 0, 1, 1, 0, 0, 0, False
