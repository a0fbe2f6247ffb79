"""Finds the probes for PyThread locks where they are PyMutexes, from 3.15. Buffered files have such locks."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ....binary.cpu import X86_64
from ....binary.disassembly import Disassembly
from ....binary.instruction import Flow, Instruction
from ....cpython.interpreter import Interpreter
from ....cpython.layout import Layout
from ...ops import Hint, Op, Probe
from .choice import ProbedFunction, probe_function, probe_functions
from .copies import probe_inside

_RELEASE = "PyThread_release_lock"
_MAX_CLONE_BYTES = 1024
_LOCK_BYTE = "byte ptr [rdi]"
_SWAP = re.compile(rb"\xf0[\x40-\x4f]?\x0f\xb0")  # lock cmpxchg, of a byte
_SWAPPED = re.compile(r"byte ptr \[(\w+)\], \w+")
_LOOK_BACK_BYTES = 48


def find(code: Disassembly, interpreter: Interpreter) -> list[Probe]:
    """Returns the probes for the exported functions, and for the copies that a compiler has made of them."""
    exported = [
        ProbedFunction(code.required("PyThread_acquire_lock"), Op.PYTHREAD_ACQUIRE, result=True),
        ProbedFunction(code.required("PyThread_acquire_lock_timed"), Op.PYTHREAD_ACQUIRE, Hint.TIMEOUT, True),
        ProbedFunction(code.required(_RELEASE), Op.PYTHREAD_RELEASE),
        ProbedFunction(code.required("PyThread_free_lock"), Op.DESTROY),
    ]
    # This one first tries, in a way that builds inline. To wait, it calls the timed function.
    retrying = code.required("PyThread_acquire_lock_timed_with_retries")
    tries = [ProbedFunction(retrying, Op.PYTHREAD_ACQUIRE, Hint.TRY, result=True)]
    # Without a GIL, the interpreter tries other PyMutexes in these ways too, and their releases are inline.
    if not interpreter.free_threaded:
        tries += _clones(code, {retrying, *(each.entry for each in exported)})
    probes = [*probe_functions(code, exported), *(p for each in tries for p in probe_function(code, each))]
    return [*probes, *filter(None, _inlined_in_buffered_files(code, interpreter.layout))]


def _clones(code: Disassembly, probed: set[int]) -> Iterator[ProbedFunction]:
    """Yields what an inlined acquire calls: _PyMutex_LockTimed, or a clone of it for one constant timeout.

    A clone has no name in a stripped build, but is called by functions that release such locks. Its timeout
    is unknown, so it counts as a try.
    """
    listings = (code.piece(start).values() for start in code.callers(_RELEASE))
    callees = {each.target for listing in listings for each in listing if each.flow is Flow.CALL}
    general = code.required("_PyMutex_LockTimed")
    yield ProbedFunction(general, Op.PYTHREAD_ACQUIRE, Hint.ONLY_TRIES, result=True)
    for entry in sorted(filter(None, callees - probed - {general})):
        if not code.starts_piece(entry) or len(code.binary.function_at(entry) or ()) > _MAX_CLONE_BYTES:
            continue
        listing = list(code.piece(entry).values())
        if _sets_lock_bit(listing):
            # One that can sleep may also be the slow path of other PyMutexes, whose releases are inline.
            can_sleep = any(each.flow is Flow.CALL for each in listing)
            hint = Hint.TRY | (Hint.ONLY_KNOWN_LOCKS if can_sleep else Hint.NONE)
            yield ProbedFunction(entry, Op.PYTHREAD_ACQUIRE, hint, result=True)


def _sets_lock_bit(listing: list[Instruction]) -> bool:
    """Returns whether an x86-64 function begins as _PyMutex_LockTimed does."""
    start = [each for each in listing if each.mnemonic != "endbr64"][:12]
    on_lock = [each.mnemonic for each in start if _LOCK_BYTE in each.operands]
    sets_bit = any(each.mnemonic == "or" and each.operands.endswith(", 1") for each in start)
    return on_lock == ["movzx", "lock cmpxchg"] and sets_bit


def _inlined_in_buffered_files(code: Disassembly, layout: Layout) -> Iterator[Probe | None]:
    """Yields the probes for the atomic swaps by which a buffered file's method takes or releases its lock.

    Those are known by the offset from which they load the lock, in a function that stores its owner too.
    """
    for listing, at in _swaps(code, layout.buffered_lock):
        swapped = _SWAPPED.fullmatch(listing[at].operands)
        if not swapped or not any(f" + {layout.buffered_owner:#x}], " in each.operands for each in listing):
            continue
        near = [each for each in listing[:at] if listing[at].address - each.address <= _LOOK_BACK_BYTES]
        load = next((each for each in reversed(near) if each.operands.startswith(f"{swapped[1]}, ")), None)
        if (
            load is None
            or load.mnemonic != "mov"
            or not load.operands.endswith(f" + {layout.buffered_lock:#x}]")
        ):
            continue
        # The kernel takes no probe on the swap itself.
        if any(each.mnemonic == "or" for each in near[near.index(load) :]):
            yield probe_inside(code, listing[at + 1], Op.PYTHREAD_TRIED, Hint.NONE, [swapped[1]])
        else:
            beside = listing[at + 1] if load is near[-1] else near[-1]
            yield probe_inside(code, beside, Op.PYTHREAD_RELEASE, Hint.NONE, [swapped[1]])


def _swaps(code: Disassembly, offset: int) -> Iterator[tuple[list[Instruction], int]]:
    """Yields each atomic swap of a byte that may follow a load from this offset: its function and index."""
    load = re.compile(rb"[\x48-\x4f]\x8b[\x40-\xbf]\x24?" + re.escape(bytes([offset])))
    segments = code.binary.segments if code.binary.headers.cpu is X86_64 else []
    for segment in (each for each in segments if each.executable):
        text = code.binary.read(segment.address, segment.file_size)
        for start in (match.start() for match in _SWAP.finditer(text)):
            function = code.binary.function_at(address := segment.address + start)
            if function and load.search(text, start - _LOOK_BACK_BYTES, start):
                listing = list(code.piece(function.start).values())
                yield from ((listing, at) for at, each in enumerate(listing[:-1]) if each.address == address)
