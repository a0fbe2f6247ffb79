"""Snapshots of processes that run on, stop, finalize or die, and of the rarer kinds of interpreter state."""

import os
import signal
import sys
from contextlib import contextmanager

import pytest
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.recording import Recording
from gilscope.tracer.cpython.runtime import MAX_FRAMES
from gilscope.tracer.process import procfs
from gilscope.tracer.snapshot import take_snapshot

from tests.pythons import BUILDS, build, python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of, until


@contextmanager
def busy(python, state):
    with running(python, PROGRAMS / "busy_threads.py", state) as process, target_of(process.pid) as target:
        yield process, target


def builds(*names):
    return [build(name) for name in names]


def waits(name, kind):
    return lambda view: name in view.states and (wait := view.wait(name)) and wait.kind is kind


@pytest.mark.parametrize("name", [each for each in BUILDS if not each.id.endswith("t")])
def test_a_running_holder_of_the_gil_has_its_python_frames(name):
    with busy(python_for(name), "hog") as (_, target):
        view = until(target, lambda v: v.states["MainThread"].cpu_time > 3e8 and waits("waiter", Kind.GIL)(v))
    assert (view.states["MainThread"].state, view.holder("waiter")) == ("running", "MainThread")
    assert [frame.function for frame in view.site("MainThread").frames] == ["hog", "<module>"]


@pytest.mark.parametrize("name", BUILDS)
def test_a_process_that_changes_under_the_reader_is_read_all_the_same(name):
    with busy(python_for(name), "churning") as (_, target):
        names = {"MainThread", "churn-0", "churn-1", "churn-2"}
        until(target, lambda view: names <= set(view.threads))  # start() returns before threading lists it
        views = [View(target) for _ in range(5)]
    assert all(names <= set(view.threads) for view in views)
    assert any("churn" in [frame.function for frame in view.python("churn-0")] for view in views)


def test_a_stack_too_deep_to_read_is_marked_as_cut():
    with busy(python_for("debian"), "deep") as (_, target):
        view = settled(target)
    assert view.site("MainThread").cut
    assert [frame.function for frame in view.python("MainThread")] == ["deep"] * MAX_FRAMES


def test_a_greenlet_shows_its_own_frames_and_not_its_parents():
    pytest.importorskip("greenlet")
    with busy(sys.executable, "greenlets") as (_, target):
        view = settled(target)
    assert [frame.function.rpartition(".")[2] for frame in view.python("MainThread")] == ["inside"]
    assert "Py_RunMain" not in [frame.function for frame in view.site("MainThread").frames]


def test_a_stopped_process_is_read_and_stays_stopped():
    with busy(python_for("debian"), "deep") as (process, target):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        assert View(target).states["MainThread"].state == "stopped"
        assert procfs.task(process.pid, process.pid).state == "T"


def test_a_dead_process_has_no_snapshot():
    with busy(python_for("debian"), "deep") as (process, target):
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert take_snapshot(target, Recording(procfs.new_header(None))) is None


@pytest.mark.parametrize("name", builds("pyenv-3.12", "conda-3.13", "conda-3.14", "conda-3.15"))
def test_an_interpreter_with_its_own_gil_is_a_lock_apart(name):
    with busy(python_for(name), "own_gil") as (_, target):
        view = until(target, lambda view: view.states["guest"].cpu_time > 2e8)
    assert [gil.holder for gil in view.snapshot.gils] == [None, view.threads["guest"].ns_tid]
    assert [frame.function.rpartition(".")[2] for frame in view.python("guest")][:2] == ["<module>", "run"]


@pytest.mark.parametrize("name", builds("conda-3.13", "conda-3.14", "conda-3.14t", "conda-3.15"))
def test_a_daemon_thread_is_parked_at_finalization(name):
    with busy(python_for(name), "finalizing") as (_, target):
        view = until(target, lambda view: any(state.state == "parked" for state in view.states.values()))
    assert view.snapshot.finalizing
    assert [state.state == "parked" for state in view.states.values()] == [False, True]


@pytest.mark.parametrize("name", builds("pyenv-3.13", "conda-3.14", "conda-3.14t", "conda-3.15"))
def test_a_wait_for_a_pymutex_has_the_mutexs_address(name):
    with busy(python_for(name), "mutex") as (process, target):
        view = until(target, waits("waiter", Kind.PY_MUTEX))
        assert (view.wait("waiter").lock, view.holder("waiter")) == (int(process.stdout.readline()), None)


@pytest.mark.parametrize("name", builds("pyenv-3.13", "conda-3.14", "conda-3.15"))
def test_the_import_lock_names_its_owner(name):
    with busy(python_for(name), "import_lock") as (_, target):
        assert until(target, waits("waiter", Kind.PY_MUTEX)).holder("waiter") == "MainThread"


@pytest.mark.parametrize("name", builds("conda-3.13t", "conda-3.14t"))
def test_an_objects_mutex_is_held_by_the_thread_in_its_critical_section(name):
    with busy(python_for(name), "section") as (_, target):
        view = until(target, waits("waiter", Kind.PY_MUTEX))
    assert (view.holder("waiter"), view.wait("waiter").inferred) == ("MainThread", False)
