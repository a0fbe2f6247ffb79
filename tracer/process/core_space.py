"""Finds the binaries that a core file's process had loaded, and checks that they are still the same."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress

from ...base.errors import TargetError
from ...base.linux import O_PATH
from ..binary.elf import BadBinary, Binary
from ..binary.files import Descriptor, memory_file
from .core_file import CoreFile
from .root import Root
from .space import PAGE_BYTES, VDSO, AddressSpace, Mapping, Module, load_bias

_AT_ENTRY, _AT_SYSINFO_EHDR = 9, 33
_ELF_HEADER_BYTES = 64
_MAX_VDSO_BYTES = 1 << 20


class CoreSpace(AddressSpace):
    """A core leaves out the code, but for each file's first page. So the code comes from the files."""

    def __init__(self, core: CoreFile, executable: str | None, root: str) -> None:
        """Looks for the files under the folder `root`. `executable` takes the place of the program's own."""
        try:
            super().__init__(Root(Descriptor(os.open(root, O_PATH | os.O_DIRECTORY))))
        except OSError as error:
            raise TargetError(f"Can't open {root}: {error.strerror}.", "Give --root a folder.") from None
        self.files: dict[str, Binary] = {}  # by the path in the core
        self.problems: dict[str, str] = {}  # likewise. Each completes a sentence that begins with the path.
        self.unchecked: list[str] = []
        entry = core.auxiliary.get(_AT_ENTRY, 0)
        self.program = next((each.path for each in core.mappings if each.start <= entry < each.end), "")
        by_path: dict[str, list[Mapping]] = defaultdict(list)
        for mapping in core.mappings:
            by_path[mapping.path].append(mapping)
        for first in (each for each in core.mappings if each.offset == 0):
            given = executable if first.path == self.program else None
            self._add_file(core.stored(first.start, PAGE_BYTES), first, by_path[first.path], given)
        self._add_vdso(core)

    def _add_file(self, page: bytes, first: Mapping, mappings: list[Mapping], given: str | None) -> None:
        if page and not page.startswith(b"\x7fELF"):
            return
        try:
            binary = Binary.open(given) if given else Binary.adopt(self.root.open(first.path), first.path)
        except (OSError, BadBinary) as error:
            if given:
                raise TargetError(f"Can't read {given} as a program.", "Check --executable.") from None
            if page or first.path == self.program:
                is_missing = isinstance(error, FileNotFoundError)
                self.problems[first.path] = "is missing" if is_missing else "can't be read"
            return
        if page and not _matches(binary, page):
            self.problems[first.path] = f"was not the same build as {given or 'the file that is there now'}"
            return
        bias = first.start - (binary.segments[0].address & -PAGE_BYTES)
        if any(
            load_bias(binary, each.start, each.offset) == bias for each in mappings
        ):  # else it is only data
            self.files[first.path] = binary
            self.unchecked += [first.path] * (not page)
            self.add(Module(binary, bias, self.root, listed=True))

    def _add_vdso(self, core: CoreFile) -> None:
        start = core.auxiliary.get(_AT_SYSINFO_EHDR, 0)
        with suppress(BadBinary):
            binary = Binary.adopt(memory_file(core.stored(start, _MAX_VDSO_BYTES)), VDSO)
            if (bias := load_bias(binary, start, 0)) is not None:
                self.add(Module(binary, bias, self.root, listed=True))


def _matches(binary: Binary, page: bytes) -> bool:
    """Whether a file is the one whose first page this is. A tracer's breakpoints may be in the page."""
    own, build_id = os.pread(binary.fd, len(page), 0), bytes.fromhex(binary.build_id or "")
    if build_id and build_id in own:
        return build_id in page  # which stays the same when a file is stripped
    return own[:_ELF_HEADER_BYTES] == page[:_ELF_HEADER_BYTES]
