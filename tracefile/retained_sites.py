"""The stacks that a flight recorder retains over a cut, kept as the compressed chunks that were written.

The kernel sends a Site only once, so a Site may go only when every process that used it has ended.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from . import fields
from .chunks import Parts, Payload
from .records import Thread

MAX_SITE_BYTES = 32 << 20  # compressed
_MAX_OVERDUE_SITES = 1 << 14
_MAX_REPACKED_CHUNKS = 4  # at each cut, to keep the cut short


class _SiteChunk(NamedTuple):
    ids: list[int]
    payload: Payload


class RetainedSites:
    """Keeps chunks of Sites, and knows which processes have used each Site."""

    def __init__(self) -> None:
        self._chunks: list[_SiteChunk] = []
        self._by_process: dict[int, set[int]] = defaultdict(set)
        self._by_thread: dict[int, set[int]] = defaultdict(set)  # of threads whose records have not come yet
        self._orphans: set[int] = set()  # sites whose users have all ended
        self._overdue: dict[int, None] = {}  # orphans whose Site has not come yet, the oldest first

    def add(self, ids: list[int], payload: Payload) -> None:
        self._chunks.append(_SiteChunk(ids, payload))
        self._orphans.difference_update(ids)
        for site in self._overdue.keys() & ids:
            del self._overdue[site]
            self._orphans.add(site)

    def note_use(self, process: int, sites: Iterable[int]) -> None:
        self._by_process[process].update(sites)

    def note_use_by_unknown_thread(self, thread: int, site: int) -> None:
        self._by_thread[thread].add(site)

    def payloads(self) -> Iterator[Payload]:
        return (chunk.payload for chunk in self._chunks)

    def end_processes(self, ended: Set[int], threads: Mapping[int, Thread]) -> None:
        """Marks the sites that only these processes have used, so that `trim` may drop them."""
        for thread in self._by_thread.keys() & threads.keys():
            self._by_process[threads[thread].process] |= self._by_thread.pop(thread)
        for process in self._by_process.keys() & ended:
            self._orphans |= self._by_process.pop(process)
        self._orphans.difference_update(*self._by_process.values(), *self._by_thread.values())

    def trim(self, *, needed: set[int], preferred: set[int]) -> bool:
        """Drops the orphans that are not `needed`. Returns False if others had to go too, for lack of room.

        The chunks that hold a `needed` or a `preferred` site are then the last to go.
        """
        before = self._stored()
        self._overdue = dict.fromkeys([*self._overdue, *(self._orphans - before)][-_MAX_OVERDUE_SITES:])
        self._drop(self._orphans - needed)
        excess_bytes = sum(len(chunk.payload.data) for chunk in self._chunks) - MAX_SITE_BYTES
        if excess_bytes > 0:
            self._free(excess_bytes, needed | preferred)
        stored = self._stored()
        self._orphans &= stored
        dropped = before - stored
        for sites in (*self._by_process.values(), *self._by_thread.values()):
            sites -= dropped
        return excess_bytes <= 0

    def _stored(self) -> set[int]:
        return {site for chunk in self._chunks for site in chunk.ids}

    def _drop(self, unwanted: set[int]) -> None:
        """Drops the chunks that hold only unwanted sites, and packs anew a few that hold mostly such."""
        kept: list[_SiteChunk] = []
        repacks_left = _MAX_REPACKED_CHUNKS
        for chunk in reversed(self._chunks):
            wanted = set(chunk.ids) - unwanted
            unwanted.update(chunk.ids)  # an older Site with the same id is replaced
            if wanted and 2 * len(wanted) <= len(chunk.ids) and repacks_left:
                repacks_left -= 1
                sites = {site.id: site for site in fields.read_sites(Parts(chunk.payload.data).summary(), {})}
                packed = fields.pack_sites([site for site in sites.values() if site.id in wanted])
                kept += map(_SiteChunk._make, packed)
            elif wanted:
                kept.append(chunk)
        self._chunks = kept[::-1]

    def _free(self, size: int, in_use: set[int]) -> None:
        """Drops chunks of at least `size` bytes: the oldest first, and those with a site in use last."""
        chunks, dropped = self._chunks, set()
        for index in sorted(range(len(chunks)), key=lambda index: not in_use.isdisjoint(chunks[index].ids)):
            if size > 0:
                size -= len(chunks[index].payload.data)
                dropped.add(index)
        self._chunks = [chunk for index, chunk in enumerate(chunks) if index not in dropped]
