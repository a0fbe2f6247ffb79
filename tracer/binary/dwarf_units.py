"""One DWARF compilation unit (versions 2 to 5): its addresses, and the calls that were inlined in it.

pyelftools is not used: it loads whole sections, and builds an object for every entry and line.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .dwarf_cursor import Cursor
from .dwarf_sections import DwarfSections
from .files import BadBinary

AT_SIBLING, AT_STMT_LIST, AT_LOW_PC, AT_HIGH_PC, AT_COMP_DIR = 0x01, 0x10, 0x11, 0x12, 0x1B
AT_RANGES, AT_CALL_FILE, AT_CALL_LINE = 0x55, 0x58, 0x59
_AT_NAME, _AT_ORIGIN, _AT_SPECIFICATION, _AT_LINKAGE_NAME, _AT_OLD_LINKAGE_NAME = (
    0x03,
    0x31,
    0x47,
    0x6E,
    0x2007,
)
AT_STR_OFFSETS_BASE, AT_ADDR_BASE, AT_RNGLISTS_BASE = 0x72, 0x73, 0x74
_TAG_INLINED = 0x1D
_TAGS_WITHOUT_CODE = {0x01, 0x04, 0x15, 0x48, 0x4109}  # arrays, enums, function types and call sites
_ADDR, _STRING, _SDATA, _STRP, _REF4, _INDIRECT, _LINE_STRP, _IMPLICIT, _RNGLISTX = (
    0x01, 0x08, 0x0D, 0x0E, 0x13, 0x16, 0x1F, 0x21, 0x23,
)  # fmt: skip
_STRX, _ADDRX = {0x1A, 0x25, 0x26, 0x27, 0x28}, {0x1B, 0x29, 0x2A, 0x2B, 0x2C}
_ULEB = {0x0F, 0x15, 0x1A, 0x1B, 0x22, 0x23, 0x1F01, 0x1F02}
_BLOCKS = {0x03: 2, 0x04: 4, 0x0A: 1, 0x09: 0, 0x18: 0}  # the size of the length; 0 for a ULEB
_SIZES = {
    form: size
    for size, forms in {
        0: (0x19, _IMPLICIT),
        1: (0x0B, 0x0C, 0x11, 0x25, 0x29),
        2: (0x05, 0x12, 0x26, 0x2A),
        3: (0x27, 0x2B),
        4: (0x06, _STRP, 0x10, _REF4, 0x17, 0x1C, 0x1D, _LINE_STRP, 0x28, 0x2C, 0x1F20, 0x1F21),
        8: (_ADDR, 0x07, 0x14, 0x20, 0x24),
        16: (0x1E,),
    }.items()
    for form in forms
}
_MAX_UNIT_BYTES = 4 << 20
_MAX_ABBREVIATION_BYTES = 1 << 18
_MAX_RANGES = 1 << 16
_MAX_ATTRIBUTES = 64
_MAX_CALL_BYTES = 1 << 17  # of an inlined call's entry, with those of all the calls in it
_MAX_ENTRY_BYTES = 2048
_MAX_REFERENCES = 4  # from an inlined call to its function's name
_WITHIN_UNIT = range(0x11, 0x16)  # the forms of a reference that counts from the unit's start


class Value(NamedTuple):
    form: int
    number: int
    text: bytes = b""


class InlinedCall(NamedTuple):
    """A call that the compiler replaced with its function's body."""

    function: str  # mangled where the DWARF has that; "" if unknown
    file: int  # this and the line are where the call is
    line: int


class _Abbreviation(NamedTuple):
    tag: int
    children: bool
    attributes: list[tuple[int, int, int]]  # name, form, implicit value
    size: int | None  # of all its values, if that is fixed


def read_value(cursor: Cursor, form: int) -> Value:
    if form == _INDIRECT:
        form = cursor.uleb()
    if form in _SIZES:
        return Value(form, cursor.unsigned(_SIZES[form]))
    if form in _ULEB:
        return Value(form, cursor.uleb())
    if form == _SDATA:
        return Value(form, cursor.sleb())
    if form == _STRING:
        return Value(form, 0, cursor.string())
    if form in _BLOCKS:
        cursor.take(cursor.unsigned(_BLOCKS[form]) if _BLOCKS[form] else cursor.uleb())
        return Value(form, 0)
    raise BadBinary(f"Unknown DWARF form {form:#x}.")


class CompilationUnit:
    def __init__(self, data: DwarfSections, offset: int) -> None:
        self.data, self._offset = data, offset
        cursor = Cursor(data.read("info", offset, 8192))
        self._size, self.version = cursor.unsigned(4) + 4, cursor.unsigned(2)
        if self.version == 5:
            kind, address_size, table = cursor.byte(), cursor.byte(), cursor.unsigned(4)
            cursor.take(8 if kind == 4 else 0)  # a skeleton's id
        else:
            table, address_size = cursor.unsigned(4), cursor.byte()
        if not 2 <= self.version <= 5 or address_size != 8:  # which also refuses 64-bit DWARF
            raise BadBinary("Unknown kind of DWARF unit.")
        self._table = Cursor(data.read("abbrev", table, _MAX_ABBREVIATION_BYTES))
        self._abbreviations: dict[int, _Abbreviation] = {}
        self.root = self._values(cursor, self._abbreviation(cursor.uleb()))
        self._children = cursor.at

    def _abbreviation(self, code: int) -> _Abbreviation:
        table = self._table
        while code not in self._abbreviations:
            if not (number := table.uleb()):
                raise BadBinary("A DWARF abbreviation is missing.")
            tag, children, attributes = table.uleb(), bool(table.byte()), []
            while (pair := (table.uleb(), table.uleb())) != (0, 0):
                attributes.append((*pair, table.sleb() if pair[1] == _IMPLICIT else 0))
            if len(attributes) > _MAX_ATTRIBUTES:
                raise BadBinary("A DWARF abbreviation is too long.")
            sizes = [_SIZES.get(form, -1) for _, form, _ in attributes]
            self._abbreviations[number] = _Abbreviation(
                tag, children, attributes, None if -1 in sizes else sum(sizes)
            )
        return self._abbreviations[code]

    @staticmethod
    def _values(cursor: Cursor, abbreviation: _Abbreviation) -> dict[int, Value]:
        return {
            name: Value(form, implicit) if form == _IMPLICIT else read_value(cursor, form)
            for name, form, implicit in abbreviation.attributes
        }

    def _base(self, attribute: int) -> int:
        return self.root[attribute].number if attribute in self.root else 0

    def text(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value.form in _STRX:
            place = self._base(AT_STR_OFFSETS_BASE) + 4 * value.number
            return self.data.string("str", self.data.number("str_offsets", place, 4))
        if value.form in (_STRP, _LINE_STRP):
            return self.data.string("str" if value.form == _STRP else "line_str", value.number)
        return value.text[:4096].decode(errors="replace")

    def _indexed(self, index: int) -> int:
        return self.data.number("addr", self._base(AT_ADDR_BASE) + 8 * index, 8)

    def _address(self, value: Value | None) -> int:
        return 0 if value is None else self._indexed(value.number) if value.form in _ADDRX else value.number

    def ranges(self, values: dict[int, Value]) -> list[tuple[int, int]]:
        """Returns an entry's address ranges, without what the linker discarded (at 0, 1 or the top)."""
        if AT_RANGES in values:
            listed = self._range_list if self.version == 5 else self._range_list_before_v5
            ranges = list(listed(values[AT_RANGES], self._address(self.root.get(AT_LOW_PC))))
        elif high := values.get(AT_HIGH_PC):
            low = self._address(values.get(AT_LOW_PC))
            ranges = [(low, self._address(high) + (0 if high.form in {_ADDR, *_ADDRX} else low))]
        else:
            ranges = []
        return [(start, end) for start, end in ranges if 1 < start < end < 1 << 63]

    def _range_list_before_v5(self, value: Value, base: int) -> Iterator[tuple[int, int]]:
        for i in range(_MAX_RANGES):
            cursor = Cursor(self.data.read("ranges", value.number + 16 * i, 16))
            start, end = cursor.unsigned(8), cursor.unsigned(8)
            if not start and not end:
                return
            if start == (1 << 64) - 1:
                base = end or 1 << 63  # a base of 0 is discarded code, and so is all that follows it
            else:
                yield base + start, base + end

    def _range_list(self, value: Value, base: int) -> Iterator[tuple[int, int]]:
        offset = value.number
        if value.form == _RNGLISTX:
            table = self._base(AT_RNGLISTS_BASE)
            offset = table + self.data.number("rnglists", table + 4 * offset, 4)
        for _ in range(_MAX_RANGES):
            cursor = Cursor(self.data.read("rnglists", offset, 24))
            kind = cursor.byte()
            if not 1 <= kind <= 7:
                return
            if kind == 4:  # offset_pair
                yield base + cursor.uleb(), base + cursor.uleb()
            else:
                start = self._indexed(cursor.uleb()) if kind < 4 else cursor.unsigned(8)
                if kind in (1, 5):  # base_address
                    base = start or 1 << 63
                elif kind in (3, 7):  # start_length
                    yield start, start + cursor.uleb()
                else:  # start_end
                    yield start, self._indexed(cursor.uleb()) if kind == 2 else cursor.unsigned(8)
            offset += cursor.at

    def inlined_calls(self) -> Iterator[tuple[int, int, int, int]]:
        """Yields the start, the end, and the offset of the entry of each outermost inlined call, and a 0."""
        if self._size > _MAX_UNIT_BYTES:
            raise BadBinary("A DWARF unit is too large.")
        cursor = Cursor(self.data.read("info", self._offset, self._size))
        cursor.at = self._children
        known, end = self._abbreviations, len(cursor.data)
        within = 0  # how deep in an inlined call
        next_charge = 0
        while cursor.at < end:
            if cursor.at > next_charge:
                self.data.budget.charge()
                next_charge = cursor.at + 4096
            at, code = cursor.at, cursor.uleb()
            if not code:
                within = max(within - 1, 0)
                continue
            entry = known.get(code) or self._abbreviation(code)
            call = entry.tag == _TAG_INLINED and not within
            if call:
                values = self._values(cursor, entry)
                if AT_CALL_FILE in values and AT_CALL_LINE in values:
                    self.data.budget.charge()
                    for start, stop in self.ranges(values):
                        yield start, stop, at, 0
            elif entry.size is not None:
                cursor.at += entry.size
            else:
                for _, form, _ in entry.attributes:
                    if form in _SIZES:
                        cursor.at += _SIZES[form]
                    else:
                        read_value(cursor, form)
            if not entry.children:
                continue
            # GCC ends an entry that has children with the offset of what follows them.
            if (call or entry.tag in _TAGS_WITHOUT_CODE) and entry.attributes[-1:] == [
                (AT_SIBLING, _REF4, 0)
            ]:
                cursor.at = max(cursor.at, int.from_bytes(cursor.data[cursor.at - 4 : cursor.at], "little"))
            elif call or within:
                within += 1

    def calls_at(self, outermost: int, address: int) -> list[InlinedCall]:
        """Returns the inlined calls that an address is in, outermost first, given the entry of that one."""
        cursor = Cursor(self.data.read("info", self._offset + outermost, _MAX_CALL_BYTES))
        calls: list[InlinedCall] = []
        depth, floor = 0, 0  # the search ends where the innermost call so far does
        while cursor and (depth > floor or not calls):
            if not (code := cursor.uleb()):
                depth -= 1
                continue
            entry = self._abbreviation(code)
            values = self._values(cursor, entry)
            if entry.tag == _TAG_INLINED:
                self.data.budget.charge()
                if any(start <= address < end for start, end in self.ranges(values)):
                    file, line = (
                        values.get(name, Value(0, 0)).number for name in (AT_CALL_FILE, AT_CALL_LINE)
                    )
                    calls.append(InlinedCall(self._name(values), file, line))
                    floor = depth
            depth += entry.children
        return calls

    def _name(self, values: dict[int, Value]) -> str:
        """Returns the best name among an entry and those that it refers to."""
        plain = ""
        for _ in range(_MAX_REFERENCES):
            if mangled := values.get(_AT_LINKAGE_NAME) or values.get(_AT_OLD_LINKAGE_NAME):
                return self.text(mangled)
            plain = plain or self.text(values.get(_AT_NAME))
            other = values.get(_AT_ORIGIN) or values.get(_AT_SPECIFICATION)
            if other is None or other.form not in _WITHIN_UNIT:
                break
            cursor = Cursor(self.data.read("info", self._offset + other.number, _MAX_ENTRY_BYTES))
            values = self._values(cursor, self._abbreviation(cursor.uleb()))
        return plain
