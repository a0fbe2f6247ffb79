"""Finds the CPython in a process, and its exact version and layout, or refuses it by name.

Only the mapped files are read, so this works before the interpreter has run an instruction.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...base.errors import UnsupportedError
from ..binary.elf import Binary
from ..binary.references import (
    data_addresses,
    described_thread_local,
    dynamic_thread_local,
    thread_pointer_offset,
)
from ..process.glibc import Glibc, find_glibc
from ..process.space import AddressSpace, Module
from . import debug_offsets
from .layout import ABSENT, Layout
from .versions import SUPPORTED, layout_for

_VERSION = re.compile(rb"([23])\.(\d{1,2})\.(\d{1,2})((?:a|b|rc)\d{1,2})?\+?\0")
_PYTHON_FILE = re.compile(r"/(lib)?python[\d.]*[a-z]?(\.so[\d.]*)?$")
_STAGES = {0xA: "a", 0xB: "b", 0xC: "rc"}

# Builds whose objects or frames are laid out differently, by a symbol that only they export. A plain
# Py_DEBUG build has had the ordinary layout since 3.8, and a Py_TRACE_REFS one since 3.13.
_UNSUPPORTED_BUILDS = {
    "PyModule_Create2TraceRefs": "Py_TRACE_REFS",
    "_Py_stackref_get_object": "Py_STACKREF_DEBUG",
}
_OTHER_PYTHONS = {"pypy_main_startup": "PyPy", "rpython_startup_code": "PyPy"}


@dataclass(frozen=True, eq=False)
class Interpreter:
    """The CPython of one process: its version, its layout, and the addresses to start reading from."""

    module: Module  # the program, or libpython
    version: tuple[int, int, int]
    version_text: str
    free_threaded: bool
    runtime: int  # the address of _PyRuntime
    true_address: int
    layout: Layout
    libc: Glibc
    # From the thread pointer to the word that holds the thread's PyThreadState: on 3.15 a TLS variable,
    # before that the data of key 0, to which 16 bytes for each key must be added. 0 if unknown.
    tstate_slot: int
    # If not 0, that variable is a library's: the slot counts from __tls_get_addr of this address.
    tls_index: int = 0


def find_interpreter(space: AddressSpace) -> Interpreter | None:
    """Returns the process's CPython, or None. Raises UnsupportedError for one that can't be read."""
    # The loader looks in the program first, which unlike a library has no soname.
    modules = sorted(space.modules, key=lambda module: bool(module.binary.soname))
    module = _find_module(modules)
    if module is None:
        _refuse_other_pythons(space, modules)
        return None
    binary = module.binary
    version, stage = _version(binary)
    text = ".".join(map(str, version)) + stage
    runtime = binary.address_of("_PyRuntime")
    offsets = binary.read(runtime, debug_offsets.SIZE_BYTES) if runtime and version >= (3, 13) else b""
    free_threaded = debug_offsets.is_free_threaded(offsets)
    name = f"{'free-threaded ' if free_threaded else ''}CPython {text}"

    layout = layout_for(version, free_threaded)
    if layout is None:
        raise _refusal(name)
    if stage.startswith(("a", "b")):
        raise _refusal(f"{name}, a pre-release whose layout may differ")
    for symbol, option in _UNSUPPORTED_BUILDS.items():
        if binary.exported(symbol) is not None:
            raise _refusal(f"{name} built with {option}")
    if version >= (3, 13):
        layout = debug_offsets.overlay(layout, version[1], offsets)
    runtime_address = _data_address("_PyRuntime", module, modules)
    true_address = _data_address("_Py_TrueStruct", module, modules)
    if layout is None or runtime_address is None or true_address is None:
        raise _refusal(f"a build of {name} with an unknown layout")

    libc = find_glibc(space)
    if layout.runtime_tss_key != ABSENT:
        slot, index = libc.pthread_offset + libc.key_offset, 0
    else:
        slot, index = thread_local(module, "PyGILState_GetThisThreadState")
    return Interpreter(
        module, version, text, free_threaded, runtime_address, true_address, layout, libc, slot, index
    )


def thread_local(module: Module, getter: str) -> tuple[int, int]:
    """Returns the slot and the tls_index of the variable that `getter` returns, or zeros if unknown.

    A TLS descriptor stands in for the tls_index, with its lowest bit set.
    """
    address = module.binary.address_of(getter) or 0
    if described := described_thread_local(module.binary, address):
        return described[1], module.bias + described[0] | 1
    if dynamic := dynamic_thread_local(module.binary, address):
        return dynamic[1], module.bias + dynamic[0]
    return thread_pointer_offset(module.binary, address) or 0, 0


def _find_module(modules: list[Module]) -> Module | None:
    for module in modules:
        if module.binary.exported("Py_GetVersion") is not None:
            return module
    # A program that links CPython in statically need not export it.
    for module in modules:
        if not module.binary.soname and module.binary.address_of("Py_GetVersion") is not None:
            return module
    return None


def _data_address(name: str, own: Module, modules: list[Module]) -> int | None:
    """Returns a variable's address. The program may have a copy, which the library then uses too."""
    for module in modules:
        if (address := module.binary.exported(name)) is not None:
            return module.bias + address
    address = own.binary.address_of(name)
    return None if address is None else own.bias + address


def _version(binary: Binary) -> tuple[tuple[int, int, int], str]:
    if (address := binary.address_of("Py_Version")) is not None:  # from 3.11
        raw = binary.read(address, 4)
        if len(raw) == 4:
            release, patch, minor, major = raw
            stage = _STAGES.get(release >> 4)
            return (major, minor, patch), f"{stage}{release & 15}" if stage else ""
    # The literal can't be searched for: other versions lie around it, and the linker may have merged
    # it into the tail of a path.
    for address in data_addresses(binary, binary.address_of("Py_GetVersion") or 0):
        if match := _VERSION.match(binary.read(address, 16)):
            return (int(match[1]), int(match[2]), int(match[3])), (match[4] or b"").decode()
    raise _refusal(f"a Python of unknown version ({binary.name})")


def _refuse_other_pythons(space: AddressSpace, modules: list[Module]) -> None:
    for module in modules:
        for symbol, name in _OTHER_PYTHONS.items():
            if module.binary.exported(symbol) is not None:
                raise _refusal(name)
        if module.binary.section(".PyRuntime") is not None:
            raise _refusal(f"a CPython that is linked into {module.binary.name} without its symbols")
    if any(map(_PYTHON_FILE.search, space.paths_if_32_bit())):
        raise _refusal("a 32-bit Python")


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The process runs {what}, which gilscope can't read exactly.",
        f"Run it on a supported interpreter: {SUPPORTED}, 64-bit, on glibc.",
    )
