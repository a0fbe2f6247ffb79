"""Reads offsets in the running kernel's structs, so that the probes need no kernel headers.

BTF is the kernel's description of its own types.
"""

from __future__ import annotations

import functools
import struct
import threading
from pathlib import Path

VMLINUX = Path("/sys/kernel/btf/vmlinux")

_STRUCT, _UNION, _FUNCTION, _SECTION = 4, 5, 12, 15
# A type takes three 32-bit words. By its kind, a fixed number of words follows, or some for each member.
_EXTRA_WORDS = {1: 1, 3: 3, 14: 1, 17: 1}
_WORDS_PER_MEMBER = {4: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}


class Btf:
    """Looks up types in the BTF of the running kernel."""

    def __init__(self) -> None:
        self._data = VMLINUX.read_bytes()
        header, types, size, strings = struct.unpack_from("=4xIIII", self._data)
        self._strings = header + strings
        words = self._words = memoryview(self._data)[header + types :][:size].cast("I")
        positions = self._positions = [0]  # where each type's words start, by its id
        structs: dict[int, int] = {}
        self._structs = structs  # type ids, by the offset of their name
        # Over 100,000 types, on the way to the first event: keep this loop tight.
        fixed = [3 + _EXTRA_WORDS.get(kind & 31, 0) for kind in range(256)]
        each = [_WORDS_PER_MEMBER.get(kind & 31, 0) for kind in range(256)]
        position, end = 0, len(words)
        while position < end:
            info = words[position + 1]
            kind = info >> 24
            if kind & 31 == _STRUCT:
                structs.setdefault(words[position], len(positions))
            positions.append(position)
            position += fixed[kind] + each[kind] * (info & 0xFFFF)

    def offset(self, path: str) -> int:
        """Returns the offset in bytes of "struct.member.member". Raises KeyError if there is none."""
        name, *members = path.encode().split(b".")
        type_id = self._structs.get(self._name_offset(name))
        total = 0
        for member in members:
            found = self._member(type_id, member) if type_id else None
            if found is None:
                raise KeyError(path)
            type_id, total = found[0], total + found[1]
        return total

    def function(self, name: str) -> int:
        """Returns the type id of a kernel function, or 0."""
        offset, words = self._name_offset(name.encode()), self._words
        named = (id for id, position in enumerate(self._positions) if id and words[position] == offset)
        return next((id for id in named if words[self._positions[id] + 1] >> 24 & 31 == _FUNCTION), 0)

    def cpu_variables(self) -> dict[str, int]:
        """Returns the offset of each variable that every CPU has a copy of, by its name."""
        name, words, found = self._name_offset(b".data..percpu"), self._words, {}
        sections = (
            p for p in reversed(self._positions) if words[p] == name and words[p + 1] >> 24 == _SECTION
        )
        if position := next(sections, 0):
            for at in range(position + 3, position + 3 + 3 * (words[position + 1] & 0xFFFF), 3):
                start = self._strings + words[self._positions[words[at]]]
                found[self._data[start : self._data.index(0, start)].decode()] = words[at + 1]
        return found

    def _name_offset(self, name: bytes) -> int:
        return int(self._data.find(b"\0%s\0" % name, self._strings) + 1 - self._strings)

    def _member(self, type_id: int, wanted: bytes) -> tuple[int, int] | None:
        """Returns a member's type id and offset, looking into nameless structs and unions too."""
        position = self._positions[type_id]
        info = self._words[position + 1]
        if info >> 24 & 31 not in (_STRUCT, _UNION):
            return None
        for at in range(position + 3, position + 3 + 3 * (info & 0xFFFF), 3):
            name, member_type, bits = self._words[at : at + 3]
            offset = (bits & 0xFFFFFF) // 8
            if self._data.startswith(wanted + b"\0", self._strings + name):
                return member_type, offset
            if not name and (inner := self._member(member_type, wanted)):
                return inner[0], offset + inner[1]
        return None


_read = functools.cache(Btf)
_reading = threading.Lock()
forget_kernel_types = _read.cache_clear


def kernel_types() -> Btf:
    """Returns the running kernel's types. They are read once for all threads, and kept until forgotten."""
    with _reading:
        return _read()
