"""Says of each thread why it waits, and for how long it has got nowhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...tracefile.kinds import Kind
from ...tracefile.records import Need
from ...tracefile.resources import Purpose, Resource
from ..cpython.runtime import Gil
from . import stillness
from .purpose import purpose_of
from .resources.calls import is_timed
from .resources.waiter import Waiter
from .threads import ThreadCopy


class Stay(NamedTuple):
    """For how long a working Python thread has been where it is, whether asleep or not."""

    place: int  # a hash of its Python frames
    duration_ns: int
    may_last: bool  # it sleeps, or is at a point where it could be seen to stay
    is_restless: bool  # it runs or polls, so only further snapshots can tell whether it gets anywhere


def note_motion(waiter: Waiter, needs: Sequence[Need], gils: Sequence[Gil]) -> None:
    """Sets a thread's purpose and its trail. Both hold for as long as it sleeps on in the same wait."""
    thread = waiter.thread
    gil = next((gil for gil in gils if gil.holder == thread.task.ns_tid), None)
    wait = waiter.lock, gil is not None, *(need.resource for need in needs)
    if thread.purpose_of == wait:
        return
    timed = is_timed(thread)
    purpose = purpose_of(waiter, needs, timed=timed, holds_gil=gil is not None)
    stillness.follow(waiter, needs, purpose, timed=timed, gil=gil)
    # A native thread has no source to show a loop, but it is found in the same timed sleep again.
    rests = purpose is Purpose.IDLE or [need.resource for need in needs] == [Resource.TIME]
    ticks = rests and timed and thread.trail.has_run and not thread.states and waiter.process.runtime
    thread.purpose, thread.purpose_of = Purpose.HOUSEKEEPING if ticks else purpose, wait


def still_ns(thread: ThreadCopy, now: int) -> int:
    """Returns for how long a thread has been at one point, if it has run or woken in that time."""
    return max(now, thread.capture.time) - thread.trail.since if thread.trail.has_run else 0


def stay_of(thread: ThreadCopy, lock_kind: Kind | None, now: int) -> Stay | None:
    """Returns a thread's Stay, or None if it runs no Python or has no work."""
    trail, frames = thread.trail, thread.capture.frames
    if not thread.states or thread.purpose is not Purpose.WORKING:
        return None
    since = min(trail.since, thread.asleep_since or trail.since)
    return Stay(
        place=hash(tuple((frame.code, frame.instruction) for frame in frames)),
        duration_ns=max(now, thread.capture.time) - since,
        may_last=trail.point is not None or (thread.call is not None and lock_kind is not Kind.GIL),
        is_restless=trail.point is not None and (thread.call is None or trail.polls or trail.has_run),
    )
