"""Rates one cycle in the lock order. docs/findings.md gives these rules in prose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ....tracefile.events import Flag
from ....tracefile.kinds import Kind
from ....tracefile.orders import KEPT_EXAMPLES, REPEATED_COUNT
from ....tracefile.records import Owner
from ...model import Lock, Run, RunThread
from ...stacks import in_import
from ..finding import SEVERITIES, Severity
from .classes import LockClasses
from .edges import Gate, Order

# A site that took more different locks than this may well be reusing an address.
FEW_LOCKS = KEPT_EXAMPLES - 1
_SHARED, _PROVEN = int(Flag.SHARED), int(Flag.PROVEN)  # plain ints: IntFlag's operators are slow


class Rating(NamedTuple):
    """How severe a cycle is."""

    severity: Severity
    reason: str = ""  # why it is less than an error, or what an error rests on
    unrated: bool = False  # a stack that could have made it an error was lost

    @property
    def rank(self) -> int:
        return SEVERITIES.index(self.severity)


class CycleRater:
    """Rates cycles. A cycle is an error, unless one of the rules here returns a lower Rating."""

    def __init__(self, run: Run, same_threads: Mapping[int, int] | None = None) -> None:
        """`same_threads` maps threads to the one of another process that they count as."""
        self._run, self._same_threads = run, same_threads or {}
        self._system_doubts: dict[tuple[int, Kind], Rating | None] = {}
        self._imports: dict[int, bool] = {}
        self.classes = LockClasses(run)

    def actor(self, order: Order) -> int:
        """Returns the thread that an order counts as made by."""
        return self._same_threads.get(order.thread, order.thread)

    def has_company(self, order: Order) -> bool:
        """Returns whether the order's process had another Python thread."""
        others = self._python_threads[self._run.threads[order.thread].process]
        return any(other.id != order.thread for other in others)

    def is_under_gil(self, side: Order) -> bool:
        """Returns whether the GIL keeps this side apart from every other of which that is true."""
        # A blocked thread gets a Python lock before it gets the GIL back, so the GIL is no gate for those.
        kind = self._run.locks[side.held].kind
        return side.gil_unbroken and kind != Kind.GIL and not kind.traits.threading_object

    def rating_key(self, order: Order) -> Hashable:
        """Returns a key that two orders of one edge share only if just their thread and gates differ."""
        locks = self._run.locks
        held, lock = locks[order.held], locks[order.lock]
        return (
            (order.gil_unbroken, order.one_hold, order.times >= REPEATED_COUNT, self.has_company(order)),
            (self._holds_unseen(order), self.side_doubt(order)),
            (order.flags & (_SHARED | _PROVEN), order.held_flags & (_SHARED | _PROVEN)),
            0 if _is_fixed(held) and not held.kind.traits.initializer else order.held_site,
            0 if _is_fixed(lock) else order.site,
        )

    def rate(self, sides: Sequence[Order]) -> Rating | None:
        """Returns the cycle's rating, or None if its sides can't block each other.

        Each side asks for the lock that the next one holds.
        """
        joints = list(zip(sides, (*sides[1:], sides[0]), strict=True))
        if not all(can_block(asker, holder) for asker, holder in joints):
            return None
        locks = [self._run.locks[side.held] for side in sides]
        doubts = [self._gate(sides), self._unseen_gate(sides), *map(self.side_doubt, sides)]
        if len(set(map(self.actor, sides))) == 1:
            doubts.append(self._one_thread(sides, locks))
        has_gil = len(sides) == 2 and any(lock.kind == Kind.GIL for lock in locks)
        doubts += [self.joint_doubt(asker, holder, with_gil_alone=has_gil) for asker, holder in joints]
        return min(filter(None, doubts), key=lambda doubt: doubt.rank, default=Rating("error"))

    def side_doubt(self, side: Order) -> Rating | None:
        """Returns what lowers every cycle that has this side."""
        # A Lock is freed only because no other thread has it just then, so that proves nothing.
        if side.last_hold and not self._run.locks[side.held].kind.traits.threading_object:
            return Rating("info", "One side was destroying its lock, which no other thread may use by then.")
        return self.guard_doubt(side) or self._system_lock(side)

    def joint_doubt(self, asker: Order, holder: Order, *, with_gil_alone: bool = False) -> Rating | None:
        """Returns what lowers every cycle that has this joint, or what it rests on."""
        if asker.lock != holder.held:
            return self._class_only(asker, holder)
        unshared = self.actor(asker) == self.actor(holder) and self._unshared(self._run.locks[asker.lock])
        doubts = [
            unshared or None,
            self._identity(asker, holder, with_gil_alone),
            self._pool(holder, with_gil_alone),
        ]
        return min(filter(None, doubts), key=lambda doubt: doubt.rank, default=None)

    def guard_doubt(self, side: Order) -> Rating | None:
        """Lowers a cycle through a guard that no second thread could have reached while it was held."""
        if not self._run.locks[side.held].kind.traits.initializer:
            return None
        others = self._python_threads[self._run.threads[side.thread].process]
        lives = (other.whole_life for other in others if other.id != side.thread)
        if self.importing(side.held_site) or not any(
            a <= side.time and b >= side.held_since for a, b in lives
        ):
            return Rating(
                "info", "The initializer wasn't seen to run outside an import, beside another Python thread."
            )
        if not self._run.sites[side.held_site].frames:
            reason = "The initializer's stack was lost. It is harmless only if it ran inside an import."
            return Rating("warning", reason, unrated=True)
        return None

    def importing(self, site: int) -> bool:
        if site not in self._imports:
            self._imports[site] = any(map(in_import, self._run.sites[site].frames))
        return self._imports[site]

    def _gate(self, sides: Sequence[Order]) -> Rating | None:
        """Lowers a cycle whose sides are kept apart by a further lock, or by the GIL."""
        if shared_gate(side.gates for side in sides) is not None:
            return Rating("info", "Both orders were taken under one further lock, which keeps them apart.")
        if all(map(self.is_under_gil, sides)):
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

    def _system_lock(self, side: Order) -> Rating | None:
        if (key := (side.held_site, self._run.locks[side.held].kind)) not in self._system_doubts:
            self._system_doubts[key] = self._system_doubt(*key)
        return self._system_doubts[key]

    def _system_doubt(self, site: int, kind: Kind) -> Rating | None:
        """Lowers a cycle through a lock of the import system or the loader, which every program takes."""
        frames = self._run.sites[site].frames
        if kind.traits.threading_object:
            taker = next((f for f in frames if f.python or f.owner == Owner.PROGRAM), None)
            if taker and in_import(taker):
                return Rating("info", "One lock is importlib's own, which breaks its deadlocks by itself.")
        elif any((frame.library or "").startswith("ld-") for frame in frames[:3]):
            return Rating(
                "warning", "One side ran while a library was being loaded, which happens only once."
            )
        return None

    def _identity(self, asker: Order, holder: Order, with_gil_alone: bool) -> Rating | None:
        """Lowers a cycle where the lock that one side asked for may not be the object that the next held."""
        lock = self._run.locks[asker.lock]
        if _is_fixed(lock) or asker.flags & holder.held_flags & _PROVEN:
            return None
        if asker.one_hold and (asker.thread, asker.time) == (holder.thread, holder.held_since):
            return None
        if {(asker.site, holder.held_site), (holder.held_site, asker.site)} & lock.contended_sites:
            return None
        name, sites = f"the {lock.kind.traits.noun}", (asker.site, holder.held_site)
        few = max(len(self.classes.locks_taken(site)) for site in sites) <= FEW_LOCKS
        if min(asker.times, holder.times) >= REPEATED_COUNT:
            why = "it was taken at the same places again and again"
        elif not (why := self._why_one_class(*sites) if with_gil_alone else ""):
            return Rating("info", f"Nothing shows that {name} was one object, not two at the same address.")
        return Rating(
            "error" if few else "warning",
            f"The creation of {name} was not seen. Both sides are inferred to have the same one, since {why}."
            + ("" if few else " But those places take many other locks too."),
        )

    def _why_one_class(self, asked_at: int, taken_at: int) -> str:
        """Returns the evidence that two sites with one address take one class of lock, if there is any.

        With the GIL as the other lock, that is enough: the first object that two threads share can hang.
        """
        classes = self.classes
        one, other = classes.taker(asked_at), classes.taker(taken_at)
        if one is None or other is None:
            return "its address is the same, and a stack that could tell more was lost"
        first, second = classes.class_name(asked_at), classes.class_name(taken_at)
        if first and first == second:
            return f"methods of {first} take it at one address"
        if classes.shared_addresses(asked_at, taken_at) > 1:
            return "their functions had other locks in common too"
        if one.library == other.library and not (first and second):
            return f"code in {one.library} takes it at one address"
        return ""

    def _pool(self, holder: Order, with_gil_alone: bool) -> Rating | None:
        """Lowers a cycle of the GIL with an object that something may lend to one thread at a time."""
        if (
            not with_gil_alone
            or _is_fixed(self._run.locks[holder.held])
            or not self.classes.is_pooled(holder.held_site)
        ):
            return None
        return Rating(
            "warning",
            "Threads took turns with several such locks and never met on one, as with a pool's objects. It "
            "hangs only if two threads use one of them at once.",
        )

    def _class_only(self, asker: Order, holder: Order) -> Rating:
        """Rates a cycle whose sides had two objects of one class."""
        if not any(self._run.locks[lock].several_threads for lock in (asker.lock, holder.held)):
            return Rating("info", "The sides had two objects of one class, and no thread shared either.")
        return Rating(
            "warning",
            "The sides had two objects, which are inferred from their functions to be of one class. It takes "
            "one object that both use to hang.",
        )

    def _one_thread(self, sides: Sequence[Order], locks: Sequence[Lock]) -> Rating | None:
        """Rates a cycle whose orders were all made by one thread."""
        others = [lock for lock in locks if lock.kind != Kind.GIL]
        if len(others) == len(locks):
            return Rating("info", "Only one thread took these orders.")
        if not any(map(self.has_company, sides)):
            return Rating("info", "The process had no other Python thread.")
        return next(filter(None, map(self._unshared, others)), None) or Rating(
            "error", "One thread took both orders. It takes a second one on the same path to hang."
        )

    @staticmethod
    def _unshared(lock: Lock) -> Rating | None:
        """Lowers a cycle where one thread holds and asks for a lock that no second thread ever took."""
        if _is_fixed(lock) or lock.several_threads:
            return None
        return Rating("info", f"Only one thread ever took that {lock.kind.traits.noun}.")

    @cached_property
    def _python_threads(self) -> dict[int, list[RunThread]]:
        threads = defaultdict(list)
        for thread in self._run.threads:
            if thread.python:
                threads[thread.process].append(thread)
        return threads


def can_block(asker: Order, holder: Order) -> bool:
    """Returns whether the one's request has to wait for the other's hold, which two readers don't."""
    return not asker.flags & holder.held_flags & _SHARED


def shared_gate(sides: Iterable[Iterable[Gate]]) -> int | None:
    """Returns a node that two sides both held, and not both as its readers, given each side's gates."""
    read_only: dict[int, bool] = {}
    for gates in sides:
        for node, shared in gates:
            if node in read_only and not (shared and read_only[node]):
                return node
        read_only.update(gates)
    return None


def _is_fixed(lock: Lock) -> bool:
    """Returns whether the lock's address surely stands for one object throughout."""
    return lock.static or lock.kind == Kind.GIL
