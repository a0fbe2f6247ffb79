"""Waits that the standard library builds in Python on a bare Lock: a join, and a module's import lock.

The Lock is only a signal there. The waiting method's `self` tells which thread must act first.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..cpython.frames import PythonFrame
from ..cpython.references import References
from ..cpython.runtime import Runtime
from ..process.memory import Unreadable


class ImportLock(NamedTuple):
    """The lock that is held while one module is imported."""

    module: str
    importer: int  # a native id


def joined_thread(runtime: Runtime, frames: Sequence[PythonFrame]) -> int | None:
    """Returns the native id of the thread that is being joined, given a stack that ends in Thread.join."""
    frame = next(frame for frame in frames if frame.code)
    try:
        return runtime.objects.unsigned(_attribute(runtime, frame, "_native_id"))
    except Unreadable:
        return None


def joined_at_exit(
    runtime: Runtime, frames: Sequence[PythonFrame], others: Collection[int]
) -> tuple[int | None, bool]:
    """Returns which of the other native ids threading._shutdown waits for, and whether that is inferred."""
    threads = ((native, at) for native, at in runtime.thread_objects() if native in others)
    if runtime.interpreter.version >= (3, 13):  # it joins them in C, in the order in which they started
        first = next((native for native, at in threads if not runtime.is_daemon(at)), None)
        return first, first is not None
    references = References(runtime)
    lock = references.local(next(frame for frame in frames if frame.code), "lock")
    owners = (native for native, at in threads if lock and references.attribute(at, "_tstate_lock") == lock)
    return next(owners, None), False


def import_lock(runtime: Runtime, frame: PythonFrame) -> ImportLock | None:
    """Returns the lock that a frame of _ModuleLock.acquire waits for, if a living thread holds it."""
    code, objects = frame.code, runtime.objects
    if code is None or "importlib._bootstrap" not in code.file or not code.name.endswith("acquire"):
        return None
    try:
        importer = runtime.native_id(objects.unsigned(_attribute(runtime, frame, "owner")))
        return ImportLock(objects.string(_attribute(runtime, frame, "name")), importer) if importer else None
    except Unreadable:
        return None


def _attribute(runtime: Runtime, frame: PythonFrame, name: str) -> int:
    """Returns the address of an attribute of the frame's `self`."""
    receiver = runtime.pointer(frame.address + runtime.layout.frame_locals) & ~1  # the tag of a borrowed one
    return runtime.objects.look_up(runtime.objects.attributes(receiver), name)
