"""Keeps the holds that a thread's probes have set aside, because their own list is short: see bpf/holds.h.

A thread is *deep* while it has such holds, and so is a request that it makes then. Deep requests get *serial
numbers*, so the requests that one hold lasted through are a range of those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, islice

from ...tracefile.events import Flag
from ...tracefile.kinds import Kind
from ...tracefile.records import Hold
from ..sources import abi

_MAX_SHOWN = 1024  # in a snapshot, besides those that a thread has waited for
_FIRST_SERIALS = count(0, 1 << 32)

# A `struct hold`, its site, and the serial number of the first request that doesn't list it.
OpenHold = tuple[bytes, int, int]


class SetAside:
    """The holds that one thread has set aside in one span of being deep."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.next_serial = next(_FIRST_SERIALS)
        self.places = 0  # a hash of the distinct sites of its holds
        self._holds: dict[int, tuple[OpenHold, ...]] = {}  # by address. A reader may have one lock twice.
        self._sites: Counter[int] = Counter()
        self._waited_for: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._holds)

    def __iter__(self) -> Iterator[OpenHold]:
        return chain.from_iterable(self._holds.values())

    def add(self, address: int, site: int, hold: bytes) -> None:
        self._holds[address] = (*self._holds.get(address, ()), (hold, site, self.next_serial))
        self._sites[site] += 1
        if self._sites[site] == 1:
            self.places ^= site

    def release(self, address: int) -> OpenHold | None:
        """Ends the hold of the lock at this address and returns it, if there is one."""
        if not (holds := self._holds.pop(address, None)):
            return None
        if len(holds) > 1:
            self._holds[address] = holds[:-1]
        site = holds[-1][1]
        self._sites[site] -= 1
        if not self._sites[site]:
            self.places ^= site
        return holds[-1]

    def note_wait(self, address: int) -> None:
        if address in self._holds:
            self._waited_for.add(address)

    def shown(self) -> list[Hold]:
        """Returns the holds for a snapshot: the oldest, and those that a thread has waited for."""
        addresses = dict.fromkeys([*islice(self._holds, _MAX_SHOWN), *self._waited_for & self._holds.keys()])
        holds = (abi.struct("hold").from_buffer_copy(self._holds[address][0][0]) for address in addresses)
        return [Hold(h.lock, Kind(h.kind), h.site, h.since, bool(h.flags & Flag.SHARED)) for h in holds]
