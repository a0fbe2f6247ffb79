"""Why threads wait, whether they get anywhere, and whether they spin, in real processes."""

import subprocess
import time

import pytest
from gilscope.tracefile.resources import Purpose, Resource, Scope
from gilscope.tracer.snapshot.dump import dump
from gilscope.tracer.sources.ebpf.kernel import register_reader

from tests.pythons import build, python_for
from tests.snapshot.stuck import PROGRAMS, View, running, target_of, until

PROGRAM = PROGRAMS / "motions.py"
BUILDS = ["debian", build("pyenv-3.9"), build("conda-3.13.5t")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("spins") / "libspins.so"
    subprocess.run(
        ["cc", "-O1", "-shared", "-fPIC", "-pthread", PROGRAMS / "spins.c", "-o", path], check=True
    )
    return path


@pytest.mark.parametrize("name", BUILDS)
def test_threads_are_told_apart_by_purpose_and_by_motion(name):
    with running(python_for(name), PROGRAM) as process, target_of(process.pid) as target:
        until(
            target,
            lambda view: any("process_request" in f.function for t in view.states for f in view.python(t)),
        )
        until(target, lambda view: view.states["idle_event_loop"].purpose is Purpose.IDLE)
        view = until(target, lambda view: view.states["working_retry"].still_ns > 500_000_000)
        for way in "through_a_list", "without_a_trace", "on_equal_jobs", "on_equal_requests", "for_results":
            assert view.states[f"working_{way}"].still_ns < 300_000_000, way
        asleep = until(
            target,
            lambda view: (
                all(state.needs or state.waits_for for state in view.states.values())
                and not any(gil.holder for gil in view.snapshot.gils)
            ),
        )
    for thread, state in asleep.states.items():
        expected = Purpose.__members__.get(thread.partition("_")[0].upper(), Purpose.IDLE)
        assert state.purpose is expected, thread


@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize(("function", "stays"), [("one_call", True), ("many_calls", False)])
def test_a_dump_watches_one_long_call_but_not_a_loop_of_calls(name, function, stays):
    with running(python_for(name), PROGRAM, function) as process:
        time.sleep(0.1)
        snapshots = dump([process.pid], stall=0.8).snapshots
    assert (len(snapshots), snapshots[-1].threads[0].still_ns >= 800_000_000) == (4 if stays else 2, stays)


def test_a_native_worker_is_idle_unless_its_futex_is_a_contended_lock(library):
    command = python_for("debian"), PROGRAM, "native", library, "start_workers"
    with running(*command) as process, target_of(process.pid) as target:
        view = until(target, lambda view: [bool(state.needs) for state in view.states.values()] == [True] * 3)
    main, worker, contender = view.states.values()
    assert [(each.state, each.purpose) for each in (main, worker, contender)] == [
        ("waiting", Purpose.WORKING),
        ("idle", Purpose.IDLE),
        ("waiting", Purpose.WORKING),
    ]
    (need,) = main.needs
    assert (need.resource, need.name, need.scope) == (
        Resource.NATIVE,
        "a lock or signal in libspins.so",
        Scope.THREADS,
    )


@pytest.mark.live
@pytest.mark.parametrize(
    "function", ["spin_bare", "spin_yielding", "spin_pausing", "compute_integers", "compute_floats"]
)
def test_a_spin_is_told_from_a_computation_and_both_have_native_frames(library, function):
    with (
        register_reader() as kernel,
        running(python_for("debian"), PROGRAM, "native", library, function) as process,
    ):
        time.sleep(0.1)
        with target_of(process.pid, kernel.registers) as target:
            until(
                target, lambda view: function in [frame.function for frame in view.site("MainThread").frames]
            )
            states = [View(target).states["MainThread"] for _ in range(4)]
    names = {need.name for state in states for need in state.needs}
    assert len({state.site for state in states if state.needs}) <= 1
    assert names == ({"a spin lock in libspins.so"} if function.startswith("spin") else set())
