"""Decides when to take snapshots: a process that hangs emits nothing, so silence is the sign."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tracefile.events import ADDRESS_MASK, Flag, Kind, Type
from ..tracefile.recording import Sink, Table
from ..tracefile.records import Hold, Snapshot
from .captures import Captures
from .kernel.loaded import Kernel
from .snapshot import Target, take_snapshot
from .tree import Image, Tree

_LONG_WAIT = 100_000_000
_PAUSE = 300_000_000  # between snapshots of one process
_LAST_PAUSE = 100_000_000  # between the two at the end: many switch intervals
_REST = 4  # after a snapshot, none for so many times its cost
_TIMER_FOR = 1_000_000_000


@dataclass
class _Watched:
    waits: dict[int, tuple[int, int, int]] = field(default_factory=dict)  # by tid: since, kind, site
    asleep_with_gil: dict[int, int] = field(default_factory=dict)  # by tid: since
    stuck: bool = False  # its GIL was, at the last look
    situation: object = None
    owed: int = 1  # snapshots still to take of it. A cycle counts once it is seen twice.
    last: int = 0


class Watch:
    def __init__(self, kernel: Kernel, tree: Tree, captures: Captures, sink: Sink) -> None:
        self.snapshots = 0
        self._kernel, self._tree, self._captures, self._sink = kernel, tree, captures, sink
        self._watched: dict[Image, _Watched] = {}
        self._rested = self._hogged = 0

    def adopt(self, image: Image) -> None:
        """One that was running before we came, and may be stuck already."""
        self._watched[image] = _Watched()

    def _state(self, image: Image) -> _Watched:
        return self._watched.setdefault(image, _Watched(owed=0))

    def see(self, raw: Table) -> None:
        """Follows who is waiting, from each thread's last event."""
        samples = raw["type"] == Type.SAMPLE
        if (raw["flags"][samples] & Flag.TIMED_OUT).any():
            self._hogged = time.monotonic_ns()
        own = np.flatnonzero(~samples)[::-1]
        tids = raw["tid"][own]
        own = own[np.append(True, tids[1:] != tids[:-1])[: len(own)]]
        for event in raw[own[np.unique(raw["tid"][own], return_index=True)[1]]]:
            if (image := self._tree.images.get(int(event["image"]))) and image.alive:
                waits, tid = self._state(image).waits, int(event["tid"])
                if event["type"] == Type.WAIT and event["kind"] not in (Kind.IDLE, Kind.GIL):
                    waits[tid] = int(event["time"]), int(event["kind"]), int(event["site"])
                else:
                    waits.pop(tid, None)
                asleep = self._state(image).asleep_with_gil
                if event["type"] == Type.WAIT and event["flags"] & Flag.HOLDS_GIL:
                    asleep[tid] = int(event["time"])
                else:
                    asleep.pop(tid, None)

    def look(self, seen_until: int) -> None:
        """Takes at most one snapshot."""
        now = time.monotonic_ns()
        self._kernel.set_timer(now - self._hogged < _TIMER_FOR)
        self._watched = {image: state for image, state in self._watched.items() if image.alive}
        due = []
        for image, state in self._watched.items():
            long_waits = frozenset(
                (tid, since)
                for tid, (since, kind, site) in state.waits.items()
                if since < seen_until - _LONG_WAIT
                and not (kind == Kind.FUTEX and site in self._captures.idle_sites)
            )
            # A cycle can also be closed by a thread that asks for the GIL, or by a holder's exit.
            # A GIL that stays put with no long wait may be held in a join.
            stuck = self._gil_is_stuck(image, now)
            starved, state.stuck = stuck and state.stuck, stuck  # once may be the scheduler's doing
            joins = starved and any(
                since < seen_until - _LONG_WAIT for since in state.asleep_with_gil.values()
            )
            situation = (long_waits, starved, image.exits) if long_waits or joins else None
            if situation != state.situation:
                state.situation, state.owed = situation, 2 if situation else state.owed
            if state.owed and now - state.last > _PAUSE:
                due.append((state.last, image.key))
        if due and now >= self._rested:
            image = self._tree.images[min(due)[1]]
            cost = time.thread_time_ns()
            self._take(image, stacks=self._state(image).situation is not None)
            # The first is dear for reading symbols, which is not to be held against the next.
            cost = min(time.thread_time_ns() - cost, _PAUSE // _REST if self.snapshots < 3 else 1 << 62)
            self._rested = time.monotonic_ns() + _REST * cost

    def _gil_is_stuck(self, image: Image, now: int) -> bool:
        target = self._kernel.targets.get(image.key)
        return bool(target and now - target.starved < _LONG_WAIT)

    def last_look(self) -> None:
        images = [image for image in self._tree.living.values() if image.probing]
        first = [(image, taken) for image in images if (taken := self._take(image, stacks=False))]
        for image, snapshot in first:
            if _may_be_stuck(snapshot):
                time.sleep(max(0, snapshot.time + _LAST_PAUSE - time.monotonic_ns()) / 1e9)
                self._take(image, stacks=True)

    def _take(self, image: Image, *, stacks: bool) -> Snapshot | None:
        """Naming the frames is most of the cost, and a healthy process needs none."""
        tree, state = self._tree, self._state(image)
        first = not state.last
        state.owed, state.last = max(0, state.owed - 1), time.monotonic_ns()
        tree.read_notes()
        if not image.alive:
            return None

        def thread_id(tid: int, ns_tid: int) -> int:
            return tree.thread(image, tid, ns_tid).id

        registers = {}
        with suppress(OSError):  # without them, some stacks are cut
            registers = self._kernel.registers(image.pid)
        target = Target(image.record.id, image.pid, image.space, image.interpreter, thread_id)
        holds = held_locks(self._kernel, image)
        taken = take_snapshot(
            target, self._sink, registers=registers, holds=holds, stacks=None if stacks else ()
        )
        if taken is None:
            return None
        self.snapshots += 1
        for seen, thread_state in zip(taken.threads, taken.snapshot.threads, strict=True):
            known = image.threads[seen.tid]
            names = {"name": seen.name or known.name, "native_name": seen.native_name}
            tree.update_thread(image, known, python=known.python or seen.python, **names)
            if first and (wait := thread_state.waits_for) and wait.kind != Kind.GIL:
                state.waits.setdefault(seen.tid, (0, wait.kind, 0))
        if taken.switch_interval:
            tree.update(image, switch_interval=taken.switch_interval)
        return taken.snapshot


def _may_be_stuck(snapshot: Snapshot) -> bool:
    """Not if it runs with nothing but the GIL's turns to wait for."""
    waits = [thread.waits_for for thread in snapshot.threads if thread.waits_for]
    running = any(thread.state == "running" for thread in snapshot.threads)
    return not running or any(wait.kind != Kind.GIL for wait in waits)


def held_locks(kernel: Kernel, image: Image) -> dict[int, list[Hold]]:
    """By tid, what the probes have seen each thread take in the present window, and not yet release."""
    window = image.probing.window() if image.probing else 0
    found = {}
    for tid in list(image.threads) if window else ():
        thread = kernel.threads.get(tid)
        if not thread or (thread.image, thread.window) != (image.key, window):
            continue
        found[tid] = [
            Hold(hold.lock, Kind(hold.kind), hold.site, hold.since, bool(hold.flags & Flag.SHARED))
            for hold in thread.held[: thread.order.depth]
            if _is_held(kernel, image, thread, hold)
        ]
    return found


def _is_held(kernel: Kernel, image: Image, thread: Any, hold: Any) -> bool:
    """A thread's list has a mutex from the moment it asks, and a Python lock until it next looks."""
    if hold.flags & Flag.PENDING and (hold.lock, hold.since) == (thread.futex_lock, thread.wanted.since):
        return False
    if hold.kind in (Kind.PY_LOCK, Kind.PY_RLOCK, Kind.PY_THREAD):
        lock = kernel.lock(image.key, hold.lock & ADDRESS_MASK)
        return bool(lock and lock.holder == thread.tid)
    return True
