"""Finds and parses one function's record (its FDE) in .eh_frame, without reading the others."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dwarf_cursor import Cursor
from .files import BadBinary
from .headers import PT_GNU_EH_FRAME, ElfHeaders

_MAX_RECORD_BYTES = 1 << 16  # the longest in libtorch_cpu has 7 KB
_MAX_FUNCTIONS = 4_000_000
_MAX_SCANNED_RECORDS = 200_000
_MAX_CIE_BYTES = 1024
_MAX_CIES = 64
_DATAREL_SDATA4 = 0x3B  # the only table encoding that linkers write and libgcc searches


class Cie(NamedTuple):
    """A common information entry: what the FDEs of a group of functions have in common."""

    code_factor: int
    data_factor: int
    return_register: int
    encoding: int
    augmented: bool
    personality: bool
    signal: bool  # a signal trampoline: its "caller" was interrupted, and made no call
    program: bytes


class Fde(NamedTuple):
    """A frame description entry: one function's addresses, and the program that describes its frame."""

    function: range
    cie: Cie
    program: bytes


class FrameTable:
    """Finds the FDEs of one binary by address."""

    def __init__(self, headers: ElfHeaders) -> None:
        self._headers = headers
        self._cies: dict[int, Cie] = {}

    def find(self, address: int) -> Fde | None:
        base, starts, places = self._index
        if not -(1 << 31) <= address - base < 1 << 31:
            return None
        row = int(starts.searchsorted(np.int32(address - base), "right")) - 1
        try:
            fde = self._fde(base + int(places[row])) if row >= 0 else None
        except BadBinary:
            return None
        return fde if fde and address in fde.function else None

    def starts(self) -> NDArray[np.int64]:
        base, starts, _ = self._index
        return starts.astype(np.int64) + base

    @cached_property
    def _index(self) -> tuple[int, NDArray[np.int32], NDArray[np.int32]]:
        """A base address, then the sorted starts of functions and the places of their FDEs, from it."""
        base, table = self._linkers_index() or self._scan()
        return base, table[:, 0].copy(), table[:, 1].copy()

    def _linkers_index(self) -> tuple[int, NDArray[np.int32]] | None:
        header = self._headers.program_header(PT_GNU_EH_FRAME)
        if header is None:
            return None
        cursor = Cursor(self._headers.read(header.address, 32), header.address)
        try:
            version, pointer_encoding, count_encoding, table_encoding = cursor.take(4)
            cursor.pointer(pointer_encoding)
            count = cursor.pointer(count_encoding)
        except BadBinary:
            return None
        if version != 1 or table_encoding != _DATAREL_SDATA4 or not count:
            return None
        data = self._headers.read(header.address + cursor.at, 8 * min(count, _MAX_FUNCTIONS))
        return header.address, np.frombuffer(data, np.int32, len(data) // 8 * 2).reshape(-1, 2)

    def _scan(self) -> tuple[int, NDArray[np.int32]]:
        """Builds the index from .eh_frame itself, for a binary that has no .eh_frame_hdr."""
        section = self._headers.section(".eh_frame")
        if section is None or self._headers.file_offset(section.address) is None:
            return 0, np.empty((0, 2), np.int32)
        rows, at = [], 0
        for _ in range(_MAX_SCANNED_RECORDS):
            length = int.from_bytes(self._headers.read(section.address + at, 4), "little")
            if not length or at >= min(section.size, 1 << 31):
                break
            try:
                function = self._fde(section.address + at, limit=64).function
                if function and abs(function.start - section.address) < 1 << 31:
                    rows.append((function.start - section.address, at))
            except BadBinary:
                pass  # a CIE, or damage that need not spoil the other records
            at += 4 + length
        return section.address, np.array(sorted(rows), np.int32).reshape(-1, 2)

    def _record(self, address: int, limit: int) -> Cursor:
        """Returns a cursor over a record's first `limit` bytes, after its length."""
        length = Cursor(self._headers.read(address, 4)).unsigned(4)
        if length > _MAX_RECORD_BYTES:
            raise BadBinary("An .eh_frame record is too long.")
        cursor = Cursor(self._headers.read(address + 4, min(length, limit)), address + 4)
        if len(cursor.data) != min(length, limit):
            raise BadBinary("An .eh_frame record is cut short.")
        return cursor

    def _fde(self, address: int, limit: int = _MAX_RECORD_BYTES) -> Fde:
        cursor = self._record(address, limit)
        distance = cursor.unsigned(4)
        if not distance:
            raise BadBinary("A CIE is where an FDE should be.")
        cie = self._cie(address + 4 - distance)
        start = cursor.pointer(cie.encoding)
        size = cursor.pointer(cie.encoding & 0x0F)
        if size >> 32:
            raise BadBinary("An FDE's function is too long.")
        if cie.augmented:
            cursor.block()
        return Fde(range(start, start + size), cie, cursor.rest())

    def _cie(self, address: int) -> Cie:
        if address not in self._cies:
            if len(self._cies) >= _MAX_CIES:
                self._cies.clear()
            self._cies[address] = _parse_cie(self._record(address, _MAX_RECORD_BYTES))
        return self._cies[address]


def _parse_cie(cursor: Cursor) -> Cie:
    identifier, version, letters = cursor.unsigned(4), cursor.byte(), cursor.string()
    if identifier or version not in (1, 3) or letters[:1] not in (b"", b"z") or len(letters) > 8:
        raise BadBinary("Unknown kind of CIE.")
    if len(cursor.data) > _MAX_CIE_BYTES:
        raise BadBinary("A CIE is too long.")
    code_factor, data_factor = cursor.uleb(), cursor.sleb()
    return_register = cursor.byte() if version == 1 else cursor.uleb()
    encoding = 0
    data = Cursor(cursor.block() if letters else b"")
    for letter in letters[1:].decode("latin-1"):
        if letter == "R":
            encoding = data.byte()
        elif letter == "P":
            data.pointer(data.byte())
        elif letter == "L":
            data.byte()
        elif letter not in "SBG":  # B and G: arm64's second signing key and tagged stacks
            raise BadBinary("Unknown augmentation in a CIE.")
    flags = bool(letters), b"P" in letters, b"S" in letters
    return Cie(code_factor, data_factor, return_register, encoding, *flags, cursor.rest())
