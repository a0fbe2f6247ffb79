"""Finds the probes for the interpreter: thread states, stop-the-world pauses, and Python's own locks."""

from __future__ import annotations

from .....tracefile.levels import Level
from ....binary.disassembly import Disassembly
from ....cpython.builtin_types import BuiltinTypes
from ....cpython.interpreter import Interpreter
from ...lock_methods import lock_methods
from ...ops import Op, Probe
from . import pythread
from .choice import ProbedFunction, probe_functions
from .copies import probe_copies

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
        methods = [
            ProbedFunction(each.entry, each.op, each.hint, result=each.needs_result)
            for each in lock_methods(code, tables, layout)
        ]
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
