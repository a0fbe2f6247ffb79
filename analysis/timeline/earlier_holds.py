"""Adds an ACQUIRE for a thread that has had the GIL since before the watching began, since it makes none."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...tracefile.events import Type
from ...tracefile.kinds import Kind
from ...tracefile.levels import Level
from ...tracefile.records import Snapshot
from ..model import NOBODY
from .arrays import among
from .locks import LockTable
from .numbering import Numbering
from .stretches import Stretches
from .tables import Events


def note_gil_events(events: Events, table: LockTable) -> None:
    """Notes when each GIL was last taken or dropped."""
    moves = np.flatnonzero((events.kind == int(Kind.GIL)) & among(events.type, Type.ACQUIRE, Type.RELEASE))
    table.columns.last_moved[events.lock.take(moves)] = events.time.take(moves)


def earlier_holds(
    snapshots: Sequence[Snapshot], numbering: Numbering, table: LockTable, stretches: Stretches
) -> Events | None:
    """Returns an ACQUIRE for each GIL that a snapshot shows held, though it was never seen to move."""
    made = []
    for snapshot in snapshots:
        process, time = (
            numbering.processes[snapshot.process],
            snapshot.time - numbering.recording.header.start,
        )
        for gil in snapshot.gils:
            if (holder := numbering.by_native_id(process, gil.holder)) == NOBODY:
                continue
            (stretch,) = stretches.find(np.array([process]), Level.GIL, np.array([time]))
            lock, start = table.pin(process, gil.lock, Kind.GIL, time), stretches.start[stretch]
            if stretch >= 0 and table.columns.last_moved[lock] < start:
                table.columns.last_moved[lock] = start
                made.append((start, holder, lock))
    if not made:
        return None
    times, threads, locks = np.array(made, np.int64).T
    zeros = np.zeros(len(made), np.int64)
    types, kinds = (np.full(len(made), each, np.uint8) for each in (Type.ACQUIRE, Kind.GIL))
    flags = zeros.astype(np.int32)
    return Events(
        time=times, thread=threads, lock=locks, site=zeros, type=types, kind=kinds, flags=flags, arg=zeros
    )
