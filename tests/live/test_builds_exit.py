"""Each version ends or parks late threads in its own way, and each way is seen and judged."""

import signal

import pytest

from tests.live.builds import config, headers
from tests.live.harness import PROGRAMS, functions, library, record, script, threads_of
from tests.pythons import BUILDS, build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]
matrix = pytest.mark.matrix

PROGRAM = """
    import ctypes, os, sys, threading

    native = ctypes.PyDLL(sys.argv[1])
    scene, when = sys.argv[2:]
    readable, writable = os.pipe()

    class Finalizer:
        def __del__(self, write=os.write, pipe=writable, go=native.go_now, now=when == "during"):
            write(pipe, b"!")
            if now:
                go()

    sys.finalizer = Finalizer()  # this module's globals live on in the daemon threads' frames
    if when == "after":
        native.go_after_finalization()
    if scene == "daemons":
        threading.Thread(target=os.read, args=(readable, 1), name="healthy", daemon=True).start()
    elif scene == "cleanup":
        threading.Thread(target=native.compute_unlocked, name="cleanup", daemon=True).start()
    else:
        native.start_native(scene == "release")
    if scene != "daemons":
        native.wait_for_arrival()
"""


def exit_of(tmp_path, name, scene, when="during"):
    python = python_for(name)
    native = library(tmp_path, (PROGRAMS / "late_callers.cc").read_text(), headers(python))
    recorded = record(tmp_path, python, script(tmp_path, PROGRAM), native, scene, when)
    return recorded, config(python)["version"] >= (3, 13, 8)


def some(*names):
    """One of each way to treat a late thread. Only the first is in the default suite."""
    return [names[0], *(pytest.param(name, marks=matrix) for name in names[1:])]


@pytest.mark.core
@pytest.mark.parametrize("name", BUILDS)
def test_a_healthy_daemon_thread_is_ended_or_parked_without_alarm(tmp_path, name):
    recorded, parks = exit_of(tmp_path, name, "daemons")
    assert (recorded.status, recorded.findings()) == (0, []), recorded.stderr
    finding = recorded.finding("teardown-gil-use", "info")
    assert threads_of(finding) == {"healthy"}
    assert ("parked it" if parks else "ended it") in finding["summary"]


@pytest.mark.core
@pytest.mark.parametrize("name", some("debian", *(each.id for each in BUILDS if each.id != "debian")))
def test_a_late_thread_under_a_cxx_destructor_is_an_error_where_it_aborts(tmp_path, name):
    recorded, parks = exit_of(tmp_path, name, "cleanup")
    assert recorded.status == (0 if parks else 128 + signal.SIGABRT), recorded.stderr
    finding = recorded.finding("teardown-gil-use", "warning" if parks else "error")
    assert recorded.findings() == [finding]
    assert "cleanup" in threads_of(finding)
    assert "compute_unlocked" in functions(finding)


@pytest.mark.parametrize(("scene", "when"), [("ensure", "during"), ("ensure", "after"), ("release", "after")])
@pytest.mark.parametrize("name", some("pyenv-3.9", "pyenv-3.12", "conda-3.13", "conda-3.14", "conda-3.15"))
def test_a_native_thread_that_calls_pygilstate_late_is_an_error(tmp_path, name, scene, when):
    recorded, _ = exit_of(tmp_path, name, scene, when)
    finding = recorded.finding("teardown-gil-use")
    assert recorded.findings() == [finding]
    assert f"called PyGILState_{scene.title()}" in finding["summary"]
    assert f"{scene}_late" in functions(finding)
    assert ("died of" in finding["summary"]) == (recorded.status != 0)


@pytest.mark.parametrize("name", [build("pyenv-3.12"), build("conda-3.14")])
def test_a_release_without_the_gil_during_finalization_explains_the_crash(tmp_path, name):
    recorded, _ = exit_of(tmp_path, name, "release")
    finding = recorded.finding("teardown-gil-use")
    assert (recorded.status, recorded.findings()) == (128 + signal.SIGABRT, [finding])
    assert "called PyGILState_Release" in finding["summary"]
