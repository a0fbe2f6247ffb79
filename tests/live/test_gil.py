"""The GIL's figures are exact, on both engines and at both levels that follow it."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.kinds import Kind
from gilscope.tracefile.reader import open_trace
from matplotlib.text import Text

from tests.live.harness import PROGRAMS, WORKLOADS, attached, record, running, script, wait_until
from tests.pythons import BUILDS, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

PRIME = 1009
WITH_GIL = [build for build in BUILDS if not build.id.endswith("t")]


def takes_between_ensures(path, name):
    recording = open_trace(path)
    (thread,) = (thread for thread in recording.threads.values() if thread.name == name)
    events = np.concatenate(list(recording.events()))
    own = events[events["thread"] == thread.id]
    first, last = np.flatnonzero(own["type"] == Type.ENSURE)
    gil = own[first:last][own["kind"][first:last] == Kind.GIL]
    return int((gil["type"] == Type.ACQUIRE).sum()), int((gil["type"] == Type.RELEASE).sum())


def check_count(tmp_path, build, *flags):
    recorded = record(tmp_path, python_for(build), PROGRAMS / "counted.py", PRIME, flags=flags)
    assert recorded.status == 0, recorded.stderr
    assert takes_between_ensures(recorded.path, "zähler-计数") == (PRIME, PRIME)
    assert takes_between_ensures(recorded.path, "none") == (0, 0)
    counter = recorded.thread("zähler-计数")
    assert counter["gil_acquisitions"] - recorded.thread("none")["gil_acquisitions"] == PRIME
    assert counter["gilstate_ensures"] == 2
    assert (recorded.json["lost_events"], recorded.json["complete"], recorded.findings()) == (0, True, [])
    return recorded


@pytest.mark.parametrize("level", ["gil", "locks"])
@pytest.mark.parametrize("build", WITH_GIL)
def test_gil_takes_are_counted_exactly(tmp_path, build, level):
    check_count(tmp_path, build, "--level", level)


@pytest.mark.core
@pytest.mark.parametrize(
    ("engine", "level"),
    [("builtin", "gil"), ("builtin", "locks"), pytest.param("bcc", "locks", marks=pytest.mark.full)],
)
@pytest.mark.ebpf_only
def test_each_engine_counts_exactly(tmp_path, engine, level):
    recorded = check_count(tmp_path, "debian", "--engine", engine, "--level", level)
    assert open_trace(recorded.path).header.engine == engine


SELF_TIMED = """
    import ctypes, json, sys, threading, time

    sys.setswitchinterval(100)
    keeping_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
    lock, timed = threading.Lock(), {}

    def hold():
        with lock:
            start = time.perf_counter_ns()
            turn.set()
            without_gil.usleep(100_000)
            begin.append(time.perf_counter_ns())
            keeping_gil.usleep(900_000)
            begin.append(time.perf_counter_ns())
            without_gil.usleep(500_000)
            timed["lock_hold"] = time.perf_counter_ns() - start

    def want_gil():
        turn.wait()
        start = time.perf_counter_ns()
        without_gil.usleep(300_000)
        timed["gil_wait"] = time.perf_counter_ns() - start - 300_000_000

    def want_lock():
        turn.wait()
        start = time.perf_counter_ns()
        with lock:
            timed["lock_wait"] = time.perf_counter_ns() - start

    turn, begin = threading.Event(), []
    threads = [threading.Thread(target=f, name=f.__name__) for f in (want_gil, want_lock, hold)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(json.dumps({**timed, "gil_hold": begin[1] - begin[0]}))
"""


@pytest.mark.parametrize("build", WITH_GIL)
@pytest.mark.alone
def test_holds_and_waits_agree_with_the_programs_own_timing(tmp_path, build):
    recorded = record(tmp_path, python_for(build), script(tmp_path, SELF_TIMED))
    timed = json.loads(recorded.stdout)
    (lock,) = (
        each for each in recorded.json["locks"] if each["name"].endswith(".lock") and each["contended"]
    )
    traced = {
        "gil_hold": recorded.thread("hold")["gil_hold_ns"],
        "gil_wait": recorded.thread("want_gil")["gil_wait_ns"],
        "lock_wait": lock["wait_ns"],
        "lock_hold": lock["hold_ns"],
    }
    assert traced == pytest.approx(timed, rel=0.05)


@pytest.mark.ebpf_only
def test_attaching_to_a_server_and_leaving_does_not_disturb_it(tmp_path):
    with running(python_for("debian"), WORKLOADS / "echo.py", 1e6) as server:
        tasks = Path(f"/proc/{server.pid}/task")
        wait_until(lambda: len(list(tasks.iterdir())) == 9)
        with attached(tmp_path, server.pid, "--duration", 1) as recorded:
            recorded.process.wait()
        assert recorded.status == 0, recorded.stderr
        before = (tasks.parent / "stat").read_text().split()[13:15]
        wait_until(lambda: (tasks.parent / "stat").read_text().split()[13:15] != before)
        assert len(list(tasks.iterdir())) == 9
        server.terminate()
        assert server.wait() == -signal.SIGTERM
    busy = [thread["name"] for thread in recorded.json["threads"] if thread["gil_acquisitions"]]
    assert len(busy) == 8
    labels = [text.get_text() for text in recorded.trace.plot().findobj(Text)]
    assert all(any(name in label for label in labels) for name in busy), labels
