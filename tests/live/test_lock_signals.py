"""Any thread may release a Python Lock. Only proof makes a wait for one a deadlock that ends a job."""

import os
import subprocess
import sys
import time

import pytest
from gilscope.tracefile.reader import open_trace

from tests.live.harness import TIMEOUT_S, dump, findings, launched, read_until, record, script
from tests.live.hung_jobs import HANGS, started, summaries
from tests.machine import SLOWDOWN
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

HEALTHY = [
    *("latch", "latch_that_is_released_again", "latch_in_a_block", "gate", "handed_over"),
    *("released_by_a_poller", "released_by_a_handler", "last_reader_releases"),
]
IN_BLOCKS = [
    *("reentered_by_a_handler", "reentered_by_hand", "reentered_by_a_finalizer", "crossed_by_hand"),
    *("reentered_in_an_event", "reentered_just_after_acquire"),
]
OUTSIDE_BLOCKS = "crossed_in_wrappers", "taken_twice", "never_released_in_a_loop", "leaked"
UNTIL_DEADLOCK = "--stop-on", "deadlock", "--duration", 30 * SLOWDOWN, "--grace", 1
IDLE_POOL = """
    import gevent
    from gevent.threadpool import ThreadPool

    pool = ThreadPool(2)
    pool.apply(sum, ([1, 2],))
    gevent.sleep(2.5)
"""


def command(name, python="debian"):
    return python_for(python), HANGS / "locks.py", *name.split()


def mostly_full(names, default):
    return [pytest.param(name, marks=[pytest.mark.full] * (name != default)) for name in names]


def end_of(recorded):
    return open_trace(recorded.path).end.reason


def assert_passes(recorded):
    assert (recorded.status, summaries(recorded.json)) == (0, []), recorded.stderr
    assert "ERROR" not in recorded.stderr, recorded.stderr  # nor one that was taken back later


@pytest.mark.both_sources
@pytest.mark.parametrize("name", mostly_full(HEALTHY, "latch"))
def test_a_lock_that_is_a_signal_is_no_deadlock(tmp_path, name):
    recorded = record(tmp_path, *command(name), flags=(*UNTIL_DEADLOCK, "--fail-on", "error"))
    assert_passes(recorded)
    assert "done" in recorded.stdout


@pytest.mark.parametrize("name", mostly_full(HEALTHY, "latch_in_a_block"))
def test_a_dump_takes_no_signal_for_a_deadlock(name):
    with started(*command(name), env={**os.environ, "DELAY_S": "600"}) as process:
        time.sleep(0.8)
        report = dump(process.pid, "--stall", 600)
    assert summaries(report) == []


@pytest.mark.full
@pytest.mark.both_sources
def test_an_idle_thread_pool_of_gevent_is_healthy(tmp_path):
    flags = *UNTIL_DEADLOCK, "--fail-on", "error", "--stall", 1.5
    recorded = record(tmp_path, sys.executable, script(tmp_path, IDLE_POOL), flags=flags)
    assert_passes(recorded)


@pytest.mark.both_sources
@pytest.mark.parametrize(
    "name",
    mostly_full([*(f"{name} --busy" for name in IN_BLOCKS), *OUTSIDE_BLOCKS], "reentered_by_hand --busy"),
)
def test_a_deadlock_that_nothing_can_end_is_proven_and_ends_the_job(tmp_path, name):
    recorded = record(tmp_path, *command(name), flags=UNTIL_DEADLOCK)
    assert recorded.finding("deadlock")["proven"], recorded.stderr
    assert end_of(recorded) == "deadlock"


@pytest.mark.full
@pytest.mark.parametrize("python", BUILDS)
@pytest.mark.parametrize("name", ["reentered_by_a_handler", "reentered_by_a_finalizer", "latch_in_a_block"])
def test_a_with_statement_is_known_on_every_build_without_its_source(name, python):
    source = (HANGS / "locks.py").read_text()
    environment = {**os.environ, "DELAY_S": "600", "PYTHONPATH": str(HANGS)}
    with started(python_for(python), "-c", source, name, "--busy", env=environment) as process:
        time.sleep(0.8)
        report = dump(process.pid, "--stall", 600)
    assert [each["kind"] for each in findings(report)] == ["deadlock"] * (name in IN_BLOCKS), report[
        "verdict"
    ]


@pytest.mark.full
def test_a_deadlock_that_another_thread_could_end_is_told_but_ends_no_job(tmp_path):
    flags = "--stop-on", "deadlock", "--grace", 1
    with launched(tmp_path, *command("crossed_in_wrappers --busy"), flags=flags) as recorded:
        read_until(recorded.process.stderr, "is left running")
        time.sleep(1)
        assert recorded.process.poll() is None
        recorded.process.terminate()
    assert recorded.finding("deadlock")["proven"] is False
    assert end_of(recorded) == "SIGTERM"


@pytest.mark.full
@pytest.mark.parametrize(("name", "kind"), [("crossed_in_wrappers", "deadlock"), ("leaked", "stall")])
def test_stop_on_stall_ends_a_job_whose_hang_is_not_proven(tmp_path, name, kind):
    flags = "--stop-on", "stall", "--stall", 1, "--duration", 30 * SLOWDOWN, "--grace", 1
    recorded = record(tmp_path, *command(f"{name} --busy"), flags=flags)
    assert end_of(recorded) == kind, recorded.stderr


TESTS = """
    import threading, time

    def test_latch():
        done = threading.Lock()
        done.acquire()
        threading.Timer(1.5, done.release).start()
        done.acquire()

    def test_poller():
        lock, ready, began = threading.Lock(), threading.Event(), time.monotonic()

        def poll():
            while True:
                time.sleep(0.1)
                if time.monotonic() > began + 6:
                    ready.set()

        threading.Thread(target=poll, daemon=True).start()
        with lock:
            threading.Thread(target=lambda: (lock.acquire(), lock.release())).start()
            ready.wait()

    def test_last():
        pass
"""


@pytest.mark.full
def test_the_plugin_fails_no_test_whose_wait_another_thread_ends(tmp_path):
    command = sys.executable, "-m", "pytest", "--gilscope", script(tmp_path, TESTS, "test_waits.py")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout + done.stderr
