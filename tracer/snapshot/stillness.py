"""Works out for how long a thread has always been seen at one point, though it may have run or woken.

A *point* is a stack together with a hash of the values in its frames. Where a loop could go round without
changing any of those, a thread has no point, and counts as moving.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...tracefile.kinds import Kind
from ...tracefile.records import Need
from ...tracefile.resources import Purpose, Resource
from ..cpython.fingerprint import fingerprint
from ..cpython.interpreter import Interpreter
from ..cpython.runtime import Gil
from ..stacks.native_primitives import callers
from ..stacks.primitives import is_in
from .purpose import is_retry
from .resources.waiter import Waiter
from .stack_shape import Author, Call, shape_of
from .threads import ThreadCopy

_MAX_POLLING_CPU_SHARE = 0.1  # a thread that uses more between its sleeps is getting work done
_CPU_ALLOWANCE_NS = 5_000_000
_WAITING_MODULES = ("_socket", "_ssl", "select", "_multiprocessing")  # which some builds don't link in


def follow(waiter: Waiter, needs: Sequence[Need], purpose: Purpose, *, timed: bool, gil: Gil | None) -> None:
    """Brings a thread's Trail up to date with a new copy of it. `gil` is the one that it holds."""
    thread, trail = waiter.thread, waiter.thread.trail
    now, runs = thread.capture.time, thread.call is None
    resources = {need.resource for need in needs}
    has_run = runs or trail.counts != (thread.task.switches, thread.cpu_time)
    trail.counts = thread.task.switches, thread.cpu_time
    point, trail.polls = None, False
    # A wait without a timeout ends only when it has got what it was for.
    if (runs or timed) and not (waiter.lock and waiter.lock.kind is Kind.GIL):
        point, trail.polls = _point(waiter, resources, purpose, gil)
    allowed_cpu_ns = _CPU_ALLOWANCE_NS + _MAX_POLLING_CPU_SHARE * (now - trail.since)
    too_busy = not runs and thread.cpu_time - trail.cpu_time > allowed_cpu_ns
    if has_run and (point is None or point != trail.point or too_busy):
        trail.since, trail.cpu_time, trail.has_run = now, thread.cpu_time, False
    elif has_run:
        trail.has_run = True
    trail.point = point


def _point(
    waiter: Waiter, resources: set[Resource], purpose: Purpose, gil: Gil | None
) -> tuple[Hashable | None, bool]:
    """Returns a thread's point, and whether it is in a loop that polls."""
    thread, runtime = waiter.thread, waiter.process.runtime
    frames, call, spins = thread.capture.frames, thread.call, Resource.SPIN in resources
    stack = tuple(frames), call and (call.sp, call.pc), gil and gil.switch_number
    if not frames or runtime is None:
        return stack if call or spins else None, False
    if purpose is not Purpose.WORKING:
        return stack, False
    calls = shape_of(waiter).calls
    loops = [each for each in calls if each.place.loop]
    polling = loops.pop(0) if call and loops and _polls(loops[0], calls[0], resources) else None
    loop = loops[0].place.loop if loops else None
    # Python code gives up the GIL to a thread that asks for it, so no loop goes round while one waits.
    is_one_call = spins or (
        gil is not None and any((t.futex or 0) in gil.futexes for t in waiter.process.threads)
    )
    may_loop_unseen = (
        not loop.leaves_trace
        if loop
        else not all(c.place.has_source or c.author is not Author.USER for c in calls)
    )
    if may_loop_unseen and not is_one_call:
        return None, False
    # A worker's next job may take the very addresses of its last, so equal values don't show that it stayed.
    if call and loop and loop.endless and not polling and _returns_on_waking(thread, runtime.interpreter):
        return None, False
    # A loop that polls may count its attempts, and what it calls may work out a deadline.
    values = [fingerprint(runtime, frames[c.depth]) for c in calls if not polling or c.depth > polling.depth]
    if polling and polling.place.loop and not polling.place.loop.catches:
        values.append(fingerprint(runtime, frames[polling.depth], iterators_only=True))
    return (stack, *values), polling is not None


def _returns_on_waking(thread: ThreadCopy, interpreter: Interpreter) -> bool:
    """Whether a wait is Python's own, as in time.sleep. A native library may wait again within one call."""
    caller = next(iter(callers(thread.top)), None)
    if caller is None or caller.module is None:
        return True
    return is_in(caller, interpreter) or caller.module.binary.name.partition(".")[0] in _WAITING_MODULES


def _polls(call: Call, innermost: Call, resources: set[Resource]) -> bool:
    """Whether a frame's loop does nothing but wait until something has happened."""
    loop = call.place.loop
    if loop is None:
        return False
    is_direct = call is innermost and loop.can_end
    return is_retry(loop, resources) or (loop.endless and not loop.asks_first and (is_direct or loop.checks))
