"""Finds the probes for a C++ runtime, whether it is a library of its own or linked into another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from .....tracefile.levels import Level
from ....binary.disassembly import Disassembly
from ....binary.elf import BadBinary, Binary
from ....process.space import AddressSpace
from ...ops import Op, Probe
from .choice import ProbedFunction, probe_functions

_THROW = {"__cxa_throw": Op.THROW}
_GUARDS = {
    "__cxa_guard_acquire": Op.GUARD_ACQUIRE,
    "__cxa_guard_release": Op.GUARD_RELEASE,
    "__cxa_guard_abort": Op.GUARD_RELEASE,
}
_RUNTIMES = ("libstdc++", "libc++")
_LIBRARY = "libstdc++.so.6"


def find(binary: Binary, level: Level, throws: bool) -> list[Probe]:
    """Returns the probes on static guards and on throws. A binary without a C++ runtime gets none."""
    wanted = (_GUARDS if level >= Level.LOCKS else {}) | (_THROW if throws else {})
    if not wanted:
        return []
    look_up = binary.address_of if _may_hide_runtime(binary) else binary.exported
    # A sanitizer defines __cxa_throw alone, and passes each throw on to the real runtime.
    if throws and not look_up("__cxa_allocate_exception"):
        del wanted["__cxa_throw"]
    functions = [
        ProbedFunction(entry, op, result=op is Op.GUARD_ACQUIRE)
        for name, op in wanted.items()
        if (entry := look_up(name))
    ]
    return probe_functions(Disassembly(binary), functions) if functions else []


def find_delete(binary: Binary) -> list[Probe]:
    """Returns the probe on operator delete, if this is a shared C++ runtime. Its other forms call it."""
    entry = binary.exported("_ZdlPv") if (binary.soname or "").startswith(_RUNTIMES) else None
    return probe_functions(Disassembly(binary), [ProbedFunction(entry, Op.DELETE)]) if entry else []


def _may_hide_runtime(binary: Binary) -> bool:
    """Returns whether a runtime may be linked in without being exported. Its code has exception tables."""
    if any(name.startswith(_RUNTIMES) for name in binary.needed):
        return False
    return binary.section(".gcc_except_table") is not None


def likely_runtimes(space: AddressSpace, python: Binary, libc: Binary) -> list[Binary]:
    """Returns the libstdc++ that this interpreter's extensions would load, if there is one."""
    for path in _likely_paths(python, libc):
        with suppress(OSError, BadBinary):
            binary = Binary.adopt(space.open(path), path)
            if binary.machine == python.machine:
                return [binary]
    return []


def _likely_paths(python: Binary, libc: Binary) -> Iterator[str]:
    """Yields the paths where libstdc++ may be. The first is that of a conda environment."""
    triplet = f"{python.headers.cpu.name}-linux-gnu"
    own = PurePosixPath(python.path).parent.parent / "lib"
    beside_libc = PurePosixPath(libc.path).parent
    for folder in (
        own,
        beside_libc,
        f"/usr/lib/{triplet}",
        f"/lib/{triplet}",
        "/usr/lib64",
        "/lib64",
        "/usr/lib",
    ):
        yield f"{folder}/{_LIBRARY}"
