"""Translates the numbers of processes, threads, locks and sites, in each of the model's dataclasses.

That is needed when a recording joins a Run, and when a live analysis forgets what has ended.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..model import (
    BlockedWithGil,
    Convoy,
    Held,
    LongHold,
    RareEvent,
    RunGilState,
    RunSnapshot,
    RunThreadState,
    Waiting,
)


class Lookup(Protocol):
    """Gives the new number for an old one, or an array of them for an array. An array is such a thing."""

    def __getitem__(self, old: Any, /) -> Any: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Renumbering:
    """The new number for each old one. Each method returns a translated copy of what it is given."""

    processes: Lookup
    threads: Lookup  # must map NOBODY to NOBODY, so an array has that as its last element
    locks: Lookup
    sites: Lookup
    shift_ns: int = 0  # is added to every time

    def process(self, old: int) -> int:
        return int(self.processes[old])

    def thread(self, old: int) -> int:
        return int(self.threads[old])

    def lock(self, old: int) -> int:
        return int(self.locks[old])

    def site(self, old: int) -> int:
        return int(self.sites[old])

    def _holder(self, old: int | None) -> int | None:
        return None if old is None else self.thread(old)

    def _since(self, old: int | None) -> int | None:
        return None if old is None else old + self.shift_ns

    def held(self, old: Held) -> Held:
        return replace(
            old,
            thread=self.thread(old.thread),
            lock=self.lock(old.lock),
            site=self.site(old.site),
            since=self._since(old.since),
        )

    def waiting(self, old: Waiting) -> Waiting:
        return replace(
            old,
            thread=self.thread(old.thread),
            lock=self.lock(old.lock),
            site=self.site(old.site),
            since=self._since(old.since),
            holder=self._holder(old.holder),
        )

    def rare_event(self, old: RareEvent) -> RareEvent:
        """Returns the translated event. Its `children` are the recording's ids, and stay as they are."""
        return replace(
            old,
            thread=self.thread(old.thread),
            time=old.time + self.shift_ns,
            last=old.last + self.shift_ns,
            site=self.site(old.site),
            lock=None if old.lock is None else self.lock(old.lock),
            held=tuple(map(self.held, old.held)),
            others=tuple(map(self.held, old.others)),
        )

    def snapshot(self, old: RunSnapshot) -> RunSnapshot:
        return replace(
            old,
            process=self.process(old.process),
            time=old.time + self.shift_ns,
            threads=tuple(map(self._thread_state, old.threads)),
            gils=tuple(map(self._gil_state, old.gils)),
        )

    def _thread_state(self, old: RunThreadState) -> RunThreadState:
        return replace(
            old,
            thread=self.thread(old.thread),
            site=self.site(old.site),
            waits_for=old.waits_for and self.waiting(old.waits_for),
            holds=tuple(map(self.held, old.holds)),
        )

    def _gil_state(self, old: RunGilState) -> RunGilState:
        return replace(old, lock=self.lock(old.lock), holder=self._holder(old.holder))

    def long_hold(self, old: LongHold) -> LongHold:
        return replace(
            old,
            lock=self.lock(old.lock),
            thread=self.thread(old.thread),
            site=self.site(old.site),
            time=old.time + self.shift_ns,
            waiters=set(map(self.thread, old.waiters)),
        )

    def blocked_with_gil(self, old: BlockedWithGil) -> BlockedWithGil:
        return replace(
            old,
            lock=self.lock(old.lock),
            thread=self.thread(old.thread),
            site=self.site(old.site),
            time=old.time + self.shift_ns,
            holder=self._holder(old.holder),
            holder_site=self.site(old.holder_site),
        )

    def convoy(self, old: Convoy) -> Convoy:
        return replace(
            old,
            lock=self.lock(old.lock),
            waiter=self.thread(old.waiter),
            holder=self._holder(old.holder),
            site=self.site(old.site),
            time=old.time + self.shift_ns,
            last=old.last + self.shift_ns,
        )
