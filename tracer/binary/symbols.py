"""Finds an ELF file's symbols: by name through its hash table, and by address through numpy.

pyelftools is not used: it takes 27 s over libtorch's symbols.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .files import File
from .headers import ElfHeaders, Section, records

DT_HASH, DT_STRTAB, DT_SYMTAB, DT_GNU_HASH, DT_VERSYM = 4, 5, 6, 0x6FFFFEF5, 0x6FFFFFF0
_OBJECT, _FUNC, _IFUNC = 1, 2, 10
_ENTRY = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)
_MAX_SYMBOLS = 2_000_000  # libtorch_cpu has 530,000
_MAX_STRING_TABLE_BYTES = 1 << 30
_MAX_CHAIN_ENTRIES = 1024
_MAX_ALIASES = 32
_CHUNK_BYTES = 1 << 20


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


def dynamic_name(headers: ElfHeaders, offset: int) -> str:
    strings = headers.file_offset(headers.dynamic.get(DT_STRTAB, -1))
    return "" if strings is None else headers.file.string(strings + offset)


def dynamic_symbol(headers: ElfHeaders, index: int) -> tuple[Symbol, bool]:
    """Returns an entry of the dynamic symbol table, and whether this file defines it."""
    entry = headers.read(headers.dynamic.get(DT_SYMTAB, 1 << 64) + 24 * index, 24)
    name, section, value, size = struct.unpack("<I2xHQQ", entry.ljust(24, b"\0"))
    return Symbol(dynamic_name(headers, name), value, size), section != 0


def find_export(headers: ElfHeaders, name: str) -> Symbol | None:
    """Returns the default version of an exported symbol, which the loader would give a new program."""
    versions = headers.dynamic.get(DT_VERSYM)
    chain = _gnu_chain if DT_GNU_HASH in headers.dynamic else _sysv_chain
    for index in chain(headers, name.encode()):
        symbol, defined = dynamic_symbol(headers, index)
        hidden = versions is not None and _word(headers, versions + 2 * index, 2) & 0x8000
        if defined and symbol.name == name and not hidden:
            return symbol
    return None


def _word(headers: ElfHeaders, address: int, size: int = 4) -> int:
    return int.from_bytes(headers.read(address, size), "little")


def _gnu_chain(headers: ElfHeaders, name: bytes) -> Iterator[int]:
    table = headers.dynamic[DT_GNU_HASH]
    count, first, filter_words = struct.unpack("<III", headers.read(table, 12).ljust(12, b"\0"))
    if not count:
        return
    code = 5381
    for byte in name:
        code = (code * 33 + byte) & 0xFFFFFFFF
    buckets = table + 16 + 8 * filter_words
    start = _word(headers, buckets + 4 * (code % count))
    if start < max(first, 1):
        return
    chain = headers.read(buckets + 4 * (count + start - first), 4 * _MAX_CHAIN_ENTRIES)
    for index, (entry,) in enumerate(records("<I", chain), start):
        if entry | 1 == code | 1:
            yield index
        if entry & 1:
            return


def _sysv_chain(headers: ElfHeaders, name: bytes) -> Iterator[int]:
    table = headers.dynamic.get(DT_HASH)
    if table is None or not (count := _word(headers, table)):
        return
    code = 0
    for byte in name:
        code = (code << 4) + byte
        code = (code ^ (code >> 24 & 0xF0)) & 0x0FFFFFFF
    index = _word(headers, table + 8 + 4 * (code % count))
    for _ in range(_MAX_CHAIN_ENTRIES):
        if not index:
            return
        yield index
        index = _word(headers, table + 8 + 4 * (count + index))


class SymbolTable:
    """One .symtab or .dynsym. Names stay in the file until they are asked for."""

    def __init__(self, file: File, table: Section, strings: Section) -> None:
        self._file, self._table, self._strings = file, table, strings

    def _entries(self) -> Iterator[NDArray[Any]]:
        size = min(self._table.size, 24 * _MAX_SYMBOLS)
        for chunk in self._file.chunks(self._table.offset, size, 24 << 15):
            entries = np.frombuffer(chunk, _ENTRY, len(chunk) // 24)
            yield entries[entries["section"] != 0]

    def _name(self, offset: int) -> str:
        return self._file.string(self._strings.offset + offset) if offset < self._strings.size else ""

    def find(self, name: str) -> Symbol | None:
        # Linkers let a name share the tail of a longer one, so it may start anywhere.
        needle = name.encode() + b"\0"
        offsets: list[int] = []
        size = min(self._strings.size, _MAX_STRING_TABLE_BYTES, self._file.size)
        for start in range(0, size, _CHUNK_BYTES):
            chunk = self._file.read(
                self._strings.offset + start, min(_CHUNK_BYTES + len(needle), size - start)
            )
            at = -1
            while len(offsets) < _MAX_CHAIN_ENTRIES and (at := chunk.find(needle, at + 1)) >= 0:
                offsets.append(start + at)
        found = None
        for entries in self._entries() if offsets else ():
            for entry in entries[np.isin(entries["name"], offsets)][:_MAX_ALIASES]:
                if found is None or entry["info"] >> 4:  # a global one rather than some file's static
                    found = Symbol(name, int(entry["value"]), int(entry["size"]))
        return found

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint32], NDArray[np.bool_]]:
        """The start, size, name and locality of each function and variable, by start."""
        starts, sizes, names, local = (np.empty(0, kind) for kind in ("u8", "u4", "u4", "?"))
        parts = [(starts, sizes, names, local)]
        for entries in self._entries():
            sized = (entries["size"] > 0) & (entries["size"] < 1 << 32)
            kept = entries[sized & np.isin(entries["info"] & 15, (_OBJECT, _FUNC, _IFUNC))]
            parts.append(
                (kept["value"].copy(), kept["size"].astype("u4"), kept["name"].copy(), kept["info"] < 16)
            )
        starts, sizes, names, local = (np.concatenate(column) for column in zip(*parts, strict=True))
        del parts
        order = starts.argsort()
        return starts[order], sizes[order], names[order], local[order]

    def at(self, address: int) -> Symbol | None:
        """Returns the innermost symbol whose extent holds the address, under its most public name."""
        if not 0 <= address < 1 << 64:
            return None
        starts, sizes, names, local = self._index
        end = int(starts.searchsorted(np.uint64(address), "right"))
        near = slice(max(end - _MAX_ALIASES, 0), end)
        rows = zip(*(column[near].tolist() for column in (starts, sizes, names, local)), strict=True)
        holding = [row for row in rows if address < row[0] + row[1]]
        aliases = []
        for start, size, offset, is_local in holding:
            # In .symtab, the assembler's .symver leaves the version in the name.
            if start == holding[-1][0] and (name := self._name(offset).partition("@")[0]):
                underscores = len(name) - len(name.lstrip("_"))
                aliases.append((is_local, underscores, len(name), Symbol(name, start, size)))
        return min(aliases)[-1] if aliases else None
