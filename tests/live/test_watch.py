"""`gilscope watch` saves a trace for each new finding and on request, and goes on."""

import os
import re
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest
from gilscope.tracefile.reader import open_trace
from prometheus_client.parser import text_string_to_metric_families

import gilscope
from gilscope.watching.folder import Folder
from tests.live.harness import GILSCOPE, TIMEOUT_S, read_until, run, running, script, tell
from tests.pythons import python_for

pytestmark = pytest.mark.live

# It does what each line says, while another thread ticks.
SERVICE = """
    import ctypes, os, sys, threading, time
    state = threading.Lock()

    def tick():
        while True:
            with state:
                time.sleep(0.001)
            time.sleep(0.01)

    def hog():
        ctypes.PyDLL(None).usleep(400_000)

    def stall():
        with state:
            time.sleep(4)

    def deadlock():
        other = threading.Lock()
        def take(first, second):
            with first:
                time.sleep(0.05)
                with second:
                    pass
        for locks in (state, other), (other, state):
            threading.Thread(target=take, args=locks, daemon=True).start()

    def crash():
        ctypes.string_at(0)

    def crash_a_child():
        if not os.fork():
            time.sleep(0.5)
            crash()
        os.wait()

    threading.Thread(target=tick, name="ticker", daemon=True).start()
    print(flush=True)
    for line in sys.stdin:
        globals()[line.strip()]()
        print(flush=True)
"""


@pytest.fixture
def service(tmp_path):
    with running(python_for("debian"), script(tmp_path, SERVICE)) as process:
        process.stdout.readline()
        yield process


def ask(service, what):
    tell(service, what)
    service.stdout.readline()


@contextmanager
def watching(service, folder, *flags):
    with running(GILSCOPE, "watch", "-p", service.pid, "-o", folder, *flags, stderr=subprocess.PIPE) as watch:
        watch.log = read_until(watch.stderr, "SIGUSR1 saves")
        yield watch
        watch.terminate()
        watch.log += watch.communicate(timeout=TIMEOUT_S)[1]
    assert watch.returncode == 0, watch.log


def saved(folder, reason):
    return [gilscope.load(path, stall=2) for path in folder.glob(f"*Z*-{reason}*.gilscope")]


def scrape(log):
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", log)[0]
    with build_opener(ProxyHandler({})).open(url, timeout=TIMEOUT_S) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_each_bug_is_saved_once_and_a_signal_saves_too(tmp_path, service):
    folder = tmp_path / "traces"
    with watching(service, folder, "--metrics", ":0", "--keep-last", 4, "--save-on", "gil-hog") as watch:
        ask(service, "hog")
        watch.log += read_until(watch.stderr, "saved in")
        ask(service, "hog")
        assert "Another" in run("watch", "-p", service.pid, "-o", folder).stderr
        asked_at = time.monotonic_ns()
        watch.send_signal(signal.SIGUSR1)
        watch.log += read_until(watch.stderr, "SIGUSR1: saved in")
        metrics = scrape(watch.log)
    [hog], [asked] = saved(folder, "gil-hog"), saved(folder, "SIGUSR1")
    assert len([line for line in watch.log.splitlines() if "gil-hog" in line]) == 1, watch.log
    assert (hog.complete, asked.complete) == (True, True)
    assert "gil-hog" in {each.kind for each in hog.findings}
    assert max(each.end for each in open_trace(*folder.glob("*SIGUSR1*")).coverage.values()) >= asked_at
    assert all(thread["stack"] for thread in asked.to_dict()["threads"] if thread["state"] != "running")
    assert metrics["gilscope_findings_total", "gil-hog", "warning"] == 1
    assert metrics["gilscope_wait_seconds_total", "false", "gil"] > 0.3
    assert metrics["gilscope_state", "healthy"] + metrics["gilscope_state", "limited"] == 1
    assert 0 <= metrics["gilscope_gil_utilization", "python3 program.py"] <= 1
    assert service.poll() is None


@pytest.mark.full
def test_a_stall_and_a_crash_are_saved_and_a_later_watch_knows_them(tmp_path, service):
    folder = tmp_path / "traces"
    with watching(service, folder, "--stall", 2) as watch:
        ask(service, "stall")
        read_until(watch.stderr, "warning stall-")
    with watching(service, folder, "--stall", 2) as watch:
        ask(service, "stall")
        read_until(watch.stderr, "already")
        ask(service, "crash")
        watch.wait(TIMEOUT_S)
    [stall], [crash], [left] = (saved(folder, reason) for reason in ("stall", "crash", "flight"))
    assert (stall.verdict.state, crash.verdict.state, left.complete) == ("stalled", "crashed", True)
    assert "the processes have ended" in watch.log


@pytest.mark.full
def test_a_trace_of_several_findings_is_named_after_the_hang(tmp_path, service):
    folder = tmp_path / "traces"
    with watching(service, folder, "--max-overhead", 0) as watch:
        ask(service, "deadlock")
        read_until(watch.stderr, "error deadlock-")
    assert [trace.verdict.state for trace in saved(folder, "deadlock")] == ["hung"]


def test_a_full_folder_loses_its_oldest_traces_and_those_of_findings_last(tmp_path):
    reasons = "stall-00000000", "SIGUSR1", "SIGUSR1", "gil-hog-00000000", "SIGUSR1"
    (tmp_path / "mine.gilscope").write_bytes(bytes(5000))
    with closing(Folder(tmp_path, 3500)) as folder:
        paths = []
        for age, reason in enumerate(reasons):
            paths.append(folder.new_path(reason))
            paths[-1].write_bytes(bytes(1000))
            os.utime(paths[-1], (time.time() + age,) * 2)
        assert folder.make_room() == paths[1:3]
        folder.flight.write_bytes(bytes(9000))
        assert folder.make_room() == [paths[0], paths[3]]
    assert set(tmp_path.iterdir()) == {tmp_path / "mine.gilscope", folder.flight, paths[4]}
