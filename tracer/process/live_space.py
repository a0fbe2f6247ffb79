"""Keeps the AddressSpace of a running process up to date, from /proc and from reports of its mmap calls."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cache

from ...base.errors import TargetError
from ..binary.elf import BadBinary, Binary
from ..binary.files import memory_file
from .mapped_files import ProcessFiles
from .root import Root
from .space import FOREVER, PAGE_BYTES, VDSO, AddressSpace, Mapping, Module, load_bias, round_up_to_page


class LiveAddressSpace(AddressSpace):
    """The modules of a running process, once `refresh` or `add_mapping` has found them.

    It keeps working after the process has died.
    """

    def __init__(self, pid: int, root: Root | None = None) -> None:
        self.pid = pid
        self._files = ProcessFiles(pid, root)
        self._listed: dict[Mapping, Module | None] = {}
        super().__init__(self._files.root)

    def _look_again(self) -> None:
        self._files.look_again()
        self.root = self._files.root

    def refresh(self, time: int = 0) -> None:
        """Reads the mappings from /proc. A process that is gone keeps the modules that it had."""
        self._look_again()
        mappings, whole = self._files.code_mappings()
        listed = {}
        for mapping in sorted(mappings, key=lambda mapping: mapping.offset):  # for _is_second_mapping
            module = self._listed.get(mapping)
            listed[mapping] = module if module and module.until == FOREVER else self._list(time, mapping)
        if whole:
            self._listed = listed
            seen = set(listed.values())
            unopened = [mapping.start for mapping, module in listed.items() if module is None]
            for module in self.modules:
                there = module in seen or any(module.start - PAGE_BYTES < at < module.end for at in unopened)
                if not there and module.since < time:
                    self._retire(module, time)

    def _list(self, time: int, mapping: Mapping) -> Module | None:
        with suppress(OSError, BadBinary):
            if mapping.path == VDSO:
                binary = _vdso()
            else:
                binary = Binary.adopt(self._files.open_mapping(mapping), mapping.path)
            bias = load_bias(binary, mapping.start, mapping.offset)
            if bias is not None and not self._is_second_mapping(binary, bias, mapping.offset):
                return self.add(Module(binary, bias, self.root, time, listed=True))
        return None

    def add_mapping(self, time: int, address: int, length: int, offset: int, path: str) -> Module | None:
        """Notes an executable mmap. `path` is only a hint. A module already known is returned again."""
        self._look_again()
        fitting: list[tuple[Binary, int]] = []
        for binary in self._candidates(address, length, path):
            bias = load_bias(binary, address, offset, length)
            if bias is not None and not self._is_second_mapping(binary, bias, offset):
                fitting.append((binary, bias))
        if not fitting:
            return None
        # Under one name, the mapped file is right: the other was put in its place since. Under two,
        # the hint is: that library was unloaded, and another of the same shape took its address.
        binary, bias = fitting[-1] if fitting[-1][0].path == fitting[0][0].path else fitting[0]
        return self.add(Module(binary, bias, self.root, time))

    def _is_second_mapping(self, binary: Binary, bias: int, offset: int) -> bool:
        """Returns whether a mapping is a second one of a piece of a loaded binary, as libffi makes.

        Taken for a module, it would cover its neighbours.
        """
        biases = {module.bias for module in self._present if module.binary is binary}
        starts = {segment.offset & -PAGE_BYTES for segment in binary.segments}
        return bool(biases) and bias not in biases and offset not in starts

    def _candidates(self, address: int, length: int, path: str) -> Iterator[Binary]:
        """Yields the file that has this path now, then the one that is mapped at this address now."""
        files = self._files
        hinted = None
        with suppress(OSError, BadBinary):
            yield (hinted := self._adopt(files.root.open(path)))
        with suppress(OSError, BadBinary):
            yield self._adopt(files.open_mapped(address, address + round_up_to_page(length)))
            return
        # The loader maps a library's whole extent first, and its later segments over that.
        for segment in hinted.segments[:1] if hinted else ():
            with suppress(OSError, BadBinary):
                size = round_up_to_page(segment.address % PAGE_BYTES + segment.file_size)
                yield self._adopt(files.open_mapped(address, address + size))
                return
        with suppress(OSError, TargetError):
            for mapping in files.code_mappings()[0]:
                if mapping.start == address:
                    yield Binary.adopt(files.open_mapping(mapping), mapping.path)

    def _adopt(self, fd: int) -> Binary:
        return Binary.adopt(fd, self.root.path_of(fd))

    def fork(self, child_pid: int) -> LiveAddressSpace:
        """Returns the space of a forked child, which starts with the same modules."""
        child = LiveAddressSpace(child_pid, self.root)
        child._present = [copy(module) for module in self._present]
        return child

    def after_exec(self, pid: int) -> LiveAddressSpace:
        """Returns an empty space for the next program, which knows its root even if it has ended."""
        return LiveAddressSpace(pid, self.root)

    def forget_process(self) -> None:
        """Frees the descriptors that are of use only while the program runs."""
        self._files.forget_process()

    def paths_if_32_bit(self) -> list[str]:
        return self._files.paths_if_32_bit()

    def close(self) -> None:
        super().close()
        self._listed.clear()


@cache
def _vdso() -> Binary:
    """Returns gilscope's own vDSO. The kernel gives the same one to every 64-bit process."""
    for mapping in ProcessFiles(int(os.readlink("/proc/self"))).code_mappings()[0]:  # noqa: PTH115
        if mapping.path == VDSO:
            code = ctypes.string_at(mapping.start, mapping.end - mapping.start)
            return Binary.adopt(memory_file(code), VDSO)
    raise BadBinary("This process has no vDSO.")
