"""Chooses which deep requests are written: those that were made while their thread had holds set aside.

A thread that takes N locks, one inside the other, makes N * N / 2 edges. So each request and each hold is
kept here only once, and a hold has the range of the requests that it lasted through. A request is written
when it turns out to be on a cycle, with its holds, so that the analysis sees its gates too. Of requests that
are alike, a few are enough.

A *node* stands for one lock object of one image. It is the lock's tagged address, with the address scrambled.
"""

from __future__ import annotations

import struct
import time
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from ...tracefile.arrays import Column, digest, last_of_each
from ...tracefile.events import ADDRESS_MASK
from ...tracefile.graphs import NO_CYCLE, cycle_components
from ...tracefile.kinds import Kind, trait_array
from ...tracefile.orders import KEPT_EXAMPLES, edge_rows
from ...tracefile.recording import Table
from ...tracefile.records import Gap
from ..sources import abi
from .set_aside import OpenHold

HOLD = np.dtype(abi.struct("hold"))
MAX_ROWS = 1 << 20  # in each table, once the locks that no longer exist have been forgotten
MAX_WRITTEN_HOLDS = 1024  # in one request: so many that may be gates of its cycle, and so many others
_MIN_NEW_BYTES = 4 << 20  # before the tables are thinned again
_PAUSE_FACTOR = 20  # After a search, none follows for this many times its cost.
_MIN_PAUSE_S = 0.2
_DROPS_GIL = trait_array(lambda traits: traits.drops_gil)

_EDGE = np.dtype([("source", "u8"), ("target", "u8"), ("site", "u8"), ("time", "i8"), ("thread", "u4")])
_HELD = np.dtype([("image", "u4"), ("hold", HOLD), ("first", "i8"), ("end", "i8")])  # with a range of serials
_HELD_ROW = struct.Struct(f"=I{HOLD.itemsize}sqq")
_REQUEST = np.dtype(
    [
        ("image", "u4"),
        ("hold", HOLD),
        ("serial", "i8"),
        ("thread", "u4"),
        ("count", "u4"),
        ("places", "u8"),  # SetAside.places
        ("written", "?"),
    ]
)


def _node(images: Column, locks: Column) -> Column:
    result: Column = locks ^ digest([images]) >> np.uint64(16)
    return result


def _nodes(table: Table) -> Column:
    return _node(table["image"], table["hold"]["lock"])


def packed_hold(image: int, hold: OpenHold, end: int) -> bytes:
    """Returns a row of the table of holds. `end` is the serial number of the first request after the hold."""
    return _HELD_ROW.pack(image, hold[0], hold[2], end)


class DeepOrders:
    """Keeps the deep requests with their holds, and the edges of all other orders. A cycle may have both."""

    def __init__(self) -> None:
        self._edges, self._requests, self._holds = bytearray(), bytearray(), bytearray()  # tables
        self._has_news = False
        self._next_search = 0.0
        self._thin_at = _MIN_NEW_BYTES
        self._forgotten, self._has_told = 0, False

    def add_written(self, rows: Table, images: Column) -> None:
        """Takes order rows that have been written, with the key of each one's image."""
        plain = edge_rows(rows)[0]
        rows, images, edges = rows[plain], images[plain], np.empty(len(plain), _EDGE)
        edges["source"], edges["target"] = _node(images, rows["held"]), _node(images, rows["lock"])
        edges["site"], edges["time"], edges["thread"] = rows["site"], rows["time"], rows["thread"]
        self._edges += edges.tobytes()
        self._has_news |= bool(len(edges))

    def add_requests(self, heads: Table, threads: Column, numbered: Table) -> None:
        """Takes deep requests: each one's `struct order`, its thread's id, and its `serial` and `places`."""
        rows = np.zeros(len(heads), _REQUEST)
        rows["image"], rows["hold"], rows["count"] = heads["image"], heads["request"], heads["count"]
        rows["thread"], rows["serial"], rows["places"] = threads, numbered["serial"], numbered["places"]
        self._requests += rows.tobytes()
        self._has_news |= bool(len(rows))

    def add_listed_holds(self, images: Column, holds: Table, serials: Column) -> None:
        """Takes the holds that came with the deep requests of these serial numbers."""
        rows = np.empty(len(holds), _HELD)
        rows["image"], rows["hold"], rows["first"], rows["end"] = images, holds, serials, serials + 1
        self._holds += rows.tobytes()

    def add_hold(self, image: int, hold: OpenHold, end: int) -> None:
        """Takes a hold that was set aside, and has ended before the request with the serial number `end`."""
        if hold[2] < end:
            self._holds += packed_hold(image, hold, end)

    def is_due(self, *, at_end: bool) -> bool:
        """Returns whether to call `search` now."""
        if self._size() > self._thin_at and not at_end:
            return True
        return self._has_news and bool(self._requests) and (at_end or time.monotonic() >= self._next_search)

    def search(self, open_holds: bytes) -> list[tuple[Table, Table]]:
        """Returns the requests to write, each with its holds. `open_holds` are from `packed_hold`."""
        start = time.thread_time()
        edges, holds = (
            np.frombuffer(bytes(self._edges), _EDGE),
            np.frombuffer(self._holds + open_holds, _HELD),
        )
        requests = np.frombuffer(bytes(self._requests), _REQUEST)
        requests = requests[np.argsort(requests["serial"], kind="stable")]
        found = list(_Graph(edges, requests, holds).examples()) if len(requests) else []
        self._requests = bytearray(requests.tobytes())
        if self._size() > self._thin_at:
            self._thin(edges, requests, holds[: len(self._holds) // _HELD.itemsize])
        self._has_news = False
        self._next_search = time.monotonic() + max(_MIN_PAUSE_S, _PAUSE_FACTOR * (time.thread_time() - start))
        return found

    def new_gap(self) -> Gap | None:
        """Returns a Gap the first time that a cycle through a deep request may have been missed."""
        if self._has_told or not (self._forgotten and self._requests):
            return None
        self._has_told, now = True, time.monotonic_ns()
        cause = f"the orders of a thread with many locks were checked against only {MAX_ROWS:,} others"
        return Gap(None, cause, now, now, self._forgotten)

    def _size(self) -> int:
        return len(self._edges) + len(self._requests) + len(self._holds)

    def _thin(self, edges: Table, requests: Table, holds: Table) -> None:
        """Forgets the locks that have a successor at their address, and then the oldest rows, if need be."""
        nodes = [edges["source"], edges["target"], _nodes(requests), _nodes(holds)]
        times = [edges["time"], edges["time"], requests["hold"]["since"], holds["hold"]["since"]]
        used = np.concatenate(nodes)[np.argsort(np.concatenate(times), kind="stable")]
        living = used[last_of_each(used & np.uint64(ADDRESS_MASK))]
        sources, targets, asked, held = (np.isin(column, living) for column in nodes)
        edges, requests = edges[sources & targets], requests[asked]
        edges = edges[last_of_each(edges["source"], edges["target"], edges["site"])]
        first, end = np.searchsorted(requests["serial"], [holds["first"], holds["end"]])
        holds = holds[held & (first < end)]
        self._forgotten += max(0, len(edges) - MAX_ROWS)
        # A request may only be kept with all its holds, since one of them may be its gate.
        if len(requests) > MAX_ROWS or len(holds) > 4 * MAX_ROWS:
            self._forgotten += len(requests) // 2
            requests = requests[len(requests) // 2 :]
            holds = holds[holds["end"] > requests["serial"][0]]
        kept = edges[-MAX_ROWS:], requests, holds
        self._edges, self._requests, self._holds = (bytearray(table.tobytes()) for table in kept)
        self._thin_at = 2 * self._size() + _MIN_NEW_BYTES


def _range_edges(first: Column, end: Column, size: int) -> Iterator[tuple[Column, Column]]:
    """Yields the edges by which each range reaches just its own members, of `size` in all.

    Vertices 1 to 2 * size are a segment tree, whose leaves begin at `size`. The ranges' own vertices follow.
    """
    # Nested holds end together. Each then reaches the next one's range, and needs only the rest of its own.
    order = np.lexsort((first, end))
    own, low, high = 2 * size + order, first[order] + size, end[order] + size
    nested = np.flatnonzero(high[1:] == high[:-1])
    high[nested] = low[nested + 1]
    yield own[nested], own[nested + 1]
    is_used = np.zeros(2 * size, bool)
    while len(left := np.flatnonzero(low < high)):
        own, low, high = own[left], low[left], high[left]
        for is_odd, vertices in (low & 1 == 1, low), (high & 1 == 1, high - 1):
            is_used[vertices[is_odd]] = True
            yield own[is_odd], vertices[is_odd]
        low, high = (low + 1) >> 1, high >> 1
    inner = np.flatnonzero(is_used[:size])
    while len(inner):
        children = np.concatenate([2 * inner, 2 * inner + 1])
        yield children >> 1, children
        inner = children[(children < size) & ~is_used[children]]
        is_used[inner] = True


class _Graph:
    """The whole lock order, in which a lock reaches a deep request through the range of its hold."""

    def __init__(self, edges: Table, requests: Table, holds: Table) -> None:
        self._edges, self._requests, self._holds = edges, requests, holds
        self._first, self._end = np.searchsorted(requests["serial"], [holds["first"], holds["end"]])
        size = self._size = len(requests)
        self._first_lock = 2 * size + len(holds)
        nodes = [_nodes(holds), _nodes(requests), edges["source"], edges["target"]]
        numbers = np.unique(np.concatenate(nodes), return_inverse=True)[1] + self._first_lock
        self._held, self._asked, self._sources, self._targets = np.split(
            numbers, np.cumsum([len(column) for column in nodes[:-1]])
        )
        asked_kind = requests["hold"]["kind"].take(self._first, mode="clip")
        blocks = np.flatnonzero(~((holds["hold"]["kind"] == Kind.GIL) & _DROPS_GIL[asked_kind]))
        blocks = blocks[self._first[blocks] < self._end[blocks]]
        parts = [(self._held[blocks], 2 * size + np.arange(len(blocks)))]
        parts += _range_edges(self._first[blocks], self._end[blocks], size)
        parts += [(size + np.arange(size), self._asked), (self._sources, self._targets)]
        sources, targets = map(np.concatenate, zip(*parts, strict=True))
        on_cycle = cycle_components(sources, targets) != NO_CYCLE
        self._edge_on_cycle = on_cycle[len(on_cycle) - len(edges) :]
        self._request_on_cycle = on_cycle[len(on_cycle) - len(edges) - size :][:size]
        # Only the edges on cycles are searched. A vertex's successors begin at its start.
        sources, targets = sources[on_cycle], targets[on_cycle]
        self._starts = np.append(0, np.cumsum(np.bincount(sources))).tolist()
        self._successors = targets[np.argsort(sources, kind="stable")].tolist()

    def examples(self) -> Iterator[tuple[Table, Table]]:
        """Yields the requests on a few cycles of each sort, with their holds, and marks them as written."""
        requests, examples = self._requests, Counter[int]()
        for request, way_on, sort in self._candidates():
            if examples[sort] >= KEPT_EXAMPLES:
                continue
            examples[sort] += 1
            if requests["written"][request]:
                continue
            cycle = np.array([self._asked[request], *self._shortest_path(way_on, self._size + request)])
            members = cycle[(cycle >= self._size) & (cycle < 2 * self._size)] - self._size
            for member in members[~requests["written"][members]].tolist():
                requests["written"][member] = True
                yield requests[member : member + 1], self._holds_at(member, members, cycle)

    def _candidates(self) -> Iterator[tuple[int, int, int]]:
        """Returns the requests on cycles, each with a vertex at which its cycle goes on, and its sort.

        Those that are written come first, and then the latest. The latest one of a thread on a cycle is where
        that leaves the thread.
        """
        requests, edges, on_cycle = self._requests, self._edges, np.flatnonzero(self._request_on_cycle)
        # Each written edge that goes on from a lock is paired with the latest requests for that lock.
        by_lock = on_cycle[np.argsort(self._asked[on_cycle], kind="stable")]
        onward = np.flatnonzero(self._edge_on_cycle)
        low, high = (
            np.searchsorted(self._asked[by_lock], self._sources[onward], s) for s in ("left", "right")
        )
        pair, back = np.nonzero(np.arange(KEPT_EXAMPLES) < (high - low)[:, None])
        paired, onward = by_lock[high[pair] - 1 - back], onward[pair]
        is_one_thread = edges["thread"][onward] == requests["thread"][paired]

        request = np.append(paired, on_cycle)
        way_on = np.append(self._targets[onward], self._asked[on_cycle])
        way = np.append(digest([edges["site"][onward], is_one_thread]), np.zeros(len(on_cycle), np.uint64))
        chosen = requests[request]
        sort = digest([chosen["thread"], chosen["hold"]["site"], chosen["places"], way])
        order = np.lexsort((-request, ~chosen["written"]))
        return zip(request[order].tolist(), way_on[order].tolist(), sort[order].tolist(), strict=True)

    def _shortest_path(self, start: int, goal: int) -> list[int]:
        """Returns the vertices of a path through the fewest locks. Both ends are in one component."""
        before, queue = {start: start}, deque([start])
        while goal not in before:
            vertex = queue.popleft()
            for successor in self._successors[self._starts[vertex] : self._starts[vertex + 1]]:
                if successor not in before:
                    before[successor] = vertex
                    (queue.append if successor >= self._first_lock else queue.appendleft)(successor)
        path = [goal]
        while path[-1] != start:
            path.append(before[path[-1]])
        return path

    def _holds_at(self, request: int, members: Column, cycle: Column) -> Table:
        """Returns a request's holds. Of very many, later ones are left out unless its cycle needs them."""
        own = np.flatnonzero((self._first <= request) & (request < self._end))
        own = own[np.argsort(self._holds["hold"]["since"][own], kind="stable")]
        others = np.sort(members[members != request])
        is_shared = np.searchsorted(others, self._first) < np.searchsorted(others, self._end)
        gates = np.append(self._held[is_shared], self._sources[np.isin(self._targets, cycle)])
        is_needed = np.isin(self._held[own], cycle) | (self._holds["hold"]["kind"][own] == Kind.GIL)
        is_gate = np.isin(self._held[own], gates)
        for group in is_gate, ~is_gate:
            is_needed[np.flatnonzero(group)[:MAX_WRITTEN_HOLDS]] = True
        result: Table = self._holds["hold"][own[is_needed]]
        return result
