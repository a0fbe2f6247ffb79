"""The bytes of a file's DWARF sections, and the limit on what reading them may cost."""

from __future__ import annotations

import io
import struct
import weakref
import zlib
from time import monotonic, thread_time

from ...base.compression import zstd
from .files import MAX_NAME_BYTES, BadBinary
from .headers import SHT_NOBITS, ElfHeaders, Section

_SHF_COMPRESSED = 0x800
_ZLIB, _ZSTD = 1, 2


class OverBudget(BadBinary):
    """Source lines have had their share of time for now."""


class Budget:
    """Limits the cost of source lines: they get a burst of CPU time, then a twentieth of all time."""

    def __init__(self, seconds: float = 1.0, memory: int = 24 << 20) -> None:
        self.memory = memory  # left for decompressed sections
        self._burst = self._left = seconds
        self._filled = monotonic()
        self._charged = 0.0

    def begin(self) -> None:
        """Starts to count CPU time, and adds what has been earned since the last call."""
        now = monotonic()
        self._left = min(self._burst, self._left + (now - self._filled) / 20)
        self._filled, self._charged = now, thread_time()

    def charge(self) -> None:
        """Takes off the time since `begin` or the last charge, and raises once none is left."""
        now = thread_time()
        self._left -= now - self._charged
        self._charged = now
        if self._left <= 0:
            raise OverBudget("Reading DWARF takes too long.")

    def release(self, size: int) -> None:
        self.memory += size


class DwarfSections:
    """Reads one file's DWARF sections, by their names without ".debug_", compressed or not."""

    def __init__(self, headers: ElfHeaders, budget: Budget) -> None:
        self.budget = budget
        self._file = headers.file
        self._sections = {
            section.name.removeprefix(".debug_"): section
            for section in headers.sections
            if section.name.startswith(".debug_") and section.type != SHT_NOBITS
        }
        self._inflated: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._sections

    def read(self, name: str, offset: int, size: int) -> bytes:
        section = self._sections.get(name)
        if section is None or offset < 0:
            return b""
        if not section.flags & _SHF_COMPRESSED:
            return self._file.read(section.offset + offset, min(size, section.size - offset))
        if name not in self._inflated:
            self._inflated[name] = self._inflate(section)
        return self._inflated[name][offset : offset + size]

    def number(self, name: str, offset: int, size: int) -> int:
        return int.from_bytes(self.read(name, offset, size), "little")

    def string(self, name: str, offset: int) -> str:
        return self.read(name, offset, MAX_NAME_BYTES // 4).partition(b"\0")[0].decode(errors="replace")

    def _inflate(self, section: Section) -> bytes:
        method, size = struct.unpack("<I4xQ8x", self._file.read(section.offset, 24).ljust(24, b"\0"))
        if not 0 < size <= self.budget.memory or section.size > size + 1024 or method not in (_ZLIB, _ZSTD):
            return b""
        packed = self._file.read(section.offset + 24, section.size - 24)
        data = _from_zlib(packed, size) if method == _ZLIB else _from_zstd(packed, size)
        self.budget.memory -= len(data)
        weakref.finalize(self, self.budget.release, len(data))
        return data


def _from_zlib(packed: bytes, size: int) -> bytes:
    try:
        return zlib.decompressobj().decompress(packed, size)
    except zlib.error:
        return b""


def _from_zstd(packed: bytes, size: int) -> bytes:
    try:
        return zstd.ZstdFile(io.BytesIO(packed)).read(size)
    except (zstd.ZstdError, EOFError):
        return b""
