"""pool-starved: threads spent much of their time waiting for a connection or a slot that others had taken.

A pool is known by its shape: those who end the waits for it also wait for it themselves.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from ....tracefile.resources import Resource
from ... import stacks
from ...model import Run
from ...wait_model import WaitPlace
from ...words import counted, duration, percent
from ..describe import evidence, python_identity
from ..detector import Context, Detector
from ..finding import Finding, make_id
from ..waiting import Waits, ended_ns, grouped, inside_work, meanwhile, own_frame, where, who

KIND = "pool-starved"
MIN_SHARE = 0.25  # of the time in which the waiters had work
MIN_TOTAL_NS = 500_000_000
_MIN_WAITS = 2
_MAX_HOLDERS = 3
_FEW_WAITS = 2  # A thread that serves one request ends before it could be seen to take turns.
_POOLS = (Resource.QUEUE_ITEM, Resource.CONDITION)


def find(run: Run, context: Context) -> Iterator[Finding]:
    places = (place for place in inside_work(run) if _may_be_pool(place))
    for waits in grouped((_pool_of(run, place), place) for place in places):
        is_costly = waits.total_ns >= MIN_TOTAL_NS and waits.count >= _MIN_WAITS
        if is_costly and waits.share(run) >= MIN_SHARE and (waits.main.tasks or _is_passed_around(waits)):
            yield _finding(run, waits)


def _may_be_pool(place: WaitPlace) -> bool:
    if place.tasks:
        return place.resource is Resource.SLOT
    return place.resource in _POOLS and not place.on.endswith("Barrier")


def _pool_of(run: Run, place: WaitPlace) -> Hashable:
    """Returns what the places that wait for one pool share: its name, and the file that makes the wait."""
    frame = stacks.python_caller(run.sites[place.site].frames)
    return place.on, frame and frame.file


def _is_passed_around(waits: Waits) -> bool:
    """Returns whether half of the waits were ended by other waiters, and not along a chain of producers."""
    wakers: dict[int, Counter[int]] = defaultdict(Counter)
    for place in waits.places:
        for (waiter, waker), count in place.woken.items():
            wakers[waiter][waker] += count
    in_turns, waiters = _taking_turns(wakers), set(waits.threads)

    def is_peer(waker: int, own: Counter[int]) -> bool:
        # An unfair pool goes down a line of threads. Unlike the stages of a chain, they share a waker.
        shares_waker = not own.keys().isdisjoint(wakers.get(waker, ()))
        return waker in in_turns or shares_waker or (waker in waiters and own.total() <= _FEW_WAITS)

    among_peers = sum(count for own in wakers.values() for waker, count in own.items() if is_peer(waker, own))
    return 0 < sum(own.total() for own in wakers.values()) <= 2 * among_peers


def _taking_turns(wakers: dict[int, Counter[int]]) -> set[int]:
    """Returns the threads that lie on a cycle of wake-ups, or behind one."""
    left = set(wakers)
    while sources := {thread for thread in left if left.isdisjoint(wakers[thread])}:
        left -= sources
    return left


def _finding(run: Run, waits: Waits) -> Finding:
    main, holders = waits.main, waits.enders(run)[:_MAX_HOLDERS]
    names, _ = who(run, waits.threads, main.tasks)
    summary = (
        f"{names} waited {duration(waits.total_ns)}{where(run, main.site)} for a pool ({main.on}), "
        f"{percent(waits.share(run))} of {'the' if main.tasks else 'their'} time."
    )
    shown = [evidence(run, main.threads[0], "waited for the pool", main.site, main.first)]
    for side, group in enumerate(holders, 1):
        share = min(1.0, ended_ns(group) / waits.total_ns)
        if side == 1 or share >= 0.1:
            role = f"was waited for, {percent(share)} of that time"
            shown.append(evidence(run, group[0].threads[0], role, group[0].site, side=side))
    frame = own_frame(run, holders[0][0].site) if holders else None
    slow = f", above all around {stacks.label(frame)}" if frame else ""
    return Finding(
        id=make_id(KIND, python_identity(run.sites[main.site].frames)),
        kind=KIND,
        severity="warning",
        job_state="limited",
        limited_by="a pool",
        summary=summary + (f" Meanwhile {meanwhile(run, holders[0])}." if holders else ""),
        advice=f"Give back what is taken from the pool sooner{slow}. Or make the pool as large as the number "
        "of its users.",
        evidence=tuple(shown),
        notes=(
            f"There were {counted(waits.count, 'wait')}, the longest of "
            f"{duration(max(place.max_ns for place in waits.places))}.",
            "These figures are from samples."
            if main.sampled
            else "That it is a pool is inferred: those who ended the waits also waited there.",
        ),
        time=waits.span[0],
        processes=(main.process,),
        count=waits.count,
        cost_ns=waits.total_ns,
    )


DETECTOR = Detector(kind=KIND, find=find)
