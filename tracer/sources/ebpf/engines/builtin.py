"""Loads the object that was compiled with the package through bpf(2), and so needs no library."""

from __future__ import annotations

import ctypes
import io
import os
import struct
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ... import abi
from ...sizes import RINGS
from .. import syscalls
from ..btf import kernel_types
from .base import EXECS_BYTES, MAPS, OBJECT, PROGRAMS, LoadedProbes, refused, stale, unreadable

_HASH, _ARRAY, _LRU_HASH, _RINGBUF = 1, 2, 9, 27  # enum bpf_map_type
_PSEUDO_MAP_FD = 1  # As an instruction's source register, it says that the constant is a map's descriptor.


class Program(NamedTuple):
    code: bytes
    map_uses: list[tuple[int, str]]  # the offset of each instruction that loads a map, and the map's name


def load(sizes: Mapping[str, int], programs: Collection[str], *, uprobe_multi: bool) -> LoadedProbes:
    """Loads the named programs of the compiled object, with maps of these sizes."""
    compiled = read_object()
    with ExitStack() as opened:

        def keep(fd: int) -> int:
            opened.callback(os.close, fd)
            return fd

        try:
            maps = {name: keep(syscalls.create_map(name, *shape)) for name, shape in _shapes(sizes).items()}
            fds = {name: keep(_load(name, compiled[name], maps, uprobe_multi)) for name in programs}
        except OSError as error:
            raise refused(error.strerror or "", getattr(error, "log", [])) from None
        return LoadedProbes(engine="builtin", maps=maps, programs=fds, close=opened.pop_all().close)


def read_object(path: Path | None = None) -> dict[str, Program]:
    """Returns the programs of a compiled object, or of this CPU's, by name."""
    try:
        elf: Any = ELFFile(io.BytesIO((path or OBJECT).read_bytes()))
        symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
        named = {symbol.name: symbol for symbol in symbols}
        if missing := [name for name in (*MAPS, *PROGRAMS) if name not in named]:
            raise stale(missing)
        sections = {
            index: _section(elf, index, symbols) for index in {named[p]["st_shndx"] for p in PROGRAMS}
        }
    except (OSError, ELFError):
        raise unreadable() from None
    programs = {}
    for name in PROGRAMS:
        code, uses = sections[named[name]["st_shndx"]]
        start, size = named[name]["st_value"], named[name]["st_size"]
        own = [(offset - start, used) for offset, used in uses if 0 <= offset - start < size]
        programs[name] = Program(code[start : start + size], own)
    return programs


def _section(elf: Any, index: int, symbols: list[Any]) -> Program:
    """Returns all the code of a section. The probes have no relocations but those of maps."""
    section = elf.get_section(index)
    table = elf.get_section_by_name(f".rel{section.name}")
    relocations = table.iter_relocations() if table else ()
    return Program(section.data(), [(r["r_offset"], symbols[r["r_info_sym"]].name) for r in relocations])


def _shapes(sizes: Mapping[str, int]) -> dict[str, tuple[int, int, int, int]]:
    """Returns each map's type, the sizes of its key and its value, and its entries, as in gilscope.bpf.c."""

    def size(name: str) -> int:
        return ctypes.sizeof(abi.struct(name))

    return {
        "settings": (_ARRAY, 4, size("settings"), 1),
        "losses": (_ARRAY, 4, size("loss"), abi.CONSTANTS["CAUSES"]),
        "summed_threads": (_ARRAY, 4, size("summed_threads"), 1),
        "processes": (_HASH, 4, size("process"), sizes["processes"]),
        "targets": (_HASH, 4, size("target"), sizes["targets"]),
        "threads": (_HASH, 4, size("thread"), sizes["threads"]),
        "locks": (_LRU_HASH, size("lock_key"), size("lock"), sizes["locks"]),
        "seen": (_LRU_HASH, 8, size("seen"), sizes["seen"]),
        "execs": (_RINGBUF, 0, 0, EXECS_BYTES),
        **{name: (_RINGBUF, 0, 0, sizes[name]) for name in RINGS},
    }


def _load(name: str, program: Program, maps: Mapping[str, int], uprobe_multi: bool) -> int:
    code = bytearray(program.code)
    for offset, used in program.map_uses:
        code[offset + 1] |= _PSEUDO_MAP_FD << 4
        struct.pack_into("=i", code, offset + 4, maps[used])
    kind = PROGRAMS[name]
    if kind == syscalls.TRACING_PROGRAM:
        iterator = kernel_types().function("bpf_iter_task")
        return syscalls.load_program(name, kind, bytes(code), syscalls.TRACE_ITER, iterator)
    is_multi = uprobe_multi and kind == syscalls.KPROBE_PROGRAM
    return syscalls.load_program(name, kind, bytes(code), syscalls.UPROBE_MULTI * is_multi)
