"""Waits on a native library's own lock or signal, which records no holder. Any other thread may end one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ....tracefile.kinds import Kind
from ....tracefile.records import Need
from ....tracefile.resources import Resource, Scope
from ...stacks.native_primitives import callers, named_primitive
from ...stacks.primitives import FUTEX_PRIVATE, is_in, libc_function
from ...stacks.unwind import NativeFrame
from .waiter import Waiter

_LIBC_NOUNS = {"pthread_cond": "condition", "pthread_barrier": "barrier", "sem_": "semaphore"}


def find(waiter: Waiter) -> list[Need] | None:
    """Returns the need of a thread that sleeps on a futex of native code."""
    thread, lock, runtime = waiter.thread, waiter.lock, waiter.process.runtime
    if lock is None or lock.kind not in (Kind.FUTEX, Kind.IDLE) or lock.holder:
        return None
    frames = callers(thread.top)
    if runtime and frames and is_in(frames[0], runtime.interpreter):
        return None  # it is a Python object's
    # Another process may wake a futex that isn't private.
    private = (thread.capture.futex_op or 0) & FUTEX_PRIVATE
    return [replace(need_of(thread.top), scope=Scope.THREADS if private else Scope.OUTSIDE)]


def need_of(top: Sequence[NativeFrame]) -> Need:
    """Returns what the innermost frames of a stack sleep on, as in "a condition in libgomp.so.1"."""
    known = next(filter(None, map(libc_function, top)), None)
    noun = next((noun for start, noun in _LIBC_NOUNS.items() if known and known.name.startswith(start)), None)
    if primitive := named_primitive(top):
        noun = primitive.noun
    name, frames = f"a {noun or 'lock or signal'}", callers(top)
    library = frames[0].module.binary.name if frames and frames[0].module else None
    if library is None or library.startswith("libffi"):
        # Python code that waits on a condition itself, through ctypes, is in no library's operation.
        return Need(Resource.EVENT if library and noun == "condition" else Resource.NATIVE, name)
    return Need(Resource.NATIVE, f"{name} in {library}")
