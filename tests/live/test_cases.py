"""Real bugs, as small programs. Each one's docstring has the public report."""

import re
import signal

import pytest

from tests.live.harness import CASES, dump, findings, functions, record, running, threads_of, wait_until
from tests.pythons import BUILDS, build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]
wheels = pytest.mark.wheels

WITH_GIL = [each for each in BUILDS if not each.id.endswith("t")]
UNTIL_DEADLOCK = "--stop-on", "deadlock", "--duration", 60


def deadlock_by(way, tmp_path, *command):
    if way == "record":
        recorded = record(tmp_path, *command, flags=UNTIL_DEADLOCK)
        assert recorded.status == 124, recorded.stderr
        # PyTorch imports modules in one-time initializers, which is a true warning of its own.
        found = [each for each in recorded.findings() if "imported a module under it" not in each["summary"]]
    else:
        with running(*command) as process:
            found = wait_until(lambda: findings(dump(process.pid), "error"))
    assert [(each["kind"], each["severity"]) for each in found] == [("deadlock", "error")]
    return found[0]


def cycle_by(way, tmp_path, *command):
    if way != "serial":
        return deadlock_by(way, tmp_path, *command)
    recorded = record(tmp_path, *command, "--serial")
    assert (recorded.status, recorded.stdout) == (0, "finished\n")
    assert len(recorded.findings("error")) == 1, recorded.stderr
    return recorded.finding("lock-order-inversion")


ways = pytest.mark.parametrize("way", ["serial", "record", "dump"])


def check_sqlite(finding):
    assert "GIL" in finding["locks"]
    assert threads_of(finding) == {"MainThread", "report"}
    # From 3.14, create_function first asks SQLite for a limit, which takes the same mutex.
    # Debian strips its name.
    assert re.search(
        r"sqlite3_create_function|sqlite3_limit\n(\w+_create_function|\n+<module>)", functions(finding)
    )
    assert "sqlite3_step" in functions(finding)


@pytest.mark.core
@ways
@pytest.mark.parametrize("name", WITH_GIL)
def test_the_gil_against_sqlites_mutex(tmp_path, name, way):
    check_sqlite(cycle_by(way, tmp_path, python_for(name), CASES / "sqlite_udf_gil_mutex.py"))


@pytest.mark.core
@pytest.mark.parametrize(("engine", "serial"), [("builtin", True), ("builtin", False), ("bcc", True)])
@pytest.mark.ebpf_only
def test_each_engine_finds_a_cycle_with_its_stacks(tmp_path, engine, serial):
    command = python_for("debian"), CASES / "sqlite_udf_gil_mutex.py", *(["--serial"] if serial else [])
    recorded = record(tmp_path, *command, flags=("--engine", engine, "--stop-on", "deadlock"))
    check_sqlite(recorded.finding("lock-order-inversion" if serial else "deadlock"))


@ways
@pytest.mark.parametrize("name", [build("pyenv-3.11"), build("pyenv-3.8"), build("conda-3.14")])
def test_two_of_loggings_rlocks(tmp_path, name, way):
    finding = cycle_by(way, tmp_path, python_for(name), CASES / "logging_dictconfig_inversion.py")
    assert threads_of(finding) == {"MainThread", "worker"}
    assert len(finding["locks"]) == 2
    assert "logging._lock" in finding["locks"]


@wheels
@ways
def test_the_gil_against_pytorchs_autocast_cache(tmp_path, way):
    finding = cycle_by(way, tmp_path, python_for("torch-2.1"), CASES / "torch_autocast_gil_mutex.py")
    assert sorted(finding["locks"]) == ["GIL", "at::autocast::(anonymous namespace)::cached_casts_mutex"]
    assert way == "serial" or threads_of(finding) == {"MainThread", "evaluate"}
    assert "clear_cache" in functions(finding)
    assert "THPVariable_clear" in functions(finding)


@wheels
def test_pytorchs_fixed_autocast_cache_raises_no_alarm(tmp_path):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "torch_autocast_gil_mutex.py", "--serial")
    assert recorded.status == 0
    assert any("cached_casts_mutex" in lock["name"] for lock in recorded.json["locks"])
    assert not [each for each in recorded.findings() if "cached_casts_mutex" in str(each["locks"])]
    assert recorded.findings("error") == []


@wheels
@ways
def test_the_gil_against_a_statics_guard(tmp_path, way):
    finding = cycle_by(way, tmp_path, python_for("earcut-1.0.1"), CASES / "pybind11_static_guard.py")
    assert "GIL" in finding["locks"]
    assert "guard" in str(finding["locks"])


@wheels
def test_the_fixed_static_guard_raises_no_error(tmp_path):
    recorded = record(tmp_path, python_for("earcut-1.0.3"), CASES / "pybind11_static_guard.py")
    assert (recorded.status, recorded.findings("error")) == (0, [])


@wheels
def test_a_daemon_thread_in_pytorch_at_exit(tmp_path):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "torch_daemon_exit.py")
    assert recorded.status == 128 + signal.SIGABRT
    finding = recorded.finding("teardown-gil-use")
    assert recorded.findings("error") == [finding]
    assert "background" in threads_of(finding)
    # Its loop lets go of the GIL in the product, and in freeing the result.
    assert "THPVariable_mm" in functions(finding) or "THPVariable_clear" in functions(finding)


@wheels
@pytest.mark.timeout(300)
def test_pytorchs_autograd_thread_at_exit(tmp_path):
    command = python_for("torch-1.7"), CASES / "torch_autograd_exit.py"
    # It is a race of microseconds, which probes tip. A priority that threads don't inherit tips it back.
    favoured = "nice", "-n", -20, "chrt", "--reset-on-fork", "--other", 0
    runs = (record(tmp_path, *favoured, *command, flags=("--duration", 10)) for _ in range(12))
    hung = next(recorded for recorded in runs if recorded.status != 0)
    assert "PythonEngine::thread_init" in functions(hung.finding("teardown-gil-use"))
    # Here the thread first runs once the interpreter is gone, and crashes before it can ask for the GIL.
    crashed = record(tmp_path, "chrt", "--reset-on-fork", "--fifo", 1, *command, flags=("--duration", 10))
    [finding] = crashed.findings("error")
    assert (crashed.status, finding["kind"]) == (139, "teardown-gil-use")
    assert "PythonEngine::thread_init" in functions(finding)
    settled = record(tmp_path, *command, "--settle")
    assert (settled.status, settled.findings("error")) == (0, [])


@wheels
@pytest.mark.parametrize("flags", [(), ("--throws",)])
def test_cxx_exceptions_are_unharmed_and_listed(tmp_path, flags):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "torch_throw.py", flags=flags)
    assert (recorded.status, recorded.stdout, recorded.findings("error")) == (0, "caught 7\n", [])
    if flags:
        throws = [each for each in recorded.json["throws"] if each["thread"] == "receiver"]
        assert [(each["type"], each["count"], each["holds_gil"]) for each in throws] == [
            ("c10::Error", 7, False)
        ]
        assert "rebuild" in [frame["function"] for frame in throws[0]["stack"]]


@pytest.mark.core
@pytest.mark.parametrize("name", [build("pyenv-3.11"), build("debian"), build("conda-3.14")])
def test_a_fork_while_a_buffered_file_is_locked(tmp_path, name):
    flags = "--stop-on", "error", "--duration", 60
    recorded = record(tmp_path, python_for(name), CASES / "bufferedwriter_fork.py", flags=flags)
    assert "chatter" in threads_of(recorded.finding("fork-with-lock-held"))
    assert len(recorded.findings("error")) == 1


@pytest.mark.parametrize("name", [build("conda-3.13t"), build("conda-3.14t")])
@pytest.mark.ebpf_only
def test_a_destructor_suspends_an_extensions_critical_section(tmp_path, name):
    command = python_for(name), CASES / "critical_section_clear.py"
    finding = record(tmp_path, *command).finding("critical-section-suspended", "warning")
    assert "cache_clear" in functions(finding)
    assert "__del__" in functions(finding)
    assert record(tmp_path, *command, "--fixed").findings() == []


@pytest.mark.alone
def test_each_long_c_call_is_a_hog_and_is_blamed_for_its_time(tmp_path):
    recorded = record(tmp_path, python_for("pyenv-3.11"), CASES / "gil_hog_stdlib.py")
    hogs = [functions(each).split("\n") for each in recorded.findings() if each["kind"] == "gil-hog"]
    timed = dict(re.findall(r"(\w+): took (\d+) ms", recorded.stdout))
    assert list(timed) == ["check_name", "load_json", "load_pickle", "collect"]
    for job, milliseconds in timed.items():
        assert sum(job in stack for stack in hogs) == 1, recorded.stderr
        rows = [row for row in recorded.json["blame"] if job in [f["function"] for f in row["holder_stack"]]]
        assert sum(row["wait_ns"] for row in rows) / 1e6 == pytest.approx(int(milliseconds), rel=0.05)


@pytest.mark.alone
def test_a_thread_that_serves_beside_a_busy_one_is_in_a_convoy(tmp_path):
    runs = (record(tmp_path, python_for("pyenv-3.11"), CASES / "convoy_echo.py") for _ in range(6))
    # It depends on scheduling, so take a run in which the client saw it.
    slow = next(each for each in runs if int(re.findall(r"(\d+) over 4 ms", each.stdout)[1]) > 50)
    assert threads_of(slow.finding("gil-convoy", "warning")) == {"MainThread", "crunch"}
