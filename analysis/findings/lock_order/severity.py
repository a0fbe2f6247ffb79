"""Rates one cycle in the lock order. docs/findings.md gives these rules in prose."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ....tracefile.events import Flag
from ....tracefile.kinds import Kind
from ....tracefile.orders import KEPT_EXAMPLES, REPEATED_COUNT
from ....tracefile.records import Owner
from ...model import Lock, Run, RunThread
from ...naming import lock_phrase
from ...stacks import in_import
from ..finding import SEVERITIES, Severity
from .edges import Order

# A site that took more different locks than this may well be reusing an address.
FEW_LOCKS = KEPT_EXAMPLES - 1
_SHARED, _PROVEN = int(Flag.SHARED), int(Flag.PROVEN)  # plain ints: IntFlag's operators are slow


class Rating(NamedTuple):
    """How severe a cycle is."""

    severity: Severity
    reason: str = ""  # why it is less than an error, or what an error rests on

    @property
    def rank(self) -> int:
        return SEVERITIES.index(self.severity)


class CycleRater:
    """Rates cycles. A cycle is an error, unless one of the rules here returns a lower Rating."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._imports: dict[int, bool] = {}

    def rating_key(self, order: Order) -> Hashable:
        """Returns a key that two orders of one edge share only if they are rated alike."""
        locks = self._run.locks
        held, lock = locks[order.held], locks[order.lock]
        return (
            (order.thread, order.gates, order.gil_unbroken, order.one_hold, order.times >= REPEATED_COUNT),
            self._holds_unseen(order),
            (order.flags & (_SHARED | _PROVEN), order.held_flags & (_SHARED | _PROVEN)),
            0 if _is_fixed(held) and not held.kind.traits.initializer else order.held_site,
            0 if _is_fixed(lock) else order.site,
        )

    def rate(self, sides: Sequence[Order]) -> Rating | None:
        """Returns the cycle's rating, or None if its sides can't block each other.

        Each side asks for the lock that the next one holds.
        """
        joints = list(zip(sides, (*sides[1:], sides[0]), strict=True))
        if any(asker.flags & holder.held_flags & _SHARED for asker, holder in joints):
            return None
        locks = [self._run.locks[side.held] for side in sides]
        doubts = [self._gate(sides, locks), *map(self._guard, sides), *map(self._system_lock, sides)]
        doubts.append(self._unseen_gate(sides))
        if len({side.thread for side in sides}) == 1:
            doubts.append(self._one_thread(sides[0].thread, locks))
        else:
            doubts += [self._unshared(self._run.locks[a.lock]) for a, b in joints if a.thread == b.thread]
        doubts += [self._identity(asker, holder) for asker, holder in joints]
        return min(filter(None, doubts), key=lambda doubt: doubt.rank, default=Rating("error"))

    def could_be_contended(self, guard: Order) -> bool:
        """Returns whether a second thread could have reached a one-time guard while its initializer ran."""
        others = self._python_threads[self._run.threads[guard.thread].process]
        if not self._run.sites[guard.held_site].frames or self.importing(guard.held_site):
            return False
        lives = (other.whole_life for other in others if other.id != guard.thread)
        return any(start <= guard.time and end >= guard.held_since for start, end in lives)

    def importing(self, site: int) -> bool:
        if site not in self._imports:
            self._imports[site] = any(map(in_import, self._run.sites[site].frames))
        return self._imports[site]

    def _gate(self, sides: Sequence[Order], locks: Sequence[Lock]) -> Rating | None:
        """Lowers a cycle whose sides are kept apart by a further lock, or by the GIL."""
        for one, other in combinations(sides, 2):
            for node, shared in one.gates:
                if (node, False) in other.gates or (not shared and (node, True) in other.gates):
                    return Rating(
                        "info", "Both orders were taken under one further lock, which keeps them apart."
                    )
        # A blocked thread gets a Python lock before it gets the GIL back, so the GIL is no gate for those.
        native = not any(lock.kind == Kind.GIL or lock.kind.traits.threading_object for lock in locks)
        if native and all(side.gil_unbroken for side in sides):
            return Rating(
                "info", "Each side held the GIL from its first lock to its second, which keeps them apart."
            )
        return None

    def _unseen_gate(self, sides: Sequence[Order]) -> Rating | None:
        """Lowers a cycle that may have a gate which was taken before the watching began."""
        unseen = [self._holds_unseen(side) for side in sides]
        others = [len(side.gates) > (self._run.locks[side.held].kind != Kind.GIL) for side in sides]
        if not any(unseen) or sum(a or b for a, b in zip(unseen, others, strict=True)) < 2:
            return None
        return Rating(
            "warning",
            "One side had a lock from before the watching began, which may keep the two orders apart.",
        )

    def _holds_unseen(self, order: Order) -> bool:
        return any(start <= order.time <= end for start, end in self._run.unseen_holds.get(order.thread, ()))

    def _guard(self, side: Order) -> Rating | None:
        """Lowers a cycle through a guard that no second thread could have reached."""
        if not self._run.locks[side.held].kind.traits.initializer or self.could_be_contended(side):
            return None
        return Rating(
            "info", "The initializer wasn't seen to run outside an import, beside another Python thread."
        )

    def _system_lock(self, side: Order) -> Rating | None:
        """Lowers a cycle through a lock of the import system or the loader, which every program takes."""
        frames = self._run.sites[side.held_site].frames
        if self._run.locks[side.held].kind.traits.threading_object:
            taker = next((f for f in frames if f.python or f.owner == Owner.PROGRAM), None)
            if taker and in_import(taker):
                return Rating("info", "One lock is importlib's own, which breaks its deadlocks by itself.")
        elif any((frame.library or "").startswith("ld-") for frame in frames[:3]):
            return Rating(
                "warning", "One side ran while a library was being loaded, which happens only once."
            )
        return None

    def _identity(self, asker: Order, holder: Order) -> Rating | None:
        """Lowers a cycle where the lock that one side asked for may not be the object that the next held."""
        lock = self._run.locks[asker.lock]
        if _is_fixed(lock) or asker.flags & holder.held_flags & _PROVEN:
            return None
        if asker.one_hold and (asker.thread, asker.time) == (holder.thread, holder.held_since):
            return None
        if {(asker.site, holder.held_site), (holder.held_site, asker.site)} & lock.contended_sites:
            return None
        name = lock_phrase(lock)
        if min(asker.times, holder.times) < REPEATED_COUNT:
            return Rating("info", f"Nothing shows that {name} was one object, not two at the same address.")
        few = max(self._locks_taken[asker.site], self._locks_taken[holder.held_site]) <= FEW_LOCKS
        return Rating(
            "error" if few else "warning",
            f"The creation of {name} was not seen. It counts as one object since it was taken at the same "
            "places again and again" + ("." if few else ", but those places take many other locks too."),
        )

    def _one_thread(self, thread: int, locks: Sequence[Lock]) -> Rating | None:
        """Rates a cycle whose orders were all made by one thread."""
        others = [lock for lock in locks if lock.kind != Kind.GIL]
        if len(others) == len(locks):
            return Rating("info", "Only one thread took these orders.")
        if all(other.id == thread for other in self._python_threads[self._run.threads[thread].process]):
            return Rating("info", "The process had no other Python thread.")
        return next(filter(None, map(self._unshared, others)), None) or Rating(
            "error", "One thread took both orders. It takes a second one on the same path to hang."
        )

    @staticmethod
    def _unshared(lock: Lock) -> Rating | None:
        """Lowers a cycle where one thread holds and asks for a lock that no second thread ever took."""
        if _is_fixed(lock) or lock.several_threads:
            return None
        return Rating("info", f"Only one thread ever took {lock_phrase(lock)}.")

    @cached_property
    def _python_threads(self) -> dict[int, list[RunThread]]:
        threads = defaultdict(list)
        for thread in self._run.threads:
            if thread.python:
                threads[thread.process].append(thread)
        return threads

    @cached_property
    def _locks_taken(self) -> Counter[int]:
        """The number of different locks that each site took."""
        rows = self._run.orders
        pairs = [
            rows[a].astype(np.int64) << 32 | rows[b] for a, b in (("site", "lock"), ("held_site", "held"))
        ]
        return Counter((np.unique(np.concatenate(pairs)) >> 32).tolist())


def _is_fixed(lock: Lock) -> bool:
    """Returns whether the lock's address surely stands for one object throughout."""
    return lock.static or lock.kind == Kind.GIL
