"""Which binary lay at which address of a process, and when. It keeps working after the process has died."""

from __future__ import annotations

import ctypes
import mmap
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ...base.errors import TargetError
from ..binary.elf import BadBinary, Binary
from ..binary.statics import name_data
from .mapped_files import Mapping, ProcessFiles, Root

VDSO = "[vdso]"
_PAGE = mmap.PAGESIZE
_FOREVER = 1 << 64
_MAX_PAST = 256


@dataclass(eq=False, slots=True)
class Module:
    """A binary as loaded: its address A lies at A + bias."""

    binary: Binary
    bias: int
    root: Root = field(repr=False)  # where its debug files are
    since: int = 0
    listed: bool = False  # found in /proc, so it was there for some time before `since`
    until: int = _FOREVER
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
    """Empty until `refresh` or `add_mapping` fills it."""

    def __init__(self, pid: int, root: Root | None = None) -> None:
        self.pid = pid
        self._files = ProcessFiles(pid, root)
        self._present: list[Module] = []
        self._past: deque[Module] = deque(maxlen=_MAX_PAST)
        self._listed: dict[Mapping, Module | None] = {}
        self._index: tuple[list[int], list[tuple[int, Module]]] | None = None

    @property
    def modules(self) -> list[Module]:
        """Those that are loaded now, by address."""
        return sorted(self._present, key=lambda module: module.start)

    def refresh(self, time: int = 0) -> None:
        """Reads /proc. A process that is gone keeps the modules that it had."""
        self._files.look_again()
        mappings, whole = self._files.code_mappings()
        listed = {}
        for mapping in mappings:
            module = self._listed.get(mapping)
            listed[mapping] = module if module and module.until == _FOREVER else self._list(time, mapping)
        if whole:
            self._listed = listed
            seen = set(listed.values())
            unopened = [mapping.start for mapping, module in listed.items() if module is None]
            for module in self.modules:
                there = module in seen or any(module.start - _PAGE < at < module.end for at in unopened)
                if not there and module.since < time:
                    self._retire(module, time)

    def _list(self, time: int, mapping: Mapping) -> Module | None:
        with suppress(OSError, BadBinary):
            if mapping.path == VDSO:
                binary = _vdso()
            else:
                binary = Binary.adopt(self._files.open_mapping(mapping), mapping.path)
            bias = _bias(binary, mapping.start, mapping.offset)
            if bias is not None:
                return self._add(Module(binary, bias, self._files.root, time, listed=True))
        return None

    def add_mapping(self, time: int, address: int, length: int, offset: int, path: str) -> Module | None:
        """Notes an executable mmap. `path` is only a hint. A module already known is returned again."""
        self._files.look_again()
        fitting: list[tuple[Binary, int]] = []
        for binary in self._candidates(address, length, path):
            bias = _bias(binary, address, offset, length)
            if bias is not None:
                fitting.append((binary, bias))
        if not fitting:
            return None
        # Under one name, the mapped file is right: the other was put in its place since. Under two,
        # the hint is: that library was unloaded, and another of the same shape took its address.
        binary, bias = fitting[-1] if fitting[-1][0].path == fitting[0][0].path else fitting[0]
        return self._add(Module(binary, bias, self._files.root, time))

    def _candidates(self, address: int, length: int, path: str) -> Iterator[Binary]:
        """The file that has this path now, then the one that is mapped at this address now."""
        files = self._files
        hinted = None
        with suppress(OSError, BadBinary):
            yield (hinted := self._adopt(files.root.open(path)))
        with suppress(OSError, BadBinary):
            yield self._adopt(files.open_mapped(address, address + _page_up(length)))
            return
        # The loader maps a library's whole extent first, and its later segments over that.
        for segment in hinted.segments[:1] if hinted else ():
            with suppress(OSError, BadBinary):
                size = _page_up(segment.address % _PAGE + segment.file_size)
                yield self._adopt(files.open_mapped(address, address + size))
                return
        with suppress(OSError, TargetError):
            for mapping in files.code_mappings()[0]:
                if mapping.start == address:
                    yield Binary.adopt(files.open_mapping(mapping), mapping.path)

    def _adopt(self, fd: int) -> Binary:
        return Binary.adopt(fd, self._files.root.path_of(fd))

    def _add(self, new: Module) -> Module:
        """Mappings may be reported late, after /proc has shown what came after them."""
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

    def fork(self, child_pid: int) -> AddressSpace:
        child = AddressSpace(child_pid, self._files.root)
        child._present = [copy(module) for module in self._present]
        return child

    def after_exec(self, pid: int) -> AddressSpace:
        """An empty space for the next program, which knows its root even if that is already dead."""
        return AddressSpace(pid, self._files.root)

    def module_at(self, address: int, time: int | None = None) -> Module | None:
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
        """A name for data that belongs to a binary. None for the heap and for stacks."""
        module = self.module_at(address, time)
        return name_data(module.binary, module.root, int(address) - module.bias) if module else None

    def static_ranges(self) -> NDArray[np.uint64]:
        """Sorted rows of (start, end) that hold all writable static data.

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
        """A descriptor, for the caller to close, of a regular file in the process's root. Raises OSError."""
        return self._files.root.open(path)

    def forget_process(self) -> None:
        """Frees the descriptors that are of use only while the program runs."""
        self._files.forget_process()

    def close(self) -> None:
        """Lets go of the binaries. Each is closed once no other process or cached frame needs it."""
        self._present.clear()
        self._past.clear()
        self._listed.clear()
        self._index = None

    def __enter__(self) -> AddressSpace:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _page_up(size: int) -> int:
    return (size + _PAGE - 1) & -_PAGE


def _bias(binary: Binary, address: int, offset: int, length: int | None = None) -> int | None:
    """The bias, if this maps the binary's code. With `length`, only if a loader would map it just so."""
    for segment in binary.segments:
        first_page = segment.offset & -_PAGE
        if not segment.executable or not first_page <= offset < segment.offset + segment.file_size:
            continue
        bias = address - (segment.address + offset - segment.offset)
        end = max(s.address + s.size for s in binary.segments)
        ends = [segment.address + segment.file_size, *([end] if segment is binary.segments[0] else [])]
        exact = length is None or (
            offset == first_page and _page_up(address + length) in [_page_up(bias + at) for at in ends]
        )
        placed = (
            bias + min(s.address for s in binary.segments) >= 0 and bias + end < 1 << 63 and bias % _PAGE == 0
        )
        if exact and placed and (binary.image.relocatable or bias == 0):
            return bias
    return None


@cache
def _vdso() -> Binary:
    """Our own, which the kernel gives to every 64-bit process alike."""
    for mapping in ProcessFiles(int(os.readlink("/proc/self"))).code_mappings()[0]:  # noqa: PTH115
        if mapping.path == VDSO:
            fd = os.memfd_create("vdso")
            os.write(fd, ctypes.string_at(mapping.start, mapping.end - mapping.start))
            return Binary.adopt(fd, VDSO)
    raise BadBinary("This process has no vDSO.")
