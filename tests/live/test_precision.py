"""Real bugs are above info, false alarms are not, and a finding shows the user's own lines."""

import re
import subprocess
import sys
import time

import pytest

from tests.live.harness import (
    CASES,
    PROGRAMS,
    attached,
    functions,
    library,
    record,
    run,
    running,
    script,
)
from tests.live.rules import rules  # noqa: F401
from tests.live.test_loss import sized
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]
KIND = "lock-order-inversion"


def prose(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    source = (PROGRAMS / "objects.cc").read_text()
    return library(tmp_path_factory.mktemp("objects"), source, "-fno-ipa-icf", name="objects.cc")


@pytest.fixture(
    scope="module", params=map(build, ["debian", "pyenv-3.12", "conda-3.14", "conda-3.15", "debian-sid"])
)
def used(request, tmp_path_factory, objects, source):
    recorded = record(
        tmp_path_factory.mktemp("used"), python_for(request.param), PROGRAMS / "objects.py", objects
    )
    assert (recorded.status, recorded.stdout, recorded.json["lost_events"]) == (0, "finished\n", 0), (
        recorded.stderr
    )
    return recorded


def about(recorded, function):
    return [
        each for each in recorded.json["findings"] if each["kind"] == KIND and function in functions(each)
    ]


@pytest.mark.core
@pytest.mark.parametrize(
    ("function", "severity", "words"),
    [
        ("Shared::notify", "error", "methods of Shared take it"),
        ("notify_plain", "error", "code in objects.so takes it"),
        ("Twins::notify", "warning", "two objects"),
        ("Pooled::notify", "warning", "as with a pool"),
        ("guard_that_imports_os", "warning", "imported a module under it"),
        ("guard_that_runs_python", "warning", "ran Python code under it"),
        ("once_that_runs_python", "warning", "ran Python code under it"),
    ],
)
def test_what_could_hang_is_above_info(used, function, severity, words):
    [finding] = about(used, function)
    assert finding["severity"] == severity
    assert words in " ".join([finding["summary"], *finding["notes"]])


@pytest.mark.core
@pytest.mark.parametrize("function", ["Pear::notify", "notify_later", "Private::notify", "guard_that_runs_c"])
def test_its_twin_is_not(used, function):
    assert function in str(used.json["locks"]) or function.startswith("guard")
    assert [each["summary"] for each in about(used, function) if each["severity"] != "info"] == []


def test_cycles_with_one_cause_are_one_finding_which_any_of_their_ids_suppresses(used, tmp_path):
    [finding] = about(used, "drop_view")
    assert (finding["severity"], len(finding["locks"]), len(finding["merged_ids"])) == ("error", 2, 1)
    for id in finding["id"], *finding["merged_ids"]:
        report = run("report", used.path, "--suppress", script(tmp_path, id, "ignored.txt"))
        assert f"1 finding suppressed: {finding['id']}" in prose(report.stdout)


LAMBDAS = """\
#include <mutex>
extern "C" { int PyGILState_Ensure(); void PyGILState_Release(int); }
static std::mutex log_mutex;
template <class Body> __attribute__((noipa)) void trampoline(Body body) { body(); }
extern "C" void log_line() { trampoline([] {
    std::lock_guard<std::mutex> hold(log_mutex); }); }
extern "C" void flush() { trampoline([] {
    std::lock_guard<std::mutex> hold(log_mutex); PyGILState_Release(PyGILState_Ensure()); }); }
"""
CALL_LAMBDAS = """
    import ctypes, sys, threading
    for function in ctypes.CDLL(sys.argv[1]).flush, ctypes.PyDLL(sys.argv[1]).log_line:
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()
"""


def lines_of(finding):
    frames = (frame for side in finding["evidence"] for frame in side["stack"] if frame["file"])
    return {f"{frame['file'].rpartition('/')[2]}:{frame['line']}" for frame in frames}


def test_inlined_code_has_its_own_lines_and_leaves_the_id_as_it_is_without_them(tmp_path):
    found = []
    for flags in ["-g"], []:
        built = library(tmp_path, LAMBDAS, *flags, name="ext.cc")
        found.append(record(tmp_path, sys.executable, script(tmp_path, CALL_LAMBDAS), built).finding(KIND))
    assert {"ext.cc:6", "ext.cc:8"} <= lines_of(found[0])
    assert "the lambda at ext.cc:6" in found[0]["advice"]
    assert found[0]["id"] == found[1]["id"]


PYBIND11 = """\
#include <pybind11/pybind11.h>
#include <mutex>
namespace py = pybind11;
static std::mutex log_mutex;
PYBIND11_MODULE(ext, m) {
  m.def("log", [] { std::lock_guard<std::mutex> l(log_mutex); });
  m.def("flush", [] { py::gil_scoped_release r; std::lock_guard l(log_mutex); py::gil_scoped_acquire a; });
}
"""


@pytest.mark.wheels
@pytest.mark.timeout(300)
def test_a_pybind11_lambda_has_its_line(tmp_path):
    python = python_for("libraries")
    includes = subprocess.check_output([python, "-m", "pybind11", "--includes"], text=True).split()
    library(tmp_path, PYBIND11, "-O1", "-g", "-std=c++17", *includes, name="ext.cc")
    source = (
        "import ext, threading as t; one = t.Thread(target=ext.flush); one.start(); one.join(); ext.log()"
    )
    recorded = record(tmp_path, python, "-c", source, cwd=tmp_path)
    assert {"ext.cc:6", "ext.cc:7"} <= lines_of(recorded.finding(KIND))
    assert "before the lambda at ext.cc:6 takes log_mutex" in prose(recorded.stderr)


@pytest.mark.wheels
@pytest.mark.timeout(300)
def test_pytorchs_grad_accumulator(tmp_path):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "torch_grad_accumulator_gil.py", "--serial")
    [finding] = about(recorded, "grad_accumulator")
    assert finding["severity"] != "info"
    assert finding["locks"][1].removeprefix("mutex in ") in functions(finding)


@pytest.mark.wheels
@pytest.mark.alone
@pytest.mark.timeout(300)
def test_duckdbs_catalog_among_many_calls(tmp_path):
    recorded = record(tmp_path, python_for("libraries"), CASES / "duckdb_many_calls.py")
    began = time.monotonic()
    assert run("report", recorded.path).returncode == 0
    assert time.monotonic() - began < 3 * SLOWDOWN
    # Replacing a view and unregistering one reach it by two paths, which may be two findings.
    finding, *others = about(recorded, "DropEntry")
    assert (finding["severity"] != "info", len(others) <= 1) == (True, True)
    assert all(any(frame["python"] for frame in side["stack"]) for side in finding["evidence"])
    assert len(recorded.json["findings"]) < 10


@pytest.mark.parametrize(
    ("name", "python"),
    [
        *(("faulthandler_watchdog", each) for each in ("debian", "pyenv-3.9")),
        ("sqlite_close_at_exit", "debian"),
        ("fork_after_lock_freed", "debian"),
        ("fork_lock_rebound", "debian"),
        *(
            pytest.param(name, python, marks=pytest.mark.matrix)
            for name in (
                "faulthandler_watchdog",
                "sqlite_close_at_exit",
                "fork_after_lock_freed",
                "fork_lock_rebound",
            )
            for python in ("pyenv-3.12", "conda-3.14", "conda-3.15")
        ),
        pytest.param(
            "jax_libcxxabi_guard", "libraries", marks=[pytest.mark.wheels, pytest.mark.timeout(300)]
        ),
    ],
)
def test_a_healthy_case_gets_nothing_above_info(tmp_path, name, python):
    recorded = record(tmp_path, python_for(python), CASES / f"{name}.py")
    assert (recorded.status, recorded.findings(), recorded.json["lost_events"]) == (0, [], 0), recorded.stderr


# As in libc++abi, whose guards are built on a mutex.
GUARDS = """
    #include <pthread.h>
    pthread_mutex_t all_guards;
    int __cxa_guard_acquire(char *guard) {
        pthread_mutex_lock(&all_guards);
        int first = !*guard;
        pthread_mutex_unlock(&all_guards);
        return first;
    }
    void __cxa_guard_release(char *guard) { *guard = 1; }
    char guards[100];
    void initialize(int n) { if (__cxa_guard_acquire(guards + n)) __cxa_guard_release(guards + n); }
"""
CALL_GUARDS = """
    import ctypes, sys, threading, time
    library = ctypes.PyDLL(sys.argv[1])
    time.sleep(1)  # for the library's probes
    threading.Thread(target=time.sleep, args=[0.1]).start()
    for number in range(100):
        library.initialize(number)
        time.sleep(0)
"""


@pytest.mark.ebpf_only
def test_a_mutex_inside_a_guards_own_code_is_not_held_afterwards(tmp_path):
    built = library(tmp_path, GUARDS, "-Wl,-Bsymbolic", "-fno-inline", "-fno-ipa-ra", name="guards.c")
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, CALL_GUARDS), built)
    assert (recorded.findings(), recorded.json["lost_events"]) == ([], 0), recorded.stderr
    guards = [lock for lock in recorded.json["locks"] if lock["kind"] == "guard"]
    assert sum(lock["acquisitions"] for lock in guards) == 100


def test_only_the_standard_librarys_threading_py_waits_on_signals(tmp_path):
    source = """
        import threading
        def wait(first, second):
            with first:
                with second:
                    pass
        def both_orders():
            one, other = threading.Lock(), threading.Lock()
            for pair in (one, other), (other, one):
                thread = threading.Thread(target=wait, args=pair)
                thread.start()
                thread.join()
    """
    (tmp_path / "mine").mkdir()
    script(tmp_path, source, "mine/threading.py"), script(tmp_path, source, "my_threading.py")
    for module in "mine.threading", "my_threading":
        calls = f"import {module}; {module}.both_orders()"
        assert "wait" in functions(record(tmp_path, sys.executable, "-c", calls, cwd=tmp_path).finding(KIND))


CRASH_AT_EXIT = """
    import ctypes, sys, threading, time
    class Slow:
        def __del__(self, sleep=time.sleep, abort=ctypes.CDLL(None).abort):
            sleep(0.3)
            abort()
    def tick():
        while True:
            time.sleep(0.01)
    threading.Thread(target=tick, daemon=True).start()
    sys.slow = Slow()
"""


def test_a_crash_at_exit_is_not_put_down_to_an_unrelated_daemon_thread(tmp_path):
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, CRASH_AT_EXIT))
    found = {(each["kind"], each["severity"]) for each in recorded.json["findings"]}
    assert found >= {("crash", "error"), ("teardown-gil-use", "info")}
    assert run("report", recorded.path, "--fail-on", "crash").returncode == 1


def test_a_guard_whose_stack_the_kernel_had_no_room_for_fails_the_gate(tmp_path, rules):  # noqa: F811
    source = """
        import time
        from lock_tools import callback, forever, native_gil, start
        start(forever)
        native_gil.guard_drops(callback(lambda: time.sleep(0)))
    """
    options = sized(captures=4096)
    options["env"]["PYTHONPATH"] = str(PROGRAMS)
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), rules, **options)
    assert "there was no room for some stacks" in prose(recorded.stderr)
    gate = run("report", recorded.path, "--fail-on", "error")
    assert gate.returncode == 1
    assert "may be an error: a stack was lost" in prose(gate.stdout + gate.stderr)


@pytest.mark.parametrize("name", ["held_before_attach", "idle_before_attach"])
@pytest.mark.ebpf_only
def test_what_began_before_the_attach_counts(tmp_path, name):
    with running(python_for("debian"), CASES / f"{name}.py") as target:
        target.stdout.readline()
        with attached(tmp_path, target.pid) as recorded:
            time.sleep(1)
    [process] = recorded.json["processes"]
    assert process["gil_utilization"] == pytest.approx(float(name == "held_before_attach"), abs=0.02)
    watched = max(each["to_ns"] - each["from_ns"] for each in recorded.json["coverage"])
    for thread in ("native", "event") if name == "idle_before_attach" else ():
        assert recorded.thread(thread)["idle_ns"] == pytest.approx(watched, rel=0.02)


def test_a_forked_child_that_never_lets_go_of_the_gil_holds_it(tmp_path):
    source = "import os, time\nif os.fork():\n    os.wait()\nwhile True:\n    pass"
    recorded = record(tmp_path, python_for("debian"), "-c", source, flags=("--duration", 1.5 * SLOWDOWN))
    child = recorded.json["processes"][-1]
    assert (child["parent"], child["gil_utilization"]) == (child["id"] - 1, pytest.approx(1, abs=0.05))


IMPORTERS = """
    import threading, time
    threading.Thread(target=__import__, args=["slow"], name="importer").start()
    time.sleep(0.2)
    import slow
"""


@pytest.mark.parametrize("python", ["debian", build("pyenv-3.12")])
def test_a_waiter_for_an_import_does_not_hold_its_lock(tmp_path, python):
    script(tmp_path, "import time; print(flush=True); time.sleep(999)", "slow.py")
    flags = "--stall", 1, "--stop-on", "stall"
    recorded = record(tmp_path, python_for(python), script(tmp_path, IMPORTERS), flags=flags)
    main, importer = recorded.thread("MainThread"), recorded.thread("importer")
    assert main["holder_tid"] == importer["tid"]
    assert main["waits_for"] in set(importer["holds"]) - set(main["holds"])


def test_threads_that_were_last_seen_long_before_the_end_are_not_said_to_be_at_the_end(tmp_path):
    source = """
        import os, threading, time
        def wait(lock):
            with lock:
                pass
        with (lock := threading.Lock()):
            threading.Thread(target=wait, args=[lock]).start()
            threading.Thread(target=threading.Event().wait).start()
            time.sleep(2.5)
        for _ in range(150):
            time.sleep(0.01)
        os._exit(3)
    """
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=("--stall", 1))
    assert re.search(r"hreads as last seen, up to [\d.]+ m?s before the end", recorded.stderr), (
        recorded.stderr
    )


def test_the_report_the_plot_and_the_page_give_one_length(used, tmp_path):
    length = re.search(r"Over ([\d.]+ m?s):", used.stderr)[1]
    (
        run("plot", used.path, "-o", tmp_path / "plot.svg"),
        run("export", used.path, "--format", "html", "-o", tmp_path / "page.html"),
    )
    assert f"threads over {length}." in (tmp_path / "plot.svg").read_text()
    assert f"threads · {length}<" in (tmp_path / "page.html").read_text()
