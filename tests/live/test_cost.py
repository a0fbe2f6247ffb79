"""The analysis of real jobs with very many threads or locks stays small, and so does watching them."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack

import pytest
from gilscope.analysis.run import Live
from gilscope.analysis.views.exports import tables
from gilscope.tracer.options import Options
from gilscope.tracer.recording.recorder import Recorder

import gilscope
from tests.live.harness import GILSCOPE, WORKLOADS, record, script
from tests.machine import SLOWDOWN

pytestmark = pytest.mark.live


def report(path, *flags):
    """Returns the output, the CPU seconds and the peak megabytes."""
    # A child's peak starts at its parent's, so a small process is put in between.
    launcher = """if True:
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=sys.stderr)"""
    command = [sys.executable, "-c", launcher, GILSCOPE, "report", os.fspath(path), *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, *map(float, done.stderr.split()[-2:])


@pytest.mark.alone
@pytest.mark.full
def test_a_queue_of_two_thousand_threads_has_a_small_report_that_adds_up(tmp_path):
    recorded = record(tmp_path, sys.executable, WORKLOADS / "queue_on_lock.py", "2000")
    text, seconds, megabytes = report(recorded.path, "--json")
    assert (len(text) < 30e6, seconds < 6 * SLOWDOWN, megabytes < 400) == (True, True, True)
    data, by_lock, by_waiter = json.loads(text), Counter(), Counter()
    for row in data["blame"]:
        by_lock[row["lock_id"]] += row["wait_ns"]
        by_waiter[row["waiter_tid"]] += row["wait_ns"]
    assert data["blame_summed"]
    assert by_lock == Counter({lock["id"]: lock["wait_ns"] for lock in data["locks"]})
    assert by_waiter == Counter({t["tid"]: t["gil_wait_ns"] + t["lock_wait_ns"] for t in data["threads"]})


@pytest.mark.alone
@pytest.mark.full
def test_very_many_distinct_locks_are_a_few_rows(tmp_path):
    count = 150_000
    recorded = record(tmp_path, sys.executable, WORKLOADS / "distinct_locks.py", str(count))
    text, seconds, megabytes = report(recorded.path, "--json")
    assert (seconds < 10 * SLOWDOWN, megabytes < 500) == (True, True)
    locks = json.loads(text)["locks"]
    assert len(locks) < 1000
    assert sum(lock["acquisitions"] or 0 for lock in locks) >= count


def test_too_many_intervals_are_refused_with_a_remedy(tmp_path, monkeypatch):
    trace = record(tmp_path, sys.executable, "-c", "pass").trace
    monkeypatch.setattr(tables, "MAX_INTERVAL_EVENTS", 10)
    with pytest.raises(gilscope.GilscopeError, match="only for up to 10 events") as refusal:
        _ = trace.intervals
    assert "parquet" in refusal.value.remedy


def test_the_tracer_and_the_live_analysis_forget_what_a_forking_server_has_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("gilscope.tracefile.recent.LINGER_NS", 1_000_000_000)
    program = """
        import os, threading, time
        for _ in range(20):
            if not os.fork():
                time.sleep(0.05)
                threading.Event().wait(0.01)
                os._exit(0)
            os.wait()
        for _ in range(300):
            thread = threading.Thread(target=time.sleep, args=[0])
            thread.start()
            thread.join()
        while os.path.exists(__file__):
            time.sleep(0.1)
    """
    sinks, most = [], 0

    def make_sink(header):
        sinks.append(Live(header))
        return sinks[0]

    path = script(tmp_path, program)
    with (
        Recorder(Options(command=[sys.executable, os.fspath(path)]), make_sink) as recorder,
        ExitStack() as end,
    ):
        end.callback(path.unlink)
        deadline, next_reading = time.monotonic() + 40 * SLOWDOWN, 0
        while recorder.step() and time.monotonic() < deadline:
            if time.monotonic() > next_reading:
                next_reading, run = time.monotonic() + 0.3, sinks[0].read()
                most = max(most, len(run.threads))
                known = [thread for image in recorder._tree.images.values() for thread in image.threads]
                # The program before the exec stays, as the server's parent.
                if most > 150 and len(run.threads) < 100 and (len(run.processes), len(known)) == (2, 1):
                    break
        else:
            pytest.fail(f"{len(run.threads)} threads and {len(run.processes)} processes are still kept")
        assert recorder._stacks._keys.keys() == recorder._tree.images.keys()
