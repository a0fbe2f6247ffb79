"""Finds the Python lock behind a futex, and what can be known of its holder. No function raises."""

from __future__ import annotations

from dataclasses import dataclass

from ...tracefile.kinds import Kind
from ..process.memory import Unreadable
from .code_tables import handler_depth
from .frames import PythonFrame
from .layout import ABSENT, Layout
from .objects import int32, words
from .runtime import Runtime

_MAX_SLOTS = 256
_MAX_BLOCKS = 20  # CO_MAXBLOCKS
_BLOCK_BYTES = 12  # a PyTryBlock's type, handler and level
_LOCK_TYPES = {"_thread.lock": Kind.PY_LOCK, "_thread.RLock": Kind.PY_RLOCK}
_BUFFERED_TYPES = ("_io.BufferedWriter", "_io.BufferedReader", "_io.BufferedRandom")

# A parking lot's wait_entry has `park_arg` and `addr` just before the semaphore that its thread sleeps on.
_ENTRY_ARGUMENT, _ENTRY_ADDRESS = -16, -8
_LOCKED_AND_PARKED = b"\3"


@dataclass(frozen=True, slots=True)
class PythonLock:
    address: int  # of its sem_t or PyMutex
    kind: Kind
    owner: int = 0  # a pthread_t, if it records one
    object: int = 0  # the address of the Python object


def parked_on(runtime: Runtime, futex: int) -> tuple[int, bool]:
    """Returns the address that a thread in the parking lot waits on, and whether that is a held PyMutex.

    Events, once-flags and stopped threads park with no argument, and a SimpleQueue on a bool.
    """
    address = runtime.pointer(futex + _ENTRY_ADDRESS)
    has_argument = runtime.pointer(futex + _ENTRY_ARGUMENT) != 0
    return address, has_argument and runtime.memory.read_upto(address, 1) == _LOCKED_AND_PARKED


def find_lock(
    runtime: Runtime, address: int, frame: PythonFrame | None, stack_top: bytes
) -> PythonLock | None:
    """Returns the Lock, RLock or buffered file whose sem_t or PyMutex is at `address`.

    A sem_t doesn't point back, but the waiter has the object on its value stack or in `stack_top`, the top
    of its C stack. Both hold stale words too, so each is checked against the address.
    """
    layout = runtime.layout
    around = [address - offset for offset in (layout.lock_mutex, layout.rlock_mutex) if offset != ABSENT]
    slots = values(runtime, frame, _MAX_SLOTS) if frame else []
    receivers = (runtime.pointer(slot + layout.function_self) for slot in slots)
    candidates = dict.fromkeys([*around, *slots, *receivers, *words(stack_top)])
    return next(filter(None, (lock_at(runtime, candidate, address) for candidate in candidates)), None)


def object_of(layout: Layout, kind: Kind, address: int, pointer: int) -> int:
    """Returns the Lock or RLock that has a PyMutex at `address`, or else points to a sem_t from `pointer`."""
    if kind is Kind.PY_LOCK:
        return pointer - layout.lock_semaphore if layout.lock_mutex == ABSENT else address - layout.lock_mutex
    return pointer - layout.rlock_semaphore if layout.rlock_mutex == ABSENT else address - layout.rlock_mutex


def lock_at(runtime: Runtime, candidate: int, address: int) -> PythonLock | None:
    """Returns the object at `candidate` if it is a lock whose sem_t or PyMutex is at `address`."""
    lock = as_lock(runtime, candidate) if candidate > 0xFFFF and candidate % 8 == 0 else None
    return lock if lock and lock.address == address else None


def as_lock(runtime: Runtime, at: int) -> PythonLock | None:
    """Returns the object at this address if it is a Lock, an RLock or a buffered file."""
    layout, pointer = runtime.layout, runtime.pointer
    for name in runtime.objects.type_names(at):
        if name in _BUFFERED_TYPES:
            owner = pointer(at + layout.buffered_owner)
            return PythonLock(pointer(at + layout.buffered_lock), Kind.PY_THREAD, owner, at)
        if kind := _LOCK_TYPES.get(name):
            if kind is Kind.PY_LOCK:
                mutex, semaphore, owner = layout.lock_mutex, layout.lock_semaphore, 0
            else:
                mutex, semaphore = layout.rlock_mutex, layout.rlock_semaphore
                owner = pointer(at + layout.rlock_owner)
            return PythonLock(at + mutex if mutex != ABSENT else pointer(at + semaphore), kind, owner, at)
    return None


def kept_values(runtime: Runtime, frame: PythonFrame) -> list[int]:
    """Returns what the blocks around a frame's instruction keep on its value stack."""
    return values(runtime, frame, _depth_in_use(runtime, frame))


def _depth_in_use(runtime: Runtime, frame: PythonFrame) -> int:
    """Returns how many slots of a frame's value stack are certain to be in use.

    A running frame doesn't store its stack pointer, but all that an exception handler would keep is live.
    """
    layout, memory, place = runtime.layout, runtime.memory, (frame.code, frame.instruction)
    if frame.code is None or place in runtime.stack_depths:
        return runtime.stack_depths.get(place, 0)
    try:
        if layout.frame_blocks == ABSENT:
            table = runtime.objects.data(memory.u64(runtime.code_of(frame) + layout.code_handlers))
            return runtime.stack_depths.setdefault(place, handler_depth(table, frame.instruction))
        raw = memory.read(frame.address, layout.frame_blocks + _MAX_BLOCKS * _BLOCK_BYTES)
    except Unreadable:
        return 0
    count = min(int32(raw, layout.frame_block_count), _MAX_BLOCKS)
    depth = max((int32(raw, layout.frame_blocks + n * _BLOCK_BYTES + 8) for n in range(count)), default=0)
    if int32(raw, layout.frame_instruction) == frame.instruction:  # else its thread has run on since
        runtime.stack_depths[place] = depth
    return depth


def values(runtime: Runtime, frame: PythonFrame, count: int) -> list[int]:
    """Returns the lowest slots of a frame's value stack, without the tag of a borrowed reference."""
    if frame.code is None or count <= 0:
        return []
    layout, memory, code = runtime.layout, runtime.memory, runtime.code_of(frame)
    try:
        if layout.frame_values != ABSENT:
            start = memory.u64(frame.address + layout.frame_values)
        else:
            start = frame.address + layout.frame_locals + 8 * memory.u32(code + layout.code_locals_count)
        count = min(count, memory.u32(code + layout.code_stack_size), _MAX_SLOTS)
        return [slot & ~1 for slot in words(memory.read(start, 8 * count))]
    except Unreadable:
        return []
