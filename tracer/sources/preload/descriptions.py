"""Tells the library how to read each build of Python. A later process with that build is watched at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ....base.errors import UnsupportedError
from ....tracefile.levels import Level
from ...binary.disassembly import Disassembly
from ...binary.elf import Binary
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
        self._described: set[int] = set()  # fingerprints
        self._declined: set[int] = set()
        self._count = 0

    def add(self, interpreter: Interpreter) -> None:
        fingerprint = _fingerprint(interpreter.module.binary)
        if fingerprint in self._described:
            return
        if self._count == _MAX_BUILDS:
            raise UnsupportedError(
                f"The job runs more than {_MAX_BUILDS} builds of Python.", "Record fewer at a time."
            )
        self._publish(fingerprint, _description(interpreter, self._level))
        self._described.add(fingerprint)

    def decline(self, binaries: Iterable[Binary]) -> None:
        """Tells the library, with an empty description, not to wait for the Python among these files."""
        builds = {_fingerprint(binary) for binary in binaries if binary.exported(_LANDMARKS[0]) is not None}
        for fingerprint in list(builds - self._described - self._declined)[: _MAX_BUILDS - self._count]:
            self._publish(fingerprint, abi.struct("interpreter")())
            self._declined.add(fingerprint)

    def _publish(self, fingerprint: int, described: Any) -> None:
        described.fingerprint = fingerprint
        self._header.interpreters[self._count] = described
        self._count += 1
        Fence()()
        self._header.interpreter_count = self._count


def _fingerprint(binary: Binary) -> int:
    return mix_hash(0, (binary.exported(name) or 0 for name in _LANDMARKS))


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
