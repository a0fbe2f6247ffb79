"""A program or library on disk: its symbols, functions and imports, each read when first needed.

Once a Binary is open, a malformed or truncated part of it gives no answer, and never an exception.
"""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from .ehframe import FrameTable
from .files import BadBinary, File, open_regular
from .headers import SHT_DYNSYM, SHT_SYMTAB, ElfHeaders, Section, Segment
from .identity import read_build_id
from .symbols import Symbol, SymbolTable, dynamic_name, dynamic_symbol, find_export

__all__ = ["BadBinary", "Binary", "Section", "Segment", "Symbol"]

_DT_NEEDED, _DT_PLTRELSZ, _DT_RELA, _DT_RELASZ, _DT_SONAME, _DT_JMPREL = 1, 2, 7, 8, 14, 23
_RELOCATION = np.dtype([("address", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_MAX_RELOCATION_BYTES = 24 << 20
_MAX_LIBRARY_NAME_CHARS = 1024
_MAX_IMPORTS = 200_000
_MAX_IMPORT_NAME_CHARS = 32 << 20
_open: WeakValueDictionary[tuple[int, ...], Binary] = WeakValueDictionary()


class Binary:
    """One ELF file, shared by all the processes that map it. Its descriptor is open as long as it lives.

    Addresses are the file's own, as readelf shows them.
    """

    def __init__(self, file: File, path: str) -> None:
        self.headers = ElfHeaders(file, path)
        self.frames = FrameTable(self.headers)
        self.path = path  # as the first process to map it saw it
        self.name = os.fsencode(path).rpartition(b"/")[2].decode(errors="replace")
        self.fd = file.fd
        self.machine = self.headers.machine
        self.segments = self.headers.segments  # the loadable ones
        self.section = self.headers.section
        self.file_offset = self.headers.file_offset
        self.read = self.headers.read

    def __repr__(self) -> str:
        return f"Binary({self.path!r})"

    @staticmethod
    def open(path: str | os.PathLike[str]) -> Binary:
        try:
            return Binary.adopt(open_regular(os.fspath(path)), os.path.realpath(path))
        except OSError as error:
            raise BadBinary(f"Can't open {os.fspath(path)!r}: {error.strerror}.") from None

    @staticmethod
    def adopt(fd: int, path: str) -> Binary:
        """Returns the Binary of an open file. It takes over the descriptor, even if it raises BadBinary."""
        file = File(fd)
        binary = _open.get(file.identity)
        if binary is None:
            binary = _open[file.identity] = Binary(file, path)
        return binary

    @cached_property
    def build_id(self) -> str | None:
        return read_build_id(self.headers)

    @cached_property
    def needed(self) -> list[str]:
        """The names of the libraries that this binary asks the loader for."""
        names = (at for tag, at in self.headers.dynamic_entries if tag == _DT_NEEDED)
        return [dynamic_name(self.headers, at)[:_MAX_LIBRARY_NAME_CHARS] for at in names]

    @cached_property
    def soname(self) -> str | None:
        at = self.headers.dynamic.get(_DT_SONAME)
        return None if at is None else dynamic_name(self.headers, at)

    def exported(self, name: str) -> int | None:
        """Returns the address of a dynamic symbol's default version. It costs a few small reads."""
        symbol = find_export(self.headers, name)
        return symbol.address if symbol else None

    def symbol(self, name: str) -> Symbol | None:
        """Returns an exported symbol, or else an entry of .symtab, which is searched from end to end."""
        return find_export(self.headers, name) or (self.symtab.find(name) if self.symtab else None)

    def address_of(self, name: str) -> int | None:
        symbol = self.symbol(name)
        return symbol.address if symbol else None

    def symbol_at(self, address: int) -> Symbol | None:
        for table in (self.symtab, self._dynsym):
            if table and (symbol := table.at(address)):
                return symbol
        return None

    def function_at(self, address: int) -> range | None:
        """Returns the addresses that the FDE around this address covers."""
        fde = self.frames.find(address)
        return fde.function if fde else None

    @cached_property
    def symtab(self) -> SymbolTable | None:
        return self._table(SHT_SYMTAB)

    @cached_property
    def _dynsym(self) -> SymbolTable | None:
        return self._table(SHT_DYNSYM)

    def _table(self, kind: int) -> SymbolTable | None:
        sections = self.headers.sections
        for section in sections:
            if section.type == kind and section.link < len(sections):
                return SymbolTable(self.headers.file, section, sections[section.link])
        return None

    def relocations(self) -> NDArray[Any]:
        """Returns the loader's RELA entries, with the fields address, type, symbol and addend."""
        dynamic = self.headers.dynamic
        tables = []
        for start, size in ((_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ)):
            data = self.read(dynamic.get(start, -1), min(dynamic.get(size, 0), _MAX_RELOCATION_BYTES))
            tables.append(np.frombuffer(data, _RELOCATION, len(data) // _RELOCATION.itemsize))
        return np.concatenate(tables)

    @cached_property
    def imports(self) -> dict[int, str]:
        """By GOT slot, the name of the symbol whose address the loader puts there."""
        entries = self.relocations()
        entries = entries[np.isin(entries["type"], self.headers.cpu.got_relocations)][:_MAX_IMPORTS]
        imports, chars_left = {}, _MAX_IMPORT_NAME_CHARS
        for slot, index in zip(entries["address"].tolist(), entries["symbol"].tolist(), strict=True):
            imports[slot] = name = dynamic_symbol(self.headers, index)[0].name
            if (chars_left := chars_left - len(name)) < 0:
                break
        return imports
