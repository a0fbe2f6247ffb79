"""Decides whether a record is well formed, so that a stray write by the job can't make the recorder fail."""

from __future__ import annotations

import ctypes
import struct
import time
from typing import Any

import numpy as np

from ....tracefile.events import Teardown, Type
from ....tracefile.kinds import Kind
from ....tracefile.recording import Table
from .. import abi

_ID_LIMIT = 1 << 22  # the kernel's PID_MAX_LIMIT
_FUTURE_NS = 1_000_000_000
_SIGNALS = 65
_Order, _Hold, _Note = abi.struct("order"), abi.struct("hold"), abi.struct("note")
_Capture, _Code = abi.struct("capture"), abi.struct("code")
_ORDER_BYTES, _HOLD_BYTES = ctypes.sizeof(_Order), ctypes.sizeof(_Hold)
_BLOB = struct.Struct("=IIQq")
_WHAT = {name.removeprefix("WHAT_"): value for name, value in abi.CONSTANTS.items() if "WHAT_" in name}
_KINDS, _TYPES = frozenset(Kind), frozenset(Type) - {Type.REINIT, Type.RUNNING}
# By an event's type, and then its kind.
_IS_EVENT = np.outer(np.isin(np.arange(256), list(_TYPES)), np.isin(np.arange(256), list(_KINDS))).ravel()


class Checker:
    """Checks each kind of record, and counts those that it rejects."""

    def __init__(self) -> None:
        self.rejected = 0
        self.start = time.monotonic_ns()

    def _is_timely(self, when: Any) -> Any:
        return (when >= self.start) & (when < time.monotonic_ns() + _FUTURE_NS)

    def events(self, events: Table, owners: np.ndarray) -> Table:
        """Returns the sound ones. `owners` has the image that had claimed each one's chunk."""
        types, arg = events["type"].astype(np.uint16), events["arg"]
        is_sound = _IS_EVENT[types << 8 | events["kind"]] & (events["image"] == owners)
        is_sound &= self._is_timely(events["time"]) & (events["tid"] - np.uint32(1) < _ID_LIMIT)
        for type_, limit in (Type.TEARDOWN, len(Teardown) + 1), (Type.SIGNAL, _SIGNALS):
            rows = np.flatnonzero(types == int(type_))
            is_sound[rows] &= (arg[rows] > 0) & (arg[rows] < limit)
        if is_sound.all():
            return events
        self.rejected += int((~is_sound).sum())
        sound: Table = events[is_sound]
        return sound

    def order(self, record: bytes) -> bool:
        if len(record) < _ORDER_BYTES:
            return False
        order = _Order.from_buffer_copy(record)
        return bool(
            len(record) == _ORDER_BYTES + order.depth * _HOLD_BYTES
            and _KINDS.issuperset(record[_Hold.kind.offset : 2 * _HOLD_BYTES : _HOLD_BYTES])
            and _KINDS.issuperset(record[_ORDER_BYTES + _Hold.kind.offset :: _HOLD_BYTES])
            and 0 < order.tid < _ID_LIMIT
            and self._is_timely(order.request.since)
        )

    def note(self, record: bytes) -> bool:
        if len(record) != ctypes.sizeof(_Note):
            return False
        note = _Note.from_buffer_copy(record)
        is_status = note.arg < 1 << 16 and note.arg & 0x7F < _SIGNALS
        return bool(
            note.what in _WHAT.values()
            and (note.what != _WHAT["EXIT"] or is_status)
            and all(0 < id < _ID_LIMIT for id in (note.pid, note.tid, note.ns_tid))
            and self._is_timely(note.time)
        )

    def capture(self, record: bytes) -> bool:
        if len(record) < _BLOB.size:
            return False
        what = _BLOB.unpack_from(record)[0]
        if what in (_WHAT["PAGE"], _WHAT["TABLE"]):
            return True
        if what == _WHAT["CODE"]:
            return len(record) == ctypes.sizeof(_Code)
        if what != _WHAT["CAPTURE"] or len(record) != ctypes.sizeof(_Capture):
            return False
        head = _Capture.from_buffer_copy(record)
        is_known = not head.site or (head.type in _TYPES and head.kind in _KINDS)
        return bool(is_known and head.depth <= abi.CONSTANTS["MAX_FRAMES"] and self._is_timely(head.time))
