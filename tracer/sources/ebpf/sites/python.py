"""Finds the probes for the interpreter: thread states, stop-the-world pauses, and Python's own locks."""

from __future__ import annotations

from collections.abc import Iterator

from .....tracefile.levels import Level
from ....binary.disassembly import Disassembly
from ....cpython.builtin_types import BuiltinTypes
from ....cpython.interpreter import Interpreter
from ....cpython.layout import ABSENT
from . import pythread
from .choice import ProbedFunction, probe_functions
from .copies import probe_copies
from .ops import Hint, Op, Probe

_METH_NOARGS, _METH_FASTCALL = 0x4, 0x80

_REINIT = "_at_fork_reinit"
# The first two are obsolete synonyms, which a later version may drop. The last came with 3.9.
_OPTIONAL_METHODS = {"acquire_lock", "release_lock", _REINIT}
_LOCK_METHODS = {
    **dict.fromkeys(("acquire", "acquire_lock", "__enter__"), Op.LOCK_ACQUIRE),
    **dict.fromkeys(("release", "release_lock", "__exit__"), Op.LOCK_RELEASE),
    _REINIT: Op.LOCK_REINIT,
}
_RLOCK_METHODS = {
    **dict.fromkeys(("acquire", "_acquire_restore", "__enter__"), Op.RLOCK_ACQUIRE),
    **dict.fromkeys(("release", "__exit__"), Op.RLOCK_RELEASE),
    "_release_save": Op.RLOCK_RELEASE_ALL,
    _REINIT: Op.RLOCK_REINIT,
}

# Static functions, and an exported one that each alone calls.
_WORLD_FUNCTIONS = {
    Op.STOP_WORLD: ("stop_the_world", "_PyRWMutex_RLock"),
    Op.START_WORLD: ("start_the_world", "_PyRWMutex_RUnlock"),
}


def find(code: Disassembly, interpreter: Interpreter, level: Level) -> list[Probe]:
    """Returns the probes that the interpreter's binary needs at this level."""
    free_threaded, layout = interpreter.free_threaded, interpreter.layout
    exported = {}
    tables = BuiltinTypes(code)
    functions = [ProbedFunction(entry, Op.NATIVE_ID) for entry in tables.functions_named("get_native_id")]
    if free_threaded:
        exported["PyErr_WarnFormat"] = Op.WARN_FORMAT
        functions += [
            ProbedFunction(_find_static_function(code, *_WORLD_FUNCTIONS[op]), op) for op in _WORLD_FUNCTIONS
        ]
    if level >= Level.GIL:
        exported |= {"PyGILState_Ensure": Op.ENSURE, "PyGILState_Release": Op.ENSURE_RELEASE}
    if level >= Level.GIL and free_threaded:
        exported |= {"_PyCriticalSection_SuspendAll": Op.SUSPEND, "_PyCriticalSection_Resume": Op.RESUME}
    if level >= Level.LOCKS:
        exported["PyImport_ImportModuleLevelObject"] = Op.IMPORT
    functions += [ProbedFunction(code.required(name), op) for name, op in exported.items()]
    methods: list[ProbedFunction] = []
    if level >= Level.LOCKS:
        methods += _methods(code, tables, "_thread.lock", _LOCK_METHODS, Op.LOCK_DEALLOC, layout.lock_mutex)
        # Where the mutex lies at the same offset, the compiler may fold the two deallocs into one.
        dealloc = Op.LOCK_DEALLOC if layout.rlock_mutex == layout.lock_mutex else Op.RLOCK_DEALLOC
        methods += _methods(code, tables, "_thread.RLock", _RLOCK_METHODS, dealloc, layout.rlock_mutex)
    probes = probe_functions(code, functions + methods)
    if methods:
        probes += probe_copies(code, methods)
    if level >= Level.LOCKS and interpreter.version >= (3, 15):
        probes += pythread.find(code, interpreter)
    return probes


def _find_static_function(code: Disassembly, name: str, callee: str) -> int:
    """Returns a function's address, by its symbol or else as the only caller of `callee`."""
    for symbol in (name, f"{name}.lto_priv.0"):
        if (entry := code.binary.address_of(symbol)) is not None:
            return entry
    entries = {start for start in code.callers(callee) if not _is_fragment(code, start)}
    if len(entries) != 1:
        raise code.refusal(f"it has no symbol {name}, and {len(entries)} functions that look like it")
    return entries.pop()


def _is_fragment(code: Disassembly, start: int) -> bool:
    """Returns whether this is a function's cold part, which jumps back into the function's middle."""
    targets = (jump.target for jump in code.exits(code.piece(start)) if not code.imported(jump))
    owners = [
        code.piece(target) for target in targets if target is not None and not code.starts_piece(target)
    ]
    return any(jump.target == start for owner in owners for jump in code.exits(owner))


def _methods(
    code: Disassembly, tables: BuiltinTypes, name: str, ops: dict[str, Op], dealloc: Op, mutex: int
) -> Iterator[ProbedFunction]:
    """Yields a lock type's functions to probe. If it wraps a sem_t, libc's probes see all but acquires."""
    found = tables.find_type(name)
    if missing := sorted(ops.keys() - found.methods.keys() - _OPTIONAL_METHODS):
        raise code.refusal(f"{name} has no method {missing[0]}")
    for method, (entry, flags) in found.methods.items():
        op = ops.get(method)
        if op in (Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE):
            hint = Hint.FASTCALL if flags & _METH_FASTCALL else Hint.NONE
            if flags & _METH_NOARGS or method == "_acquire_restore":
                hint = Hint.NO_ARGUMENTS
            yield ProbedFunction(entry, op, hint, result=mutex != ABSENT)
        elif op is not None and (mutex != ABSENT or method == _REINIT):
            yield ProbedFunction(entry, op)
    if mutex != ABSENT:
        yield ProbedFunction(found.dealloc, dealloc)
