"""Lists the instructions of a binary to probe at a level, with those of the lower levels.

Each list is in the order of attaching. A binary that can't be probed exactly raises UnsupportedError.
"""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from .....tracefile.levels import Level
from ....binary.disassembly import Disassembly, refusal
from ....binary.elf import Binary
from ....cpython.interpreter import Interpreter
from ....process.space import AddressSpace
from ...ops import Op, Probe
from . import cxx, libc, python

# These are attached last, so that no beginning is seen whose end could be missed.
_BEGINNINGS = frozenset(
    (
        *(Op.STOP_WORLD, Op.ENSURE, Op.SUSPEND, Op.GUARD_ACQUIRE, Op.ONCE),
        *(Op.MUTEX_LOCK, Op.MUTEX_TRY, Op.RW_READ, Op.RW_WRITE, Op.RW_TRY_READ, Op.RW_TRY_WRITE),
        *(Op.SEM_WAIT, Op.SEM_TRY, Op.SEM_TRIED, Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE, Op.PYTHREAD_ACQUIRE),
        Op.PYTHREAD_TRIED,
    )
)
_plans: WeakKeyDictionary[Binary, dict[tuple[object, ...], list[Probe]]] = WeakKeyDictionary()


def libc_probes(binary: Binary, interpreter: Interpreter, level: Level) -> list[Probe]:
    """Returns the probes for one of `interpreter.libc.modules`."""
    return _plan(binary, ("libc", level), lambda: libc.find(Disassembly(binary), level))


def python_probes(interpreter: Interpreter, level: Level) -> list[Probe]:
    """Returns the probes for the binary that holds the interpreter."""
    binary = interpreter.module.binary
    return _plan(binary, ("python", level), lambda: python.find(Disassembly(binary), interpreter, level))


def cxx_probes(binary: Binary, level: Level, throws: bool) -> list[Probe]:
    """Returns the probes for the C++ runtime in a binary. Most binaries hold none."""
    return _plan(binary, ("c++", level, throws), lambda: cxx.find(binary, level, throws))


def delete_probes(binary: Binary) -> list[Probe]:
    """Returns the probe on a binary's operator delete, which belongs to no level."""
    return _plan(binary, ("delete",), lambda: cxx.find_delete(binary))


def likely_cxx_runtimes(space: AddressSpace, interpreter: Interpreter) -> list[Binary]:
    """Returns the libstdc++ that an extension would load, so that it can be probed before that."""
    return cxx.likely_runtimes(space, interpreter.module.binary, interpreter.libc.modules[0].binary)


def _plan(binary: Binary, key: tuple[object, ...], find: Callable[[], list[Probe]]) -> list[Probe]:
    plans = _plans.setdefault(binary, {})
    if key not in plans:
        by_offset: dict[int, Probe] = {}
        for probe in find():
            first = by_offset.setdefault(probe.offset, probe)
            if first != probe:
                raise refusal(binary, f"{first.op.name} and {probe.op.name} share offset {probe.offset:#x}")
        plans[key] = sorted(by_offset.values(), key=lambda probe: probe.op in _BEGINNINGS)
    return list(plans[key])
