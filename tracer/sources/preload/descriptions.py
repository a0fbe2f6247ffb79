"""Tells the library how to read each build of Python. A later process with that build is watched at once."""

from __future__ import annotations

from typing import Any

from ....base.errors import UnsupportedError
from ....tracefile.levels import Level
from ...binary.disassembly import Disassembly
from ...cpython.builtin_types import BuiltinTypes
from ...cpython.interpreter import Interpreter, thread_local
from .. import abi
from ..fence import Fence
from ..lock_methods import lock_methods
from ..map_values import describe
from .tables import mix_hash

# Their addresses tell one build from another. bpf/preload/preload.c repeats them.
_LANDMARKS = ("Py_GetVersion", "PyEval_EvalCode", "PyObject_GetAttr", "Py_FinalizeEx")
_WATCHED_FREES = 100_000  # in each process
_MAX_BUILDS = abi.CONSTANTS["MAX_INTERPRETERS"]


class Descriptions:
    def __init__(self, header: Any, level: Level) -> None:
        """Keeps the list in a `struct shared`."""
        self._header, self._level = header, level
        self._known: set[int] = set()

    def add(self, interpreter: Interpreter) -> None:
        binary = interpreter.module.binary
        fingerprint = mix_hash(0, (binary.exported(name) or 0 for name in _LANDMARKS))
        if fingerprint in self._known:
            return
        if len(self._known) == _MAX_BUILDS:
            raise UnsupportedError(
                f"The job runs more than {_MAX_BUILDS} builds of Python.", "Record fewer at a time."
            )
        described = _description(interpreter, self._level)
        described.fingerprint = fingerprint
        self._header.interpreters[len(self._known)] = described
        self._known.add(fingerprint)
        Fence()()
        self._header.interpreter_count = len(self._known)


def _description(interpreter: Interpreter, level: Level) -> Any:
    """Returns a `struct interpreter`."""
    described, module = abi.struct("interpreter")(target=describe(interpreter)), interpreter.module
    target = described.target
    target.level, target.window = level, 1
    target.tls_index -= module.bias * bool(target.tls_index)
    if interpreter.free_threaded:
        described.attached_slot, index = thread_local(module, "PyThreadState_GetUnchecked")
        described.attached_index = index and index - module.bias
    if level == Level.LOCKS:
        code = Disassembly(module.binary)
        methods = list(lock_methods(code, BuiltinTypes(code), interpreter.layout))
        hooks = [(each.slot, each.entry, each.op, each.hint) for each in methods if each.slot]
        described.hooks[: len(hooks)], described.hook_count = hooks, len(hooks)
        deallocs = [each.entry for each in methods if not each.slot]
        described.lock_dealloc = deallocs[0] if deallocs else 0
        described.rlock_dealloc = deallocs[1] if deallocs[1:] else 0
        target.deletes_left = _WATCHED_FREES
    return described
