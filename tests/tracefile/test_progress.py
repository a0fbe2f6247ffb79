"""The rule for whether a thread has moved between two snapshots."""

import pytest
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.progress import unmoved_threads
from gilscope.tracefile.records import GilState, Snapshot, ThreadState, Wait

MUTEX, GIL, OTHER_GIL = Wait(0x10, Kind.MUTEX), Wait(0x20, Kind.GIL), Wait(0x30, Kind.GIL)


def snapshot(state, wait=None, switches=5, gil_changes=5):
    gils = GilState(GIL.lock, 7, gil_changes), GilState(OTHER_GIL.lock, 8, 5)
    return Snapshot(1, 0, (ThreadState(1, state, waits_for=wait, switches=switches),), gils)


@pytest.mark.parametrize(
    ("before", "after", "unmoved"),
    [
        (snapshot("waiting", MUTEX), snapshot("waiting", MUTEX, gil_changes=6), True),
        (snapshot("waiting", MUTEX), snapshot("waiting", MUTEX, switches=6), False),
        (snapshot("syscall"), snapshot("syscall"), True),
        (snapshot("running"), snapshot("running"), False),
        (snapshot("waiting", GIL), snapshot("waiting", GIL, switches=60), True),
        (snapshot("waiting", GIL), snapshot("waiting", GIL, gil_changes=6), False),
        (snapshot("waiting", GIL), snapshot("waiting", OTHER_GIL), False),
        (snapshot("waiting", MUTEX), snapshot("waiting", GIL), False),
        (Snapshot(1, 0, ()), snapshot("syscall"), False),
    ],
)
def test_a_thread_has_moved_if_it_woke_or_its_gil_changed_hands(before, after, unmoved):
    assert unmoved_threads(before, after) == ({1} if unmoved else set())
