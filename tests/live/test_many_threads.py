"""A big process costs time in proportion, a recording of one ends on time, and what is left out is said."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from gilscope.tracefile.reader import open_trace

from tests.live import harness
from tests.live.harness import PROGRAMS, attached, functions, read_until, running, script, tell, threads_of
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.alone]

ON_TIME_NS = 1_000_000_000 * SLOWDOWN
WAYS = ["event", "lock", "queue", "sleep", "native", "deep", "different"]
PYTHONS = ["pyenv-3.9", "debian", "pyenv-3.13"]
FAST = [("debian", "lock"), ("debian", "different")]


@contextmanager
def parked(way, threads, python="debian", processes=1):
    with running(python_for(python), PROGRAMS / "parked.py", way, threads, processes) as job:
        assert job.stdout.readline() == "ready\n"
        yield job.pid


def lateness(recorded, due):
    """Returns how long after `due` the recording ended. The rest depends on the kernel and the analysis."""
    return open_trace(recorded.path).end.time - due


def gaps(recorded):
    return " ".join(gap["cause"] for gap in recorded.json["gaps"])


def assert_is_the_deadlock(finding):
    assert threads_of(finding) == {"one", "other"}
    assert functions(finding).count("cross") == 2


@pytest.mark.parametrize(
    ("python", "way"),
    [
        pytest.param(p, w, marks=() if (p, w) in FAST else [*build(p).marks, pytest.mark.full])
        for p in PYTHONS
        for w in WAYS
    ],
)
def test_a_deadlock_among_2000_threads_is_found_and_ctrl_c_is_obeyed(tmp_path, python, way):
    with parked(way, 2000, python) as pid, attached(tmp_path, pid) as recorded:
        read_until(recorded.process.stderr, "deadlock")
        interrupted = time.monotonic_ns()
    assert lateness(recorded, interrupted) < ON_TIME_NS
    assert_is_the_deadlock(recorded.finding("deadlock"))
    assert ("200 different stacks" in gaps(recorded)) == (way == "different")


@pytest.mark.parametrize("how", ["duration", "ctrl-c"])
def test_an_end_in_the_middle_of_a_snapshot_is_on_time_and_is_reported(tmp_path, how):
    flags = ["--duration", "0.2"] if how == "duration" else []
    with parked("deep", 4000) as pid, attached(tmp_path, pid, *flags) as recorded:
        time.sleep(0.2)
        due = time.monotonic_ns()
        if flags:
            recorded.process.wait(harness.TIMEOUT_S)
    assert lateness(recorded, due) < ON_TIME_NS
    assert "a hang may have been missed" in " ".join(recorded.stderr.split())
    assert recorded.findings() == []


def test_ctrl_c_while_attaching_leaves_the_other_processes_alone_and_says_so(tmp_path):
    recorded = harness.Recorded(tmp_path / "trace.gilscope")
    with parked("event", 1, processes=100) as pid:
        command = harness.GILSCOPE, "record", "-o", recorded.path, "-p", pid
        with running(*command, stderr=subprocess.PIPE) as recorder:
            harness.wait_until(recorded.path.exists)  # it is made just before the attaching begins
            recorder.send_signal(signal.SIGINT)
            report = recorder.communicate(timeout=harness.TIMEOUT_S)[0]
    assert "ended while gilscope was attaching" in " ".join(report.split())
    assert sum(bool(process.problem) for process in open_trace(recorded.path).processes.values()) > 50


def test_a_backlog_of_stacks_does_not_hold_up_the_end(tmp_path):
    program = """
        import sys, threading, time
        def descend(depth, function):
            return list(map(descend, [depth - 1], [function])) if depth else function()
        print("ready", flush=True)
        sys.stdin.readline()
        for number in range(3000):
            name = f"wait_{number}"
            exec(f"def {name}(): threading.Event().wait(0.0001)")
            descend(40, globals()[name])
        print("done", flush=True)
        time.sleep(100)
    """
    sizes = {**os.environ, "GILSCOPE_SIZES": json.dumps({"captures": 1 << 27})}
    with running(sys.executable, script(tmp_path, program)) as job:
        job.stdout.readline()
        with attached(tmp_path, job.pid, "--level", "waits", env=sizes) as recorded:
            recorded.process.send_signal(signal.SIGSTOP)
            tell(job)
            assert job.stdout.readline() == "done\n"
            recorded.process.send_signal(signal.SIGCONT)
            interrupted = time.monotonic_ns()
    assert lateness(recorded, interrupted) < ON_TIME_NS
    assert "no time to name some stacks" in gaps(recorded)


def dump_with_cpu_seconds(way, threads, python="debian"):
    with parked(way, threads, python) as pid:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        text = harness.run("dump", "-p", pid, "--stall", 600).stdout  # starting them all takes seconds
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert "ERROR deadlock" in text
    group = {"event": "threads are idle: parked-", "lock": "threads, parked-"}[way]
    assert f"{threads:,} {group}" in text
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@pytest.mark.full
@pytest.mark.parametrize("python", list(map(build, PYTHONS)))
def test_a_dump_of_2000_threads_takes_3_s_of_cpu_at_most(python):
    assert dump_with_cpu_seconds("event", 2000, python) < 3 * SLOWDOWN


@pytest.mark.full
@pytest.mark.parametrize("way", ["event", "lock"])
def test_a_dump_costs_in_proportion_to_the_threads(way):
    assert dump_with_cpu_seconds(way, 10_000) < 5 * 1.2 * dump_with_cpu_seconds(way, 2000)
