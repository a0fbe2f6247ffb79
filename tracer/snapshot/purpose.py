"""Tells a thread that waits for work from one that waits in the middle of its work.

Only shapes count: what the wait is for, how deep in the thread it is made, and what loop is around it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ...tracefile.kinds import Kind
from ...tracefile.records import Need
from ...tracefile.resources import Purpose, Resource, Scope
from ..cpython.loops import Loop
from ..stacks.native_primitives import looks_like_lock
from .resources.calls import call_of
from .resources.waiter import Waiter
from .stack_shape import Author, Call, StackShape, shape_of

# A wait is *shallow* if its thread has at most so many frames outside the standard library.
_SHALLOW_FRAMES = 4
_SHALLOW_PACKAGE_FRAMES = 6  # if none of them is the user's


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitFacts:
    """What is known of a wait, from a snapshot or from a recorded stack."""

    needs: Sequence[Need]
    lock: Kind | None  # what it is, if it sleeps on a futex
    is_surely_lock: bool  # and not a signal: it has a holder, or has the value of a contended mutex
    call: str  # the name of its system call
    first_argument: int
    timed: bool
    holds_gil: bool
    is_main: bool  # it is the interpreter's first thread
    shape: Callable[[], StackShape] | None  # None if it has no Python frames


def purpose_of(waiter: Waiter, needs: Sequence[Need], *, timed: bool, holds_gil: bool) -> Purpose:
    """Returns why a thread of a snapshot waits."""
    thread, lock, (call, arguments) = waiter.thread, waiter.lock, call_of(waiter.thread)
    if waiter.process.runtime is None:
        return Purpose.IDLE if _serves(needs) else Purpose.WORKING
    is_futex_lock = (
        lock and lock.kind is Kind.FUTEX and looks_like_lock(thread.top, thread.capture.futex_value)
    )
    has_holder = lock and not needs and lock.holder is not None
    # A thread that takes its own Lock again, and won't release it, waits for a signal.
    is_signal = lock and lock.holder == thread.task.ns_tid and lock.waiter_releases is False
    return judge_purpose(
        WaitFacts(
            needs=needs,
            lock=lock.kind if lock else None,
            is_surely_lock=bool(is_futex_lock or (has_holder and not is_signal)),
            call=call,
            first_argument=arguments[0] if arguments else 0,
            timed=timed,
            holds_gil=holds_gil,
            is_main=thread.task.tid == thread.task.pid and bool(thread.states),
            shape=partial(shape_of, waiter) if thread.capture.frames else None,
        )
    )


def judge_purpose(wait: WaitFacts) -> Purpose:
    """Returns why a thread waits. One that runs, or sleeps with the GIL, is working."""
    needs, resources = wait.needs, {need.resource for need in wait.needs}
    if wait.holds_gil or not (needs or wait.lock):
        return Purpose.WORKING
    if _serves(needs):
        return Purpose.IDLE
    if wait.is_surely_lock or (not needs and wait.lock and not _may_be_signal(wait.lock)):
        return Purpose.WORKING
    brings_work = all(resource.traits.brings_work for resource in resources)
    if wait.shape is None and wait.lock is Kind.PY_MUTEX and not wait.timed:
        return Purpose.WORKING  # It is on its way into the interpreter.
    if wait.shape is None:
        # A main thread without frames is starting or ending the interpreter.
        only_sleeps = resources == {Resource.TIME}  # which no new work can end
        return Purpose.IDLE if brings_work and not wait.is_main and not only_sleeps else Purpose.WORKING
    shape = wait.shape()
    if _is_in_event_loop(wait, shape) or any(map(_is_terminal, needs)):
        return Purpose.IDLE
    if not brings_work or Resource.SPIN in resources:
        return Purpose.WORKING
    if _reads_next_request(shape, needs) or _reads_input(wait):
        return Purpose.IDLE
    return _of_python_wait(wait, shape, resources)


def _serves(needs: Sequence[Need]) -> bool:
    """Whether a wait is for a client, or for nothing but a signal."""
    resources = {need.resource for need in needs}
    return Resource.CLIENT in resources or resources == {Resource.SIGNAL}


def _reads_input(wait: WaitFacts) -> bool:
    """Whether a thread reads its standard input, which someone outside the job writes."""
    reads_stdin = (wait.call, wait.first_argument) == ("read", 0)
    return reads_stdin and all(need.scope is Scope.OUTSIDE for need in wait.needs)


def _may_be_signal(kind: Kind) -> bool:
    return kind is Kind.IDLE or kind.traits.anyone_may_release


def _is_terminal(need: Need) -> bool:
    return need.resource is Resource.OTHER and "terminal" in need.name


def _is_in_event_loop(wait: WaitFacts, shape: StackShape) -> bool:
    """Whether a thread sleeps in asyncio's selector, or in the epoll of a loop that is native code."""
    if shape.innermost_module == "selectors.py":
        return bool(shape.calls) and shape.calls[0].module.startswith("asyncio/")
    return wait.call.startswith(("epoll", "io_uring"))


def _of_python_wait(wait: WaitFacts, shape: StackShape, resources: set[Resource]) -> Purpose:
    timed = wait.timed
    depth = _SHALLOW_FRAMES if shape.has_user_code else _SHALLOW_PACKAGE_FRAMES
    # A server's supervisor polls its flag to stop, however many frames its command line took to get there.
    polls_flag = (
        timed and resources == {Resource.EVENT} and not shape.has_user_code and not shape.in_pool_task
    )
    if len(shape.outside_standard) > depth and not polls_flag:
        return Purpose.WORKING
    makers = _makers(shape, resources)
    loop = next((call.place.loop for call in makers if call.place.loop), None)
    on_lock = not resources and wait.lock not in (None, Kind.IDLE)
    if on_lock and makers and makers[0].place.enters_with:
        return Purpose.WORKING  # nobody waits for a signal with a `with` statement
    if loop and is_retry(loop, resources) and (shape.has_user_code or shape.in_pool_task):
        return Purpose.WORKING
    if loop and (loop.endless or loop.in_header) and not _awaits_answer(shape, loop, resources):
        return Purpose.HOUSEKEEPING if timed and _only_ticks(loop, resources) else Purpose.IDLE
    if on_lock or shape.in_pool_task:
        return Purpose.WORKING
    no_source = bool(makers) and not makers[0].place.has_source
    is_idle = not shape.has_user_code or no_source or resources == {Resource.EVENT}
    # A thread that has yet to call anything, and takes an item from a queue, has no work to be in.
    at_top = len(shape.outside_standard) == 1 and not loop and not wait.is_main
    is_idle |= at_top and resources == {Resource.QUEUE_ITEM}
    return Purpose.IDLE if is_idle else Purpose.WORKING


def is_retry(loop: Loop, resources: set[Resource]) -> bool:
    """Whether a wait is the pause between two attempts at something that keeps failing."""
    return loop.catches and resources <= {Resource.TIME, Resource.EVENT}


def _awaits_answer(shape: StackShape, loop: Loop, resources: set[Resource]) -> bool:
    return shape.has_user_code and loop.asks_first and not resources <= {Resource.TIME, Resource.EVENT}


def _only_ticks(loop: Loop, resources: set[Resource]) -> bool:
    """Whether a loop around a timed wait does nothing but let time pass. One that polls a queue does more."""
    return loop.endless and loop.is_last and resources <= {Resource.TIME, Resource.EVENT, Resource.CONDITION}


def _makers(shape: StackShape, resources: set[Resource]) -> list[Call]:
    """Returns the frames that make the wait directly: the innermost, and a package's callers."""
    makers = []
    for call in shape.calls:
        makers.append(call)
        # A native library blocks in the middle of any of its operations, so its wrappers prove nothing.
        if call.author is not Author.PACKAGE or Resource.NATIVE in resources:
            break
    return makers


def _reads_next_request(shape: StackShape, needs: Sequence[Need]) -> bool:
    """Whether a server's own code, and not the user's, reads from a connection that it accepted."""
    reader = shape.calls[0].author if shape.calls else None
    return reader is not Author.USER and bool(needs) and all(need.accepted for need in needs)
