"""An ELF file's headers, which say what bytes of the file lie at which address.

They are read for every library at each attach, where pyelftools takes 35 times as long.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from .cpu import BY_MACHINE
from .files import BadBinary, File

PT_LOAD, PT_DYNAMIC, PT_NOTE, PT_GNU_EH_FRAME = 1, 2, 4, 0x6474E550
SHT_SYMTAB, SHT_NOBITS, SHT_DYNSYM = 2, 8, 11
_MAX_HEADERS = 1024
_ET_EXEC, _ET_DYN = 2, 3


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int  # in memory, so with .bss
    align: int

    @property
    def executable(self) -> bool:
        return bool(self.flags & 1)

    @property
    def writable(self) -> bool:
        return bool(self.flags & 2)


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def records(layout: str, data: bytes) -> Iterator[tuple[Any, ...]]:
    """Unpacks the whole records in `data`, and ignores a partial one at its end."""
    return struct.iter_unpack(layout, data[: len(data) - len(data) % struct.calcsize(layout)])


class ElfHeaders:
    """The segments and sections of one file. Addresses are its own, before the loader adds a bias."""

    def __init__(self, file: File, path: str) -> None:
        header = file.read(0, 64)
        if len(header) < 64 or header[:6] != b"\x7fELF\x02\x01":
            raise BadBinary(f"{path!r} is not a 64-bit little-endian ELF file.")
        kind, machine, entry, phoff, shoff, phnum, shnum, names = struct.unpack("<16xHH4xQQQ8xH2xHH", header)
        if kind not in (_ET_EXEC, _ET_DYN) or machine not in BY_MACHINE:
            raise BadBinary(f"{path!r} is not a program or library for x86-64 or arm64.")
        self.file = file
        self.machine: int = machine
        self.entry: int = entry
        self.cpu = BY_MACHINE[machine]
        self.relocatable: bool = kind == _ET_DYN
        self._section_table = shoff, min(shnum, _MAX_HEADERS), names
        table = file.read(phoff, 56 * min(phnum, _MAX_HEADERS))
        self.program_headers = [Segment(*fields) for fields in records("<IIQQ8xQQQ", table)]
        self.segments = [
            s for s in self.program_headers if s.type == PT_LOAD and 0 < s.size < (1 << 56) - s.address
        ]

    def program_header(self, kind: int) -> Segment | None:
        return next((header for header in self.program_headers if header.type == kind), None)

    @cached_property
    def sections(self) -> list[Section]:
        offset, count, names = self._section_table
        rows = list(records("<IIQQQQI20x", self.file.read(offset, 64 * count)))
        if names >= len(rows):
            return []
        return [Section(self.file.string(rows[names][4] + row[0])[:256], *row[1:]) for row in rows]

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def file_offset(self, address: int) -> int | None:
        for segment in self.segments:
            if 0 <= address - segment.address < segment.file_size:
                return address - segment.address + segment.offset
        return None

    def read(self, address: int, size: int) -> bytes:
        """Returns the file's bytes at an address: fewer where its segment ends, and none in .bss."""
        for segment in self.segments:
            within = address - segment.address
            if 0 <= within < segment.file_size:
                return self.file.read(segment.offset + within, min(size, segment.file_size - within))
        return b""

    @cached_property
    def dynamic_entries(self) -> list[tuple[int, int]]:
        entries = []
        if header := self.program_header(PT_DYNAMIC):
            for tag, value in records("<QQ", self.read(header.address, min(header.file_size, 1 << 16))):
                if not tag:
                    break
                entries.append((tag, value))
        return entries

    @cached_property
    def dynamic(self) -> dict[int, int]:
        return dict(self.dynamic_entries)
