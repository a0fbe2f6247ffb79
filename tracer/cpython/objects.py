"""Reads Python objects out of a process's memory.

The memory may change while it is read, and may be hostile. So every size is bounded, and whatever makes no
sense raises Unreadable.
"""

from __future__ import annotations

import struct

from ..process.memory import Memory, Unreadable
from .frames import Code
from .layout import ABSENT, Layout

MAX_STRING_CHARS = 1024
MAX_TABLE_BYTES = 1 << 18
MAX_ITEMS = 1 << 16  # of a container, unless the caller asks for more
LOWEST_ADDRESS, HIGHEST_ADDRESS = 1 << 16, 1 << 56
REMOVED_HASH = (1 << 64) - 1  # marks the place of a set's former member
_MAX_BASES = 8
_COST_OF_READ_BYTES = 32  # what each read counts for, besides its size

_INLINE_VALUES, _MANAGED_DICT = 1 << 2, 1 << 4  # in tp_flags
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def word(raw: bytes, offset: int) -> int:
    return int.from_bytes(raw[offset : offset + 8], "little")


def int32(raw: bytes, offset: int) -> int:
    return int.from_bytes(raw[offset : offset + 4], "little", signed=True)


def words(raw: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(raw) // 8}Q", raw)


class LimitedMemory(Memory):
    """Memory that becomes unreadable after so many bytes, since bounded walks within others multiply."""

    def __init__(self, memory: Memory, read_limit: int) -> None:
        self.whole = memory  # without the limit
        self._left = read_limit

    def renew(self, memory: Memory, read_limit: int) -> None:
        """Reads on from the same process's memory, opened anew, and with a fresh limit."""
        self.whole, self._left = memory, read_limit

    def allow(self, size: int) -> None:
        """Raises the limit by so many bytes."""
        self._left += size

    @property
    def is_exhausted(self) -> bool:
        return self._left < 0

    def read_upto(self, address: int, size: int) -> bytes:
        self._left -= size + _COST_OF_READ_BYTES
        return self.whole.read_upto(address, size) if self._left >= 0 else b""


class Objects:
    """Reads objects for one snapshot only: it remembers them by address, and addresses get reused."""

    def __init__(self, memory: Memory, layout: Layout) -> None:
        self.memory = memory
        self.layout = layout
        self._type_names: dict[int, str] = {}
        self._names_with_bases: dict[int, list[str]] = {}
        self._codes: dict[int, Code | None] = {}
        self._keys: dict[tuple[int, str], bool] = {}  # whether the object at an address is that string

    def type_name(self, address: int) -> str:
        """Returns the tp_name of the object at an address. If there is none, the result is "" or garbage."""
        return self._name_of_type(self._type(address))

    def type_names(self, address: int) -> list[str]:
        """Returns the tp_name of the object there, and those of its type's bases."""
        return self.names_of_type(self._type(address))

    def names_of_type(self, kind: int) -> list[str]:
        """Returns the tp_name of the type at an address, and those of its bases."""
        if kind not in self._names_with_bases:
            names = self._names_with_bases[kind] = []
            base = kind
            while len(names) < _MAX_BASES and (name := self._name_of_type(base)):
                names.append(name)
                base = word(self.memory.read_upto(base + self.layout.type_base, 8), 0)
        return self._names_with_bases[kind]

    def _type(self, address: int) -> int:
        return word(self.memory.read_upto(address + self.layout.object_type, 8), 0)

    def _name_of_type(self, address: int) -> str:
        if address not in self._type_names:
            name = word(self.memory.read_upto(address + self.layout.type_name, 8), 0)
            self._type_names[address] = self.c_string(name)
        return self._type_names[address]

    def c_string(self, address: int) -> str:
        return self.memory.read_upto(address, 64).partition(b"\0")[0].decode(errors="replace")

    def _expect(self, address: int, type_name: str) -> None:
        if type_name not in self.type_names(address):
            raise Unreadable(f"There is no {type_name} at {address:#x}.")

    def string(self, address: int) -> str:
        layout = self.layout
        self._expect(address, "str")
        head = self.memory.read(address, layout.str_state + 4)
        state = int32(head, layout.str_state) >> layout.str_kind_shift
        width, compact, ascii_only = state & 7, state & 8, state & 16
        if width not in _ENCODINGS:
            raise Unreadable(f"The str at {address:#x} has no characters yet.")
        data = address + (layout.str_ascii_data if compact and ascii_only else layout.str_compact_data)
        if not compact:  # a subclass's instance has a pointer there
            data = self.memory.u64(data)
        length = min(word(head, layout.str_length), MAX_STRING_CHARS)
        return self.memory.read(data, length * width).decode(_ENCODINGS[width], errors="replace")

    def data(self, address: int) -> bytes:
        """Returns the contents of a bytes object."""
        self._expect(address, "bytes")
        size = min(self.memory.u64(address + self.layout.var_size), MAX_TABLE_BYTES)
        return self.memory.read(address + self.layout.bytes_data, size)

    def unsigned(self, address: int) -> int:
        """Returns the magnitude of an int, as far as 90 bits."""
        self._expect(address, "int")
        size = self.memory.u64(address + self.layout.var_size)
        # From 3.12, which also brought frame owners, the count shares its word with three flags.
        count = min(size if self.layout.frame_owner == ABSENT else size >> 3, 3)
        digits = struct.unpack(f"<{count}I", self.memory.read(address + self.layout.int_digits, 4 * count))
        return sum(digit << 30 * place for place, digit in enumerate(digits))

    def code(self, address: int) -> Code | None:
        if address not in self._codes:
            layout = self.layout
            try:
                self._expect(address, "code")
                raw = self.memory.read(address, layout.code_line_table + 8)
                self._codes[address] = Code(
                    name=self.string(word(raw, layout.code_qualname)),
                    file=self.string(word(raw, layout.code_file)),
                    first_line=int32(raw, layout.code_first_line),
                    line_table=self.data(word(raw, layout.code_line_table)),
                )
            except Unreadable:
                self._codes[address] = None
        return self._codes[address]

    def items(self, address: int, limit: int = MAX_ITEMS) -> list[tuple[int, int]]:
        """Returns the addresses of a dict's keys and values."""
        self._expect(address, "dict")
        keys = self.memory.u64(address + self.layout.dict_keys)
        return self._entries(keys, self.memory.u64(address + self.layout.dict_values), limit)

    def _entries(self, keys: int, values: int, limit: int = MAX_ITEMS) -> list[tuple[int, int]]:
        """Returns the pairs in a dict's table. `values` is not 0 where instances share their keys."""
        layout = self.layout
        head = self.memory.read(keys, layout.keys_indices)
        count = min(word(head, layout.keys_count), limit)
        if layout.keys_size != ABSENT:
            slots = word(head, layout.keys_size)
            index_size, step = slots * (1 if slots <= 0xFF else 2 if slots <= 0xFFFF else 4), 3
        else:
            index_size, step = 1 << head[layout.keys_log2_index_bytes], 2 if head[layout.keys_kind] else 3
        table = words(self.memory.read(keys + layout.keys_indices + index_size, count * step * 8))
        found = table[step - 1 :: step]
        if values:
            found = words(self.memory.read(values + layout.values_items, count * 8))
        return [pair for pair in zip(table[step - 2 :: step], found, strict=True) if all(pair)]

    def look_up(self, items: list[tuple[int, int]], name: str) -> int:
        """Returns the address of the value whose key is this ASCII string."""
        for key, value in items:
            if (key, name) not in self._keys:
                wanted = name.encode() + b"\0"
                likely = self.memory.read_upto(key + self.layout.str_ascii_data, len(wanted)) == wanted
                self._keys[key, name] = likely and self.type_name(key) == "str" and self.string(key) == name
            if self._keys[key, name]:
                return value
        raise Unreadable(f"There is no {name}.")

    def attributes(self, address: int) -> list[tuple[int, int]]:
        """Returns the items of an instance's __dict__, which from 3.11 need not exist as an object."""
        layout, u64 = self.layout, self.memory.u64
        kind = self._type(address)
        if layout.type_dict_offset != ABSENT:
            return self.items(u64(address + u64(kind + layout.type_dict_offset)))
        flags = u64(kind + layout.type_flags)
        if not flags & _MANAGED_DICT:
            return []
        pointer = u64(address - layout.object_dict_before)
        if pointer and not pointer & 1:
            return self.items(pointer)
        if layout.object_values_before != ABSENT:
            values = u64(address - layout.object_values_before)
        elif layout.object_inline_values != ABSENT:
            # They follow the instance's slots, if it has any: tp_basicsize comes after tp_name.
            values = address + u64(kind + layout.type_name + 8) if flags & _INLINE_VALUES else 0
        else:
            values = pointer and pointer + 1
        return self._entries(u64(kind + layout.type_cached_keys), values) if values else []
