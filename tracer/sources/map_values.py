"""Writes and reads those values of bpf/gilscope.h that every source keeps: targets and held sets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...tracefile.events import ADDRESS_MASK, Flag
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ...tracefile.records import Hold
from ..cpython.interpreter import Interpreter
from . import abi

_KINDS = frozenset(Kind)


def describe(interpreter: Interpreter) -> Any:
    """Returns the `struct target` from which the probes read this interpreter."""
    layout = interpreter.layout
    names = [name for name, _ in abi.struct("layout")._fields_]
    walked = (layout.frame_previous + 8, layout.frame_code + 8, layout.frame_instruction + 8)
    return abi.struct("target")(
        runtime=interpreter.runtime,
        true_address=interpreter.true_address,
        text_start=interpreter.module.start,
        text_end=interpreter.module.end,
        tls_index=interpreter.tls_index,
        tstate_slot=interpreter.tstate_slot,
        pthread_offset=interpreter.libc.pthread_offset,
        tid_offset=interpreter.libc.tid_offset,
        frame_size=max(*walked, layout.frame_owner + 1, layout.frame_is_entry + 1, layout.frame_tlbc + 4),
        parking_lot=interpreter.version >= (3, 13),
        free_threaded=interpreter.free_threaded,
        level=Level.WAITS,
        layout=abi.struct("layout")(**{name: getattr(layout, name) for name in names}),
    )


def holds_of(thread: Any, lock_at: Callable[[int], Any]) -> list[Hold]:
    """Returns what a `struct thread` really holds. `lock_at` gives the `struct lock` of an address, or None.

    A mutex is in the held set from the moment of the request, while the thread may still wait for it. A
    Python lock that another thread released stays in the set until this thread next checks it.

    A hold of no kind stands for all those that the thread has set aside since its time.
    """

    def is_held(hold: Any) -> bool:
        if hold.flags & Flag.PENDING and (hold.lock, hold.since) == (thread.futex_lock, thread.wanted.since):
            return False
        if Kind(hold.kind).traits.cpython:
            lock = lock_at(hold.lock & ADDRESS_MASK)
            return bool(lock and lock.holder == thread.tid)
        return True

    since = thread.order.deep_since
    return [Hold(0, Kind.NONE, since=since)] * bool(since) + [
        Hold(hold.lock, Kind(hold.kind), hold.site, hold.since, bool(hold.flags & Flag.SHARED))
        for hold in thread.held[: thread.order.depth]
        if hold.kind in _KINDS and is_held(hold)
    ]
