"""Lists the C functions of Python's Lock and RLock that a source has to watch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..binary.disassembly import Disassembly
from ..cpython.builtin_types import BuiltinTypes
from ..cpython.layout import ABSENT, Layout
from .ops import Hint, Op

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


class LockMethod(NamedTuple):
    entry: int
    slot: int  # where its table points to it; 0 for the type's dealloc
    op: Op
    hint: Hint = Hint.NONE
    needs_result: bool = False


def lock_methods(code: Disassembly, tables: BuiltinTypes, layout: Layout) -> Iterator[LockMethod]:
    """Yields Lock's functions, and then RLock's."""
    yield from _methods(code, tables, "_thread.lock", _LOCK_METHODS, Op.LOCK_DEALLOC, layout.lock_mutex)
    # Where the mutex lies at the same offset, the compiler may fold the two deallocs into one.
    dealloc = Op.LOCK_DEALLOC if layout.rlock_mutex == layout.lock_mutex else Op.RLOCK_DEALLOC
    yield from _methods(code, tables, "_thread.RLock", _RLOCK_METHODS, dealloc, layout.rlock_mutex)


def _methods(
    code: Disassembly, tables: BuiltinTypes, name: str, ops: dict[str, Op], dealloc: Op, mutex: int
) -> Iterator[LockMethod]:
    """Yields one type's functions. If it wraps a sem_t, libc's functions show all but the acquires."""
    found = tables.find_type(name)
    if missing := sorted(ops.keys() - found.methods.keys() - _OPTIONAL_METHODS):
        raise code.refusal(f"{name} has no method {missing[0]}")
    for method, (entry, flags, slot) in found.methods.items():
        op = ops.get(method)
        if op in (Op.LOCK_ACQUIRE, Op.RLOCK_ACQUIRE):
            hint = Hint.FASTCALL if flags & _METH_FASTCALL else Hint.NONE
            if flags & _METH_NOARGS or method == "_acquire_restore":
                hint = Hint.NO_ARGUMENTS
            yield LockMethod(entry, slot, op, hint, needs_result=mutex != ABSENT)
        elif op is not None and (mutex != ABSENT or method == _REINIT):
            yield LockMethod(entry, slot, op)
    if mutex != ABSENT:
        yield LockMethod(found.dealloc, 0, dealloc)
