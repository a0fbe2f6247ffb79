"""Snapshots of threads that are stuck on glibc's and the C++ runtime's locks, and on the GIL."""

import struct
import subprocess

import pytest
from gilscope.tracefile.kinds import Kind
from gilscope.tracer.binary.cpu import CPU

from tests.pythons import BUILDS, python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of, until


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("stuck") / "stuck.so"
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", "-o", path, PROGRAMS / "stuck_natives.cc"], check=True)
    return path


@pytest.fixture(scope="module")
def target(library):
    command = python_for("debian"), PROGRAMS / "stuck_natives.py", library
    with running(*command) as process, target_of(process.pid) as target:
        yield target


@pytest.fixture(scope="module")
def view(target):
    return settled(target)


@pytest.mark.parametrize(
    ("waiter", "kind", "holder", "inferred", "name"),
    [
        ("want_mutex", Kind.MUTEX, "hold_mutex", False, "the_mutex"),
        ("want_read", Kind.RWLOCK, "hold_rwlock", False, "the_rwlock"),
        ("want_write", Kind.RWLOCK, "hold_rwlock", False, "the_rwlock"),
        ("want_once", Kind.ONCE, "hold_once", True, "the_once"),
        ("want_guard", Kind.GUARD, "hold_guard", True, "guard variable for guarded()::value"),
        ("bare_futex", Kind.FUTEX, None, False, "word"),
    ],
)
def test_a_native_lock_has_its_kind_its_holder_and_its_symbol(view, waiter, kind, holder, inferred, name):
    wait = view.wait(waiter)
    assert (wait.kind, view.holder(waiter), wait.inferred) == (kind, holder, inferred)
    assert view.recording.lock_names[1, wait.lock] == name


def test_conditions_futures_and_joins_are_idle(view):
    idle = {name for name, state in view.states.items() if state.state == "idle"}
    assert idle == {"idle_condition", "idle_future", "idle_join"}


def test_a_thread_that_python_never_saw_has_only_its_native_name(view):
    (thread,) = (thread for thread in view.threads.values() if not thread.python)
    assert (thread.name, thread.native_name) == (None, "python3")


def test_registers_that_disagree_with_proc_are_ignored(target, view):
    stale = struct.pack("<34Q", *[0x1000] * 34)
    assert CPU.from_pt_regs(stale)[CPU.sp] == 0x1000
    registers = {thread.tid: stale for thread in view.threads.values()}
    with target_of(target.view.pid, lambda pid: registers) as given_stale:
        other = View(given_stale)
    assert other.recording.sites == view.recording.sites


@pytest.mark.parametrize("build", [build for build in BUILDS if not build.id.endswith("t")])
def test_a_deadlock_of_the_gil_and_a_mutex_is_a_cycle_in_every_snapshot(build, library):
    command = python_for(build), PROGRAMS / "stuck_natives.py", library, "gil"
    with running(*command) as process, target_of(process.pid) as target:
        until(target, lambda view: (wait := view.wait("MainThread")) and wait.kind is Kind.MUTEX)
        views = [View(target) for _ in range(10)]
    for view in views:
        assert (view.holder("MainThread"), view.holder("evaluate")) == ("evaluate", "MainThread")
        assert (view.wait("evaluate").kind, view.wait("evaluate").timed) == (Kind.GIL, False)
        assert [hold.kind for hold in view.states["MainThread"].holds] == [Kind.GIL]
        assert view.snapshot.gils == views[0].snapshot.gils
