"""What a dump says of waits on multiprocessing's semaphores."""

import re

import pytest
from gilscope.tracefile.resources import Resource, Scope
from gilscope.tracer.process import procfs
from gilscope.tracer.snapshot.dump import dump

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, running, settled, target_of

LOCK, SIGNAL = Resource.SHARED_LOCK, Resource.SHARED_SIGNAL


def needs_in(recording):
    """Yields each wait on a semaphore in a dump, with its thread's name."""
    for snapshot in recording.snapshots:
        for state in snapshot.threads:
            for need in state.needs:
                if need.resource in (LOCK, SIGNAL):
                    yield recording.threads[state.thread].name, need


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.full), "spawn"])
@pytest.mark.parametrize("build", BUILDS)
def test_a_lock_needs_its_holder_and_a_signal_any_process_that_maps_it(build, method):
    with running(python_for(build), PROGRAMS / "shared_waits.py", method) as process:
        with target_of(process.pid) as target:
            settled(target)
        recording = dump([process.pid])
    names = {(each.pid, 0): each.role or "helper" for each in recording.processes.values()}
    names[process.pid, 0] = "parent"
    names |= {(recording.processes[t.process].pid, t.tid): t.name for t in recording.threads.values()}
    needs = dict(needs_in(recording))
    assert {need.scope for need in needs.values()} == {Scope.NOBODY}
    assert {
        name: (
            need.resource,
            re.sub(r"\d+", "N", need.name),
            {names[each.pid, each.tid] for each in need.releasers if each.likely},
        )
        for name, need in needs.items()
    } == {
        "kept": (LOCK, "multiprocessing.RLock N", {"holder"}),
        "orphaned": (LOCK, "multiprocessing.Lock N", set()),
        "own": (LOCK, "multiprocessing.Lock N", {"own"}),
        "gate": (LOCK, "multiprocessing.Lock N", {"keeper"}),
        "second-reader": (LOCK, "the read lock of a multiprocessing queue", {"reader"}),
        "event": (SIGNAL, "a multiprocessing.Event", {"keeper"}),
        "semaphore": (SIGNAL, "a multiprocessing.Semaphore", {"keeper"}),
        "put": (SIGNAL, "room in a multiprocessing queue", {"keeper"}),
    }
    assert len({needs[name].name for name in ("orphaned", "own", "gate")}) == 3
    assert needs["orphaned"].releasers == ()
    # A spawned process that doesn't map it may be about to.
    assert {each.pid for each in needs["event"].releasers} == {p.pid for p in recording.processes.values()}


WAITING_CHILD = """
import multiprocessing
context = multiprocessing.get_context("fork")
event = context.Event()
context.Process(target=event.wait).start()
print("ready", flush=True)
input()
"""


def test_a_parent_that_is_not_dumped_is_outside():
    with running(python_for("debian"), "-c", WAITING_CHILD) as process:
        (child,) = procfs.descendants(process.pid)
        (need,) = dict(needs_in(dump([child]))).values()
    assert need.scope is Scope.OUTSIDE
    assert {each.pid for each in need.releasers if each.likely} == {process.pid}


# The thread that is given the lock can't count it, since the main thread never lets go of the GIL.
CHANGING_HANDS = """
import ctypes, multiprocessing, os, threading, time
lock = multiprocessing.get_context("fork").Lock()
go = multiprocessing.get_context("fork").Semaphore(0)
if not os.fork():
    go.acquire()
    lock.acquire()
    os._exit(0)
lock.acquire()
threading.Thread(target=lock.acquire).start()
time.sleep(0.1)
import sys; sys.setswitchinterval(1000)
print("ready", flush=True)
libc = ctypes.PyDLL(None)
lock.release()
libc.usleep(100_000)
go.release()
libc.pause()
"""


def test_a_lock_that_is_changing_hands_is_not_taken_for_abandoned():
    with running(python_for("debian"), "-c", CHANGING_HANDS) as process:
        needs = [need for _, need in needs_in(dump([process.pid])) if need.resource is LOCK]
    assert needs
    assert all(need.inferred and process.pid in [each.pid for each in need.releasers] for need in needs)
