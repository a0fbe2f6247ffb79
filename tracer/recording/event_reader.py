"""Turns a source's raw events and orders into the trace's tables: in order of time, with thread ids."""

from __future__ import annotations

import time
from collections import deque

import numpy as np

from ...tracefile.events import ADDRESS_MASK, EVENT, Type
from ...tracefile.kinds import Kind
from ...tracefile.recording import Sink, Table
from ...tracefile.records import LockName
from ..sources import abi
from ..sources.source import Source
from .image import Image
from .notes import NoteReader
from .order_writer import OrderWriter
from .tree import Tree

_RAW = np.dtype(abi.struct("event"))
# A thread can be preempted between reading the clock and writing its event. One that is later than
# this gets the time of the last event that went out.
_REORDER_NS = 100_000_000
_TAKE_SNAPSHOTS = 0xFFFFFFFE  # as a LABEL's depth, it is a request: see gilscope/labels.py
_MAX_QUEUED_EVENTS = 1_000_000  # beyond that they wait in the ring, which counts what it must drop


def _join(tables: list[Table], dtype: np.dtype[np.void]) -> Table:
    """Concatenates tables as raw bytes, since numpy would copy them field by field."""
    raw = [table.view(f"V{dtype.itemsize}") for table in tables]
    return np.concatenate(raw).view(dtype) if raw else np.empty(0, dtype)


class EventReader:
    """Reads the rings of events and orders. One thread calls `drain`, and another all the rest."""

    def __init__(self, source: Source, tree: Tree, notes: NoteReader, sink: Sink) -> None:
        self.events = self.lost = 0
        self.written_until = 0  # all events up to this time have gone out
        self.snapshots_wanted = False  # by `gilscope.tracing`. The reader clears it.
        self._source, self._tree, self._notes, self._sink = source, tree, notes, sink
        self._event_ring, self._order_ring = source.ring("events"), source.ring("orders")
        self._drained: deque[tuple[Table, int]] = deque()  # with the time up to which the ring is empty
        self._orders: deque[list[bytes]] = deque()
        self._order_writer = OrderWriter(sink, self._image, self._thread_ids)
        self._pending = np.empty(0, _RAW)
        self._ended_threads: deque[tuple[int, Image, int]] = deque()

    def drain(self) -> None:
        """Empties the rings into memory, which must not wait while a stack is named."""
        if sum(len(batch) for batch, _ in list(self._drained)) < _MAX_QUEUED_EVENTS:
            now = time.monotonic_ns()
            batch = self._event_ring.drain_fixed(_RAW)
            self._drained.append((batch, now))
        if len(self._orders) < 256 and (orders := [bytes(raw) for raw in self._order_ring.drain()]):
            self._orders.append(orders)

    def write(self, everything: bool = False) -> Table:
        """Writes the events that no other can still overtake, and returns their raw records."""
        batches = [self._drained.popleft() for _ in range(len(self._drained))]
        orders = [raw for _ in range(len(self._orders)) for raw in self._orders.popleft()]
        self._notes.read()  # every image in them is older than they are
        if orders:
            self._order_writer.add(orders)
        for gap in self._source.new_losses():
            self._sink.add(gap)
            self.lost += gap.lost
            self._order_writer.note_gap(gap)
        raw = _join([self._pending, *(batch for batch, _ in batches)], _RAW)
        limit = batches[-1][1] - _REORDER_NS if batches else self.written_until
        raw = np.take(raw, np.argsort(raw["time"], kind="stable"))  # which copies raw bytes too
        count = len(raw) if everything else int(np.searchsorted(raw["time"], limit))
        raw, self._pending = raw[:count], raw[count:]
        labels = np.flatnonzero(raw["type"] == Type.LABEL)
        if len(requests := labels[raw["arg"][labels] == _TAKE_SNAPSHOTS]):
            raw, self.snapshots_wanted = np.delete(raw, requests), True
        raw = self._order_writer.follow(raw, None if everything else limit)
        events, count = self._convert(raw), len(raw)
        self.written_until = max(self.written_until, limit, int(events["time"][-1]) if count else 0)
        self._sink.add_events(events)
        self.events += count
        return raw

    def insert(self, image: Image, type_: Type, lock: int, kind: Kind) -> None:
        """Adds an event that the recorder itself has found out, on the process's first thread."""
        event = abi.struct("event")(time.monotonic_ns(), lock, 0, image.pid, image.key, 0, 0, type_, kind)
        self._drained.appendleft((np.frombuffer(event, _RAW), self.written_until))

    def upcoming(self) -> Table:
        """Returns the raw records that are still held back, in order of time."""
        return self._pending

    def _convert(self, raw: Table) -> Table:
        events = np.empty(len(raw), EVENT)
        if not len(raw):
            return events
        for name in ("lock", "site", "arg", "flags", "type", "kind"):
            events[name] = raw[name]
        events["time"] = np.maximum(raw["time"], self.written_until)
        events["thread"] = self._thread_ids(raw["image"], raw["tid"])
        for index in np.flatnonzero(raw["type"] == Type.FORK):
            events["arg"][index] = self._image(raw["arg"][index]).record.id
        woken = np.flatnonzero((raw["type"] == Type.WOKEN) & (raw["arg"] != 0))
        wakers, which = np.unique(raw["arg"][woken], return_inverse=True)
        events["arg"][woken] = np.array([self._tree.thread_id(tid) for tid in wakers.tolist()])[which]
        for event in raw[raw["type"] == Type.THREAD_EXIT]:
            self._ended_threads.append((int(event["time"]), self._image(event["image"]), int(event["tid"])))
        self._name_locks(raw)
        return events

    def forget_threads(self, before: int) -> None:
        while self._ended_threads and self._ended_threads[0][0] < before:
            _, image, tid = self._ended_threads.popleft()
            image.forget_thread(tid)

    def _image(self, key: int) -> Image:
        return self._tree.image(int(key), self.written_until)

    def _thread_ids(self, images: np.ndarray, tids: np.ndarray) -> np.ndarray:
        keys = images.astype(np.uint64) << np.uint64(32) | tids
        distinct = np.unique(keys[np.append(True, keys[1:] != keys[:-1])])
        ids = [self._image(key >> 32).thread(key & 0xFFFFFFFF).id for key in distinct.tolist()]
        found: np.ndarray = np.take(np.array(ids, np.uint32), np.searchsorted(distinct, keys))
        return found

    def _name_locks(self, raw: Table) -> None:
        wanted = (raw["kind"] > Kind.GIL) & (raw["kind"] != Kind.IDLE) & (raw["type"] != Type.RELEASE)
        images, addresses = raw["image"][wanted], raw["lock"][wanted] & np.uint64(ADDRESS_MASK)
        for key in np.unique(images).tolist():
            image = self._image(key)
            own = np.unique(addresses[images == key])
            static = own[image.space.static_ranges().ravel().searchsorted(own, "right") % 2 == 1]
            for address in set(static.tolist()) - image.named_locks:
                image.named_locks.add(address)
                if name := image.space.name_static(address):
                    self._sink.add(LockName(image.record.id, address, name))
