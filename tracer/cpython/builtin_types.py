"""Finds a built-in type's C functions from its name, through the tables that define it: no symbols needed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..binary.disassembly import Disassembly

# From the name, in a PyType_Spec to its slots, and in a PyTypeObject to tp_dealloc and tp_methods.
_SPEC_SLOTS_OFFSET = _TYPE_DEALLOC_OFFSET = 24
_TYPE_METHODS_OFFSET = 208
_SLOT_BYTES, _METHOD_BYTES = 16, 32
_PY_TP_DEALLOC, _PY_TP_METHODS = 52, 64
_MAX_ENTRIES = 128
_MAX_NAME_BYTES = 32


class Method(NamedTuple):
    entry: int
    flags: int
    slot: int  # where its table points to it


class BuiltinType(NamedTuple):
    dealloc: int
    methods: dict[str, Method]


class BuiltinTypes:
    """Searches a binary's data for types, with its pointers relocated as for a bias of 0."""

    def __init__(self, code: Disassembly) -> None:
        self._code = code
        binary = code.binary
        # RELR relocations, like a program that isn't PIE, keep the pointer in place. RELA ones needn't.
        relocations = binary.relocations()
        relocations = relocations[relocations["type"] == binary.headers.cpu.relative_relocation]
        self._data = {}
        # BOLT renames sections, so only the segments can be relied on.
        self._constants = {
            s.address: binary.read(s.address, s.file_size) for s in binary.segments if not s.writable
        }
        for segment in binary.segments:
            if segment.writable:
                start = segment.address + -segment.address % 8
                data = binary.read(start, segment.file_size)
                count = len(data) // 8
                words = np.frombuffer(data, "<u8", count).copy()
                index = (relocations["address"] - np.uint64(start)) // np.uint64(8)  # wraps below the start
                words[index[index < count]] = relocations["addend"][index < count]
                self._data[start] = words

    def find_type(self, name: str) -> BuiltinType:
        found = [each for at in self._pointers_to(name) if (each := self._type_named_at(at))]
        if len(found) != 1:
            raise self._code.refusal(f"it has {len(found)} definitions of the type {name}")
        return found[0]

    def functions_named(self, name: str) -> list[int]:
        """Returns the addresses of the C functions that modules or types have under this name."""
        return [
            entry for at in self._pointers_to(name) if self._code.starts_piece(entry := self._word(at + 8))
        ]

    def _pointers_to(self, name: str) -> Iterator[int]:
        text, strings = name.encode() + b"\0", []
        for start, constants in self._constants.items():
            at = -1
            while (at := constants.find(text, at + 1)) >= 0:
                strings.append(start + at)
        for start, words in self._data.items():
            for string in strings:
                yield from (start + 8 * np.flatnonzero(words == string)).tolist()

    def _type_named_at(self, name: int) -> BuiltinType | None:
        dealloc, table = self._word(name + _TYPE_DEALLOC_OFFSET), self._word(name + _TYPE_METHODS_OFFSET)
        if not self._code.starts_piece(dealloc):  # a heap type, from 3.10
            entries = self._entries(self._word(name + _SPEC_SLOTS_OFFSET), _SLOT_BYTES)
            slots = {self._word(at): self._word(at + 8) for at in entries}
            dealloc, table = slots.get(_PY_TP_DEALLOC, 0), slots.get(_PY_TP_METHODS, 0)
        methods = {
            self._text(self._word(at)): Method(self._word(at + 8), self._word(at + 16), at + 8)
            for at in self._entries(table, _METHOD_BYTES)
        }
        functions = [dealloc, *(method.entry for method in methods.values())]
        return (
            BuiltinType(dealloc, methods)
            if methods and all(map(self._code.starts_piece, functions))
            else None
        )

    def _entries(self, table: int, size: int) -> Iterator[int]:
        for at in range(table, table + _MAX_ENTRIES * size, size):
            if not self._word(at):
                return
            yield at

    def _word(self, address: int) -> int:
        for start, words in self._data.items():
            if start <= address < start + words.nbytes:
                return int(words[(address - start) // 8])
        return 0

    def _text(self, address: int) -> str:
        return self._code.binary.read(address, _MAX_NAME_BYTES).partition(b"\0")[0].decode("latin-1")
