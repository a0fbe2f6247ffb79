"""Offsets in the running kernel's structs, from its BTF, so that the probes need no kernel headers."""

from __future__ import annotations

import struct
from pathlib import Path

VMLINUX = Path("/sys/kernel/btf/vmlinux")

_STRUCT, _UNION = 4, 5
# The bytes that follow a type's 12, by its kind: so many, and so many more for each of its members.
_TAILS = {1: (4, 0), 3: (12, 0), 4: (0, 12), 5: (0, 12), 6: (0, 8), 13: (0, 8), 14: (4, 0), 15: (0, 12)}
_TAILS |= {17: (4, 0), 19: (0, 12)}


class Btf:
    """Reads only as far as it must: the structs that we need come early among some 100,000 types."""

    def __init__(self) -> None:
        self._data = VMLINUX.read_bytes()
        header, types, types_size, strings = struct.unpack_from("=4xIIII", self._data)
        self._strings = header + strings
        self._next, self._end = header + types, header + types + types_size
        self._positions = [0]  # by type id
        self._structs: dict[bytes, int] = {}

    def offset(self, path: str) -> int:
        """Of "struct.member.member". Raises KeyError."""
        name, *members = path.encode().split(b".")
        while name not in self._structs:
            self._read_type(path)
        type_id, total = self._structs[name], 0
        for member in members:
            found = self._member(type_id, member)
            if found is None:
                raise KeyError(path)
            type_id, total = found[0], total + found[1]
        return total

    def _member(self, type_id: int, wanted: bytes) -> tuple[int, int] | None:
        while type_id >= len(self._positions):
            self._read_type(wanted.decode())
        position = self._positions[type_id]
        (info,) = struct.unpack_from("=I", self._data, position + 4)
        if info >> 24 & 31 not in (_STRUCT, _UNION):
            return None
        for i in range(info & 0xFFFF):
            name, member_type, bits = struct.unpack_from("=III", self._data, position + 12 + 12 * i)
            offset = (bits & 0xFFFFFF) // 8
            if self._name(name) == wanted:
                return member_type, offset
            if not name and (inner := self._member(member_type, wanted)):
                return inner[0], offset + inner[1]
        return None

    def _read_type(self, wanted: str) -> None:
        if self._next >= self._end:
            raise KeyError(wanted)
        name, info = struct.unpack_from("=II", self._data, self._next)
        kind = info >> 24 & 31
        if kind == _STRUCT:
            self._structs.setdefault(self._name(name), len(self._positions))
        self._positions.append(self._next)
        fixed, each = _TAILS.get(kind, (0, 0))
        self._next += 12 + fixed + each * (info & 0xFFFF)

    def _name(self, offset: int) -> bytes:
        start = self._strings + offset
        return self._data[start : self._data.index(0, start)]
