"""Tells from a thread's stack what kind of thing it sleeps on. The kernel only knows that it is a futex.

Functions are known by where they start, not by name, so that stripped binaries give the same answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import dropwhile, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ...base.errors import UnsupportedError
from ...tracefile.kinds import Kind
from ...tracefile.stdlib import is_threading
from ..binary.disassembly import Disassembly
from ..binary.elf import Binary
from ..binary.inlined_copies import inlined_copies, own_calls
from ..binary.references import calls_out, jumps_out
from ..cpython.builtin_types import BuiltinTypes
from ..cpython.frames import PythonFrame
from ..cpython.interpreter import Interpreter
from ..process.glibc import LIBRARIES
from .capture import Capture
from .native_primitives import looks_like_lock
from .unwind import NativeFrame

FUTEX_COMMAND = 0x7F
FUTEX_PRIVATE = 0x80
_FUTEX_REALTIME = 0x100
_CONTENDED = 2  # what a thread sleeps on in a glibc mutex
_GUARD_CONTENDED = 0x10100  # libstdc++'s guard with its pending and waiting bytes set
_MAX_DEPTH_FRAMES = 12  # no blocking function lies deeper below the system call


class BlockingFunction(NamedTuple):
    """A function that a thread can sleep in, and the kind of thing that it waits for."""

    name: str  # for where the binary has no symbol
    kind: Kind


_SEMAPHORE = Kind.PY_THREAD
_LIBC = {
    **{f"pthread_mutex_{how}lock": Kind.MUTEX for how in ("", "timed", "clock")},
    **{
        f"pthread_rwlock_{how}{side}lock": Kind.RWLOCK
        for how in ("", "timed", "clock")
        for side in ("rd", "wr")
    },
    **{f"pthread_cond_{how}wait": Kind.IDLE for how in ("", "timed", "clock")},
    **{f"sem_{how}wait": _SEMAPHORE for how in ("", "timed", "clock")},
    **{f"pthread_{how}": Kind.IDLE for how in ("join", "timedjoin_np", "clockjoin_np", "barrier_wait")},
    "pthread_once": Kind.ONCE,
}
_LOCK_METHODS = ("acquire", "__enter__", "_acquire_restore")
_TYPES = {
    "_thread.lock": (_LOCK_METHODS, Kind.PY_LOCK),
    "_thread.RLock": (_LOCK_METHODS, Kind.PY_RLOCK),
    "_thread._ThreadHandle": (("join",), Kind.IDLE),
    "_queue.SimpleQueue": (("get",), Kind.IDLE),  # where that module is built in
}
_EXPORTS = {
    "PyEvent_WaitTimed": Kind.IDLE,
    "_PyCriticalSection_Resume": Kind.PY_MUTEX,
    # Without a GIL, a thread that comes back to the interpreter parks until the world starts again.
    "PyEval_AcquireThread": Kind.WORLD,
    "PyEval_RestoreThread": Kind.WORLD,
    "_PyThreadState_Attach": Kind.WORLD,
    "tstate_wait_attach": Kind.WORLD,
}
# Before any of those is reached, these say what a wait is if nothing further out knows better.
_FALLBACKS = {
    "_PyParkingLot_Park": Kind.PY_MUTEX,
    "PyThread_acquire_lock_timed": Kind.PY_THREAD,
    "PyThread_acquire_lock": Kind.PY_THREAD,
}
# threading.py's functions that sleep on a Lock which is only there to be signalled.
_IDLE_FUNCTIONS = {"wait", "join", "_wait_for_tstate_lock", "_shutdown"}

_in_libc: WeakKeyDictionary[Binary, dict[int, BlockingFunction]] = WeakKeyDictionary()
_in_python: WeakKeyDictionary[Binary, dict[int, BlockingFunction]] = WeakKeyDictionary()
_in_copies: WeakKeyDictionary[Binary, dict[int, BlockingFunction]] = WeakKeyDictionary()


def libc_function(frame: NativeFrame) -> BlockingFunction | None:
    """Returns the blocking libc function that a frame is in, or that jumped to its unnamed slow path."""
    if frame.module is None or frame.function is None or frame.module.binary.soname not in LIBRARIES:
        return None
    binary = frame.module.binary
    if binary not in _in_libc:
        entries = [(binary.exported(name), BlockingFunction(name, kind)) for name, kind in _LIBC.items()]
        _in_libc[binary] = _with_tail_calls(binary, entries)
        # pthread_once jumps to its slow path, or from 2.39 calls it. It calls nothing else.
        if once := binary.exported("pthread_once"):
            for target in calls_out(binary, once):
                _in_libc[binary].setdefault(target, _in_libc[binary][once])
    return _in_libc[binary].get(frame.function.start)


def _python_functions(binary: Binary) -> dict[int, BlockingFunction]:
    if binary not in _in_python:
        entries = []
        tables = BuiltinTypes(Disassembly(binary))
        for type_name, (names, kind) in _TYPES.items():
            with suppress(UnsupportedError):
                methods = tables.find_type(type_name).methods
                entries += [
                    (methods[name].entry, BlockingFunction(name, kind)) for name in names if name in methods
                ]
        exports = {
            binary.address_of(name): BlockingFunction(name, kind)
            for name, kind in (_EXPORTS | _FALLBACKS).items()
        }
        _in_python[binary] = _with_tail_calls(binary, entries) | {
            at: known for at, known in exports.items() if at
        }
    return _in_python[binary]


def _inlined_calls(binary: Binary) -> dict[int, BlockingFunction]:
    """Returns the blocking methods by the return addresses within their inlined copies."""
    if binary not in _in_copies:
        code, found = Disassembly(binary), _in_copies.setdefault(binary, {})
        methods = {
            at: known for at, known in _python_functions(binary).items() if known.name in _LOCK_METHODS
        }
        with suppress(UnsupportedError):
            for copy in inlined_copies(code, methods):
                found |= dict.fromkeys(own_calls(code, copy), methods[copy.function])
    return _in_copies[binary]


def _with_tail_calls(
    binary: Binary, entries: Sequence[tuple[int | None, BlockingFunction]]
) -> dict[int, BlockingFunction]:
    """Returns these functions by address, with those that they jump to: a tail call leaves no frame."""
    found = {entry: known for entry, known in entries if entry is not None}
    for entry, known in list(found.items()):
        for target in jumps_out(binary, entry):
            if function := binary.function_at(target):
                found.setdefault(function.start, known)
    return found


def in_threading(frames: Sequence[PythonFrame]) -> list[str]:
    """Returns the names of the innermost functions, as far as they are threading.py's."""
    codes = (frame.code for frame in frames if frame.code)
    inner = takewhile(lambda code: is_threading(code.file), codes)
    return [code.name.rpartition(".")[2] for code in inner]


def classify(capture: Capture, natives: Sequence[NativeFrame], interpreter: Interpreter | None) -> Kind:
    """Returns the kind of thing that a capture waits on. Its own kind counts, where that is specific."""
    kind = capture.kind
    may_be_wrapped = kind.traits.cpython and not kind.traits.threading_object  # as by a Lock or a queue
    if kind is Kind.NONE or kind is Kind.FUTEX or may_be_wrapped:
        found = _from_natives(capture, natives[:_MAX_DEPTH_FRAMES], interpreter)
        kind = found if found is not Kind.FUTEX or kind is Kind.NONE else kind
    # A library's own threads run no Python, and sleep on bare futexes while they have no work.
    if kind is Kind.FUTEX and interpreter and natives and not capture.frames and capture.futex_op is not None:
        return kind if looks_like_lock(natives, capture.futex_value) else Kind.IDLE
    if kind.traits.anyone_may_release and (names := in_threading(capture.frames)):
        return Kind.IDLE if names[0] in _IDLE_FUNCTIONS else kind
    return kind


def _from_natives(capture: Capture, natives: Sequence[NativeFrame], interpreter: Interpreter | None) -> Kind:
    inner = list(takewhile(in_libc_file, natives))
    callers = natives[len(inner) :]
    op = capture.futex_op or 0
    plain_wait = capture.futex_op is not None and not op & FUTEX_COMMAND
    # The innermost, since pthread_once's initializer may wait for something else.
    known = next(filter(None, map(libc_function, inner)), None)
    if known is None:
        return (
            Kind.GUARD if plain_wait and capture.futex_value == _GUARD_CONTENDED else _outside_libc(callers)
        )
    from_python = interpreter is not None and bool(callers) and is_in(callers[0], interpreter)
    if known.name.startswith("pthread_cond"):
        if from_python:  # the interpreter has no other conditions
            return Kind.GIL
        return Kind.MUTEX if plain_wait and capture.futex_value == _CONTENDED else Kind.IDLE
    if known.kind is not _SEMAPHORE:
        return known.kind
    between_processes = op & (FUTEX_PRIVATE | _FUTEX_REALTIME) == _FUTEX_REALTIME
    if between_processes or (callers and not from_python):
        return Kind.IDLE
    return _from_interpreter(callers, interpreter) if interpreter and callers else Kind.FUTEX


def _outside_libc(callers: Sequence[NativeFrame]) -> Kind:
    """Returns the kind of a wait in no known libc function. std::future sleeps on such a bare futex."""
    if callers and (module := callers[0].module):
        symbol = module.binary.symbol_at(callers[0].address)
        if symbol and "__atomic_futex_unsigned_base" in symbol.name:
            return Kind.IDLE
    return Kind.FUTEX


def _from_interpreter(callers: Sequence[NativeFrame], interpreter: Interpreter) -> Kind:
    """Returns the kind of a wait on the interpreter's semaphore: a lock's, or the parking lot's."""
    binary = interpreter.module.binary
    functions, kind = _python_functions(binary), Kind.PY_THREAD
    for frame in callers:
        if not is_in(frame, interpreter):
            if _in_queue_module(frame):
                return Kind.IDLE
            break
        if frame.function and (known := functions.get(frame.function.start)):
            if known.name not in _FALLBACKS:
                return known.kind
            kind = known.kind
    returns = (frame.address + 1 for frame in takewhile(lambda each: is_in(each, interpreter), callers))
    return next((known.kind for at in returns if (known := _inlined_calls(binary).get(at))), kind)


def in_simple_queue(natives: Sequence[NativeFrame], interpreter: Interpreter) -> bool:
    """Whether these innermost frames are those of a wait in SimpleQueue.get, which has no Python frame."""
    for frame in dropwhile(in_libc_file, natives[:_MAX_DEPTH_FRAMES]):
        if not is_in(frame, interpreter):
            return _in_queue_module(frame)
        known = frame.function and _python_functions(interpreter.module.binary).get(frame.function.start)
        if known and known.name not in _FALLBACKS:
            return known.name == "get"
    return False


def in_libc_file(frame: NativeFrame) -> bool:
    return frame.module is not None and frame.module.binary.soname in LIBRARIES


def _in_queue_module(frame: NativeFrame) -> bool:
    return frame.module is not None and fnmatchcase(frame.module.binary.name, "_queue.*so")


def is_in(frame: NativeFrame, interpreter: Interpreter) -> bool:
    """Whether a frame is in the interpreter's own binary."""
    return frame.module is not None and frame.module.binary is interpreter.module.binary
