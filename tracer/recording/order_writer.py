"""Turns a source's raw orders into the trace's order rows.

An order that lists all its holds is written at once. A deep one waits until the events have shown which of
the holds that were set aside it had, and then goes to deep_orders.py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from ...tracefile.arrays import Column
from ...tracefile.events import ADDRESS_MASK, ORDER, Flag, Type
from ...tracefile.kinds import Kind, trait_array
from ...tracefile.orders import is_remark
from ...tracefile.recording import Sink, Table
from ...tracefile.records import Gap
from ..sources import abi
from .deep_orders import HOLD, DeepOrders, packed_hold
from .image import Image
from .set_aside import SetAside

_HEAD = np.dtype(abi.struct("order"))
_UNLISTED_RELEASE = abi.CONSTANTS["UNLISTED_RELEASE"]
_INITIALIZER = trait_array(lambda traits: traits.initializer)
_WHOLE, _NO_REQUEST = -1, -2  # in place of a serial number


class _Orders(NamedTuple):
    """Raw orders as tables. The holds of one order are together, and the GIL is among them."""

    heads: Table
    threads: Column  # the id of each one's thread
    holds: Table
    owners: Column  # the index of each hold's order


def _rows(asked: Table, held: Table, threads: Column, counts: Column) -> Table:
    """Returns an order row for each pair of a request and a hold."""
    rows = np.empty(len(held), ORDER)
    rows["time"], rows["held_since"] = asked["since"], held["since"]
    rows["lock"], rows["held"] = asked["lock"], held["lock"]
    for name in ("site", "birth", "flags", "kind"):
        rows[name], rows[f"held_{name}"] = asked[name], held[name]
    rows["thread"], rows["count"] = threads, counts
    return rows


class OrderWriter:
    def __init__(
        self, sink: Sink, image_of: Callable[[int], Image], thread_ids: Callable[[Column, Column], Column]
    ) -> None:
        """`image_of` finds an image by its key, and `thread_ids` finds threads by their images and tids."""
        self._sink, self._image_of, self._thread_ids = sink, image_of, thread_ids
        self._waiting: list[tuple[int, bytes]] = []  # deep orders, with their times
        self._deep = DeepOrders()
        self._deep_images: dict[int, Image] = {}  # by key: those that have a deep thread
        self._lost_at = 0

    def add(self, records: list[bytes]) -> None:
        """Takes records from the ring of orders."""
        orders = self._parse(records)
        asked = orders.heads["request"]
        is_deep = (asked["kind"] == Kind.NONE) | ((orders.heads["deep_since"] != 0) & ~is_remark(asked))
        self._waiting += zip(asked["since"][is_deep].tolist(), compress(records, is_deep), strict=True)
        self._write(orders, ~is_deep)

    def note_gap(self, gap: Gap) -> None:
        """After a loss, nobody knows what the deep threads still hold, so their orders are dropped."""
        if gap.lost:
            self._lost_at = max(self._lost_at, gap.end)

    def follow(self, events: Table, until: int | None) -> Table:
        """Takes the raw events before `until`, or the last ones, and returns them as a trace has them."""
        self._waiting.sort()
        due = [record for time, record in self._waiting if until is None or time < until]
        del self._waiting[: len(due)]
        is_release = events["type"] == Type.RELEASE
        if due or self._deep_images:
            self._replay(self._parse(due), events, is_release)
            self._close_ended(until or 0)
        if self._deep.is_due(at_end=until is None):
            for request, held in self._deep.search(b"".join(self._open_holds())):
                self._sink.add_orders(_rows(request["hold"], held, request["thread"], request["count"]))
            if gap := self._deep.new_gap():
                self._sink.add(gap)
        unlisted = np.flatnonzero(is_release & (events["arg"] == _UNLISTED_RELEASE))
        events["arg"][unlisted] = 0
        of_no_hold = unlisted[events["kind"][unlisted] == Kind.NONE]
        return np.delete(events, of_no_hold) if len(of_no_hold) else events

    def _parse(self, records: list[bytes]) -> _Orders:
        size = _HEAD.itemsize
        heads = np.frombuffer(b"".join(record[:size] for record in records), _HEAD)
        holds = np.frombuffer(b"".join(record[size:] for record in records), HOLD)
        # take_gil reports the GIL as held already.
        with_gil = np.flatnonzero((heads["gil"]["lock"] != 0) & (heads["request"]["kind"] > Kind.GIL))
        owners = np.concatenate([np.repeat(np.arange(len(heads)), heads["depth"]), with_gil])
        together = np.argsort(owners, kind="stable")
        threads = self._thread_ids(heads["image"], heads["tid"]) if records else np.empty(0, np.uint32)
        return _Orders(
            heads, threads, np.concatenate([holds, heads["gil"][with_gil]])[together], owners[together]
        )

    def _write(self, orders: _Orders, chosen: Column) -> None:
        """Writes orders that list all their holds."""
        held = chosen[orders.owners]
        if len(owners := orders.owners[held]):
            heads = orders.heads
            rows = _rows(
                heads["request"][owners], orders.holds[held], orders.threads[owners], heads["count"][owners]
            )
            self._sink.add_orders(rows)
            self._deep.add_written(rows, heads["image"][owners])

    def _replay(self, orders: _Orders, events: Table, is_release: Column) -> None:
        """Goes through deep orders, and the events that concern the holds set aside, in order of time."""
        ends = is_release & ((events["arg"] == _UNLISTED_RELEASE) | (events["flags"] & int(Flag.SIGNAL) != 0))
        waits = (events["type"] == Type.WAIT) & (events["kind"] > Kind.GIL) & (events["kind"] != Kind.IDLE)
        rows = np.flatnonzero(ends | waits)
        # A condition wait releases its mutex, and asks for it again, at one time. The release is first.
        merged = np.argsort(np.append(events["time"][rows], orders.heads["request"]["since"]), kind="stable")
        next_event, next_order, numbered = self._apply_events(events, rows), self._number_orders(orders), []
        for is_event in (merged < len(rows)).tolist():
            if is_event:
                next(next_event)
            else:
                numbered.append(next(next_order))
        table = np.array(numbered, [("serial", "i8"), ("places", "u8")])
        serials, is_deep = table["serial"], table["serial"] >= 0
        self._write(orders, serials == _WHOLE)
        self._deep.add_requests(orders.heads[is_deep], orders.threads[is_deep], table[is_deep])
        held = is_deep[orders.owners]
        owners = orders.owners[held]
        self._deep.add_listed_holds(orders.heads["image"][owners], orders.holds[held], serials[owners])

    def _apply_events(self, events: Table, rows: Column) -> Iterator[None]:
        """Applies one event each time that it is resumed."""
        some = events[rows]
        is_signal, addresses = some["flags"] & int(Flag.SIGNAL) != 0, some["lock"] & np.uint64(ADDRESS_MASK)
        columns = (
            some["image"],
            some["tid"],
            addresses,
            some["type"] == Type.WAIT,
            is_signal,
            some["kind"],
            rows,
        )
        for key, tid, address, is_wait, by_other, kind, row in zip(
            *(c.tolist() for c in columns), strict=True
        ):
            asides = self._deep_images[key].set_aside if key in self._deep_images else {}
            for aside in asides.values() if is_wait or by_other else [asides[tid]] if tid in asides else ():
                if is_wait:
                    aside.note_wait(address)
                elif ended := aside.release(address):
                    self._deep.add_hold(key, ended, aside.next_serial)
                    if not kind:  # the probes have forgotten the lock
                        events[["lock", "kind"]][row] = np.frombuffer(ended[0], HOLD)[["lock", "kind"]][0]
            yield

    def _number_orders(self, orders: _Orders) -> Iterator[tuple[int, int]]:
        """Applies one order each time that it is resumed, and yields its serial number and `places`."""
        heads, holds = orders.heads, orders.holds
        is_request = heads["request"]["kind"] != Kind.NONE
        moved = ~is_request[orders.owners] & ~_INITIALIZER[holds["kind"]]
        holds, counts = holds[moved], np.bincount(orders.owners[moved], minlength=len(heads))
        addresses, whole = holds["lock"] & np.uint64(ADDRESS_MASK), holds.view(f"V{HOLD.itemsize}")
        next_hold = zip(addresses.tolist(), holds["site"].tolist(), whole.tolist(), strict=True)
        columns = heads["image"], heads["tid"], heads["deep_since"], is_request, counts
        for key, tid, since, asks, count in zip(*(column.tolist() for column in columns), strict=True):
            aside = self._aside(key, tid, since)
            for _ in range(count):
                aside.add(*next(next_hold))
            if not asks or since <= self._lost_at:
                yield _NO_REQUEST, 0
            elif not aside:  # other threads have released them all
                yield _WHOLE, 0
            else:
                aside.next_serial += 1
                yield aside.next_serial - 1, aside.places

    def _aside(self, key: int, tid: int, since: int) -> SetAside:
        """Returns what a thread has set aside since that time."""
        image = self._deep_images.get(key) or self._deep_images.setdefault(key, self._image_of(key))
        if tid in image.set_aside and image.set_aside[tid].since != since:
            self._close(image, tid)
        if tid not in image.set_aside:
            image.set_aside[tid] = SetAside(since)
        return image.set_aside[tid]

    def _close_ended(self, until: int) -> None:
        """Lets go of the threads that have ended, or whose holds have."""
        for key, image in list(self._deep_images.items()):
            has_ended = (image.record.end or until) < until
            for tid, aside in list(image.set_aside.items()):
                if has_ended or tid not in image.threads or not aside or aside.since <= self._lost_at:
                    self._close(image, tid)
            if not image.set_aside:
                del self._deep_images[key]

    def _close(self, image: Image, tid: int) -> None:
        aside = image.set_aside.pop(tid)
        for hold in aside:
            self._deep.add_hold(image.key, hold, aside.next_serial)

    def _open_holds(self) -> Iterator[bytes]:
        for key, image in self._deep_images.items():
            for aside in image.set_aside.values():
                yield from (packed_hold(key, hold, aside.next_serial) for hold in aside)
