"""Gives an unwound frame its names, after which it no longer needs the binary."""

from __future__ import annotations

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

from ...tracefile.records import Frame, Owner
from ...tracefile.stdlib import is_standard_extension
from ..binary.debugfile import debug_file, symbol_at
from ..binary.demangle import demangle
from ..binary.dwarf_lines import LineTable, SourceLine
from ..binary.dwarf_sections import Budget
from ..binary.elf import Binary
from ..process.root import Root
from .unwind import NativeFrame

_MAX_CACHED_FRAMES = 16384
_MAX_CACHED_NAME_CHARS = 8192
_MAX_INLINED = 32
# The standard libraries of C++ and Rust are inlined many levels deep, and tell a reader nothing.
_RUNTIME_SOURCE = re.compile(r"/c\+\+/|^/rustc/|/bits/")
# There are two budgets, so that libpython and libc can't use up the time for the user's own lines.
_program_budget, _runtime_budget = Budget(seconds=1.0), Budget(seconds=0.4)
_line_tables: WeakKeyDictionary[Binary, LineTable] = WeakKeyDictionary()
_frames: dict[tuple[Binary, int, Owner, bool], tuple[Frame, ...]] = {}


def describe(frame: NativeFrame, owner: Owner, with_line: bool = True) -> Frame:
    """Returns a native frame with its function, library and, if asked for, its source line."""
    return expand(frame, owner, with_line)[-1]


def expand(frame: NativeFrame, owner: Owner, with_line: bool = True) -> tuple[Frame, ...]:
    """Returns what `describe` does, after a frame for each of the program's functions inlined there."""
    module = frame.module
    if module is None:
        return (Frame("", owner=owner),)  # generated code, or a file that we could not open
    binary, address = module.binary, frame.address
    known = _frames.get((binary, address, owner, with_line))
    if known is None:
        if len(_frames) >= _MAX_CACHED_FRAMES:
            _frames.clear()
        symbol = symbol_at(binary, module.root, address)
        lines = _line_table(binary, module.root, owner).at(address) if with_line else []
        *inner, own = lines or [SourceLine(None, None, None)]
        where = Frame(
            "",
            library=binary.name,
            build_id=binary.build_id,
            offset=address,
            owner=owner,
            standard=is_standard_extension(binary.path),
        )
        name = demangle(symbol.name) if symbol else ""
        known = (
            *(
                replace(where, function=demangle(function), file=file, line=line, inlined=True)
                for function, file, line in inner[-_MAX_INLINED:]
                if owner is Owner.PROGRAM and function and file and not _RUNTIME_SOURCE.search(file)
            ),
            replace(where, function=name, file=own.file, line=own.line, cleanup=frame.cleanup),
        )
        if sum(len(each.function) + len(each.file or "") for each in known) <= _MAX_CACHED_NAME_CHARS:
            _frames[binary, address, owner, with_line] = known
    return known


def _line_table(binary: Binary, root: Root, owner: Owner) -> LineTable:
    if binary not in _line_tables:
        source = binary if binary.section(".debug_line") else debug_file(binary, root) or binary
        budget = _program_budget if owner is Owner.PROGRAM else _runtime_budget
        _line_tables[binary] = LineTable(source.headers, budget)
    return _line_tables[binary]
