"""What is reported of a process whose holds are watched only in windows, or not at all."""

import time

import numpy as np
import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.reader import open_trace

from tests.live.harness import attached, record, running, script
from tests.live.test_stalls import without_perf_events
from tests.pythons import python_for

ONE_LOCK = """
    import threading, time
    only = threading.Lock()
    def work():
        while True:
            with only:
                time.sleep(0.0001)
    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("python", ["debian", pytest.param("conda-3.14", marks=pytest.mark.matrix)])
def test_a_lock_that_was_waited_for_before_its_first_window_has_one_row(tmp_path, python):
    with running(python_for(python), script(tmp_path, ONE_LOCK)) as target:
        target.stdout.readline()
        with attached(tmp_path, target.pid) as recorded:
            time.sleep(1)
    contended = [lock for lock in recorded.json["locks"] if lock["contended"] and lock["kind"] != "gil"]
    assert [lock["kind"] for lock in contended] == ["py_lock"], recorded.stderr
    assert contended[0]["acquisitions"]


@pytest.mark.full
def test_a_thread_that_sleeps_without_the_gil_is_not_blamed_for_it(tmp_path):
    """A waiter names the holder once, and with this interval sleeps on through its successor's hold."""
    program = """
        import ctypes, sys, threading, time
        sys.setswitchinterval(5)
        keep_gil_us = ctypes.PyDLL(None).usleep
        def first():
            keep_gil_us(50_000)
            time.sleep(1)
        def later():
            time.sleep(0.02)
            keep_gil_us(400_000)
        threads = [threading.Thread(target=later, name=name) for name in ("second", "third")]
        for thread in *threads, threading.Thread(target=first, name="first"):
            thread.start()
    """
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, program), flags=("--level", "waits"))
    rows = [row for row in recorded.json["blame"] if row["holder"] == "first"]
    assert 0 < sum(row["wait_ns"] for row in rows) < 300e6, recorded.stderr


@pytest.mark.full
def test_no_wait_is_summed_on_a_host_that_refuses_the_timer(tmp_path):
    program = """
        import os, threading
        def work():
            while True:
                os.stat("/")
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        print(flush=True)
        input()
    """

    def summed(target, **options):
        with attached(tmp_path, target.pid, "--level", "waits", "--max-overhead", "1", **options) as recorded:
            time.sleep(1)
        events = np.concatenate(list(open_trace(recorded.path).events()))
        return np.count_nonzero(events["type"] == Type.SUMMED)

    refusing = without_perf_events(tmp_path)
    with running(python_for("debian"), script(tmp_path, program)) as target:
        target.stdout.readline()
        assert (summed(target) > 0, summed(target, env=refusing)) == (True, 0)
