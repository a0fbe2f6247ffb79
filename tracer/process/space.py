"""Which binary lay at which address of a process, and when. It keeps working after the process has died."""

from __future__ import annotations

import mmap
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..binary.elf import Binary
from ..binary.statics import name_data
from .root import Root

VDSO = "[vdso]"
PAGE_BYTES = mmap.PAGESIZE
FOREVER = 1 << 64
_MAX_UNLOADED_MODULES = 256
_Space = TypeVar("_Space", bound="AddressSpace")


class Mapping(NamedTuple):
    """A range of addresses that shows a file from `offset` on."""

    start: int
    end: int
    offset: int
    inode: int
    path: str


@dataclass(eq=False, slots=True)
class Module:
    """A binary as loaded: its address A lies at A + bias."""

    binary: Binary
    bias: int
    root: Root = field(repr=False)  # where its debug files are
    since: int = 0
    listed: bool = False  # found in /proc, so it was there for some time before `since`
    until: int = FOREVER
    # One for each segment. Other things get mapped between them: on arm64, the vDSO within the loader.
    spans: list[range] = field(init=False, repr=False)
    start: int = field(init=False)
    end: int = field(init=False)

    def __post_init__(self) -> None:
        bias = self.bias
        self.spans = [range(bias + s.address, bias + s.address + s.size) for s in self.binary.segments]
        self.start = min(span.start for span in self.spans)
        self.end = max(span.stop for span in self.spans)

    def overlaps(self, other: Module) -> bool:
        return (
            self.start < other.end
            and other.start < self.end
            and any(a.start < b.stop and b.start < a.stop for a in self.spans for b in other.spans)
        )


class AddressSpace:
    """The modules of one process, now and in the past. It is empty until `add` fills it."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self._present: list[Module] = []
        self._past: deque[Module] = deque(maxlen=_MAX_UNLOADED_MODULES)
        self._index: tuple[list[int], list[tuple[int, Module]]] | None = None

    @property
    def modules(self) -> list[Module]:
        """The modules that are loaded now, by address."""
        return sorted(self._present, key=lambda module: module.start)

    def add(self, new: Module) -> Module:
        """Adds a module, and retires those that it replaces. Returns the known one if there is one.

        A mapping may be reported late, after /proc has shown what came after it.
        """
        rivals = [module for module in self._present if module.overlaps(new)]
        for module in rivals:
            if module.binary is new.binary and module.bias == new.bias:
                if new.since < module.since and not new.listed:
                    module.since, module.listed = new.since, False
                return module
        later = [module.since for module in rivals if module.since > new.since]
        if later:
            new.until = min(later)
            self._past.append(new)
            return new
        for module in rivals:
            self._retire(module, new.since)
        self._present.append(new)
        self._index = None
        return new

    def _retire(self, module: Module, time: int) -> None:
        module.until = time
        self._present.remove(module)
        self._past.append(module)
        self._index = None

    def module_at(self, address: int, time: int | None = None) -> Module | None:
        """Returns the module that lay at an address at that time, or by default lies there now."""
        if self._index is None:
            spans = [(span, module) for module in self._present for span in module.spans]
            spans.sort(key=lambda pair: pair[0].start)
            self._index = [span.start for span, _ in spans], [(span.stop, module) for span, module in spans]
        starts, rows = self._index
        row = bisect_right(starts, address) - 1
        module = rows[row][1] if row >= 0 and address < rows[row][0] else None
        if time is None or (module and module.since <= time):
            return module
        known = [
            m for m in self._past if time < m.until and any(s.start <= address < s.stop for s in m.spans)
        ]
        if loaded := [m for m in known if m.since <= time]:
            return max(loaded, key=lambda m: m.since)
        first = min([*known, module] if module else known, key=lambda m: m.since, default=None)
        return first if first and first.listed else None

    def name_static(self, address: int, time: int | None = None) -> str | None:
        """Returns a name for data that belongs to a binary, or None for the heap and for stacks."""
        module = self.module_at(address, time)
        return name_data(module.binary, module.root, int(address) - module.bias) if module else None

    def static_ranges(self) -> NDArray[np.uint64]:
        """Returns sorted rows of (start, end) that hold all writable static data.

        An address is in one if `ranges.ravel().searchsorted(address, "right")` is odd.
        """
        rows = sorted(
            (span.start, span.stop)
            for module in self._present
            for span, segment in zip(module.spans, module.binary.segments, strict=True)
            if segment.writable
        )
        return np.array(rows, np.uint64).reshape(-1, 2)

    def open(self, path: str) -> int:
        """Opens a regular file in the process's root, or raises OSError. The caller closes it."""
        return self.root.open(path)

    def paths_if_32_bit(self) -> list[str]:
        """Returns the paths of the mapped files if the program is a 32-bit one, which gives no modules."""
        return []

    def close(self) -> None:
        """Lets go of the binaries. Each is closed once no other process or cached frame needs it."""
        self._present.clear()
        self._past.clear()
        self._index = None

    def __enter__(self: _Space) -> _Space:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def round_up_to_page(size: int) -> int:
    return (size + PAGE_BYTES - 1) & -PAGE_BYTES


def load_bias(binary: Binary, address: int, offset: int, length: int | None = None) -> int | None:
    """Returns the bias that a mapping of the binary's code implies, or None if it maps no such code.

    With `length`, the mapping must be exactly one that a loader would make.
    """
    for segment in binary.segments:
        first_page = segment.offset & -PAGE_BYTES
        if not segment.executable or not first_page <= offset < segment.offset + segment.file_size:
            continue
        bias = address - (segment.address + offset - segment.offset)
        end = max(s.address + s.size for s in binary.segments)
        ends = [segment.address + segment.file_size, *([end] if segment is binary.segments[0] else [])]
        exact = length is None or (
            offset == first_page
            and round_up_to_page(address + length) in [round_up_to_page(bias + at) for at in ends]
        )
        placed = (
            bias + min(s.address for s in binary.segments) >= 0
            and bias + end < 1 << 63
            and bias % PAGE_BYTES == 0
        )
        if exact and placed and (binary.headers.relocatable or bias == 0):
            return bias
    return None
