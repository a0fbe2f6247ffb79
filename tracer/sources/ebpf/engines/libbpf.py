"""Loads the object that was compiled with the package, through the system's libbpf."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Collection, Mapping
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache

from .....base.errors import HostError
from .. import syscalls
from .base import MAPS, OBJECT, PROGRAMS, LoadedProbes, refused, stale, unreadable

# The type of each function's result, and then those of its arguments.
_SIGNATURES = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__find_program_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__set_expected_attach_type": (c_int, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
}
_LIBBPF_WARN = 0
_Printer = ctypes.CFUNCTYPE(c_int, c_int, c_char_p, c_void_p)


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libbpf.so.1")
    except OSError:
        raise HostError(
            "libbpf 1 is not installed.", "Leave out --engine, or install it: sudo apt-get install libbpf1"
        ) from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def load(sizes: Mapping[str, int], programs: Collection[str], *, uprobe_multi: bool) -> LoadedProbes:
    """Loads the named programs of the compiled object, with maps of these sizes."""
    library = _library()
    warnings: list[str] = []

    def keep_warning(level: int, template: bytes, arguments: int) -> int:
        if level == _LIBBPF_WARN:
            text = ctypes.create_string_buffer(16 << 20)  # the verifier's log is one of them
            ctypes.CDLL(None).vsnprintf(text, c_size_t(len(text)), template, c_void_p(arguments))
            warnings.extend(text.value.decode(errors="replace").splitlines()[-12:])
        return 0

    printer = _Printer(keep_warning)
    library.libbpf_set_print(printer)
    try:
        bpf = library.bpf_object__open_file(os.fsencode(OBJECT), None)
        if not bpf:
            raise unreadable()
        maps = {name: library.bpf_object__find_map_by_name(bpf, name.encode()) for name in MAPS}
        found = {name: library.bpf_object__find_program_by_name(bpf, name.encode()) for name in PROGRAMS}
        if missing := [name for name, handle in (*maps.items(), *found.items()) if not handle]:
            library.bpf_object__close(bpf)
            raise stale(missing)
        for name, size in sizes.items():
            library.bpf_map__set_max_entries(maps[name], size)
        for name, program in found.items():
            library.bpf_program__set_autoload(program, name in programs)
        if uprobe_multi:
            library.bpf_program__set_expected_attach_type(found["on_uprobe"], syscalls.UPROBE_MULTI)
        if error := library.bpf_object__load(bpf):
            library.bpf_object__close(bpf)
            raise refused(os.strerror(-error), warnings)
    finally:
        library.libbpf_set_print(None)
    return LoadedProbes(
        engine="libbpf",
        maps={name: library.bpf_map__fd(handle) for name, handle in maps.items()},
        programs={name: library.bpf_program__fd(found[name]) for name in programs},
        close=lambda: library.bpf_object__close(bpf),
    )
