"""Threads that /proc doesn't describe as usual: io_uring's, and all of them under gVisor."""

import json
import shutil
import subprocess
import time

import pytest

from tests.live.harness import GILSCOPE, TIMEOUT_S, dump, findings, record, script
from tests.live.hung_jobs import started
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

# The ring has a thread in the kernel that polls it, and that sleeps after 10 ms.
WITH_RING = """
    import ctypes, struct, sys, time

    libc = ctypes.CDLL(None)
    parameters = ctypes.create_string_buffer(struct.pack("5I", 0, 0, 2, 0, 10), 120)
    assert libc.syscall(425, 8, parameters) >= 0
    print("ready", flush=True)
    if sys.argv[1] == "hang":
        semaphore = ctypes.create_string_buffer(32)
        libc.sem_init(semaphore, 0, 0)
        libc.sem_wait(semaphore)
    time.sleep(0.5)
"""
TRANSFERS = """
    import sys, threading, time

    a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def transfer(first, second):
        with first:
            if both.wait():
                print("ready", flush=True)
            with second:
                pass

    if sys.argv[1] == "hang":
        for pair in (a, b), (b, a):
            threading.Thread(target=transfer, args=pair).start()
    else:
        print("ready", flush=True)
        while True:
            time.sleep(0.5)
"""
DUMP_AND_KILL = """
    import subprocess, sys, time

    job = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE)
    job.stdout.readline()
    time.sleep(1)
    flags = "--json", "--stall", "1", "--fail-on", "error"
    done = subprocess.run([sys.argv[1], "dump", *flags, "-p", str(job.pid)])
    job.kill()
    sys.exit(done.returncode)
"""


def test_a_thread_of_io_uring_hides_no_hang(tmp_path):
    with started(python_for("debian"), script(tmp_path, WITH_RING), "hang") as process:
        time.sleep(0.7)
        report = dump(process.pid)
    assert [each["kind"] for each in findings(report)] == ["deadlock"], report["verdict"]
    assert [thread["name"] for thread in report["threads"]] == ["MainThread"]


@pytest.mark.core
@pytest.mark.full
def test_a_thread_of_io_uring_is_not_recorded_as_the_jobs_own(tmp_path):
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, WITH_RING), "end")
    assert [thread["name"] for thread in recorded.json["threads"]] == ["MainThread"]
    assert recorded.json["processes"][-1]["exit"] == 0


def dump_under_gvisor(folder, python, argument):
    if not shutil.which("runsc"):
        pytest.skip("no gVisor: apt-get install runsc")
    sandbox = "runsc", "--root", folder / "state", "--network=none", "--ignore-cgroups", "do"
    job = python_for(python), script(folder, TRANSFERS), argument
    command = *sandbox, python_for("debian"), script(folder, DUMP_AND_KILL, "driver.py"), GILSCOPE, *job
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.full
@pytest.mark.host_cpu
@pytest.mark.parametrize("python", [build("debian"), build("pyenv-3.8"), build("conda-3.14")])
def test_under_gvisor_a_deadlock_of_with_blocks_is_found(tmp_path, python):
    status, report = dump_under_gvisor(tmp_path, python, "hang")
    assert [each["kind"] for each in findings(report)] == ["deadlock"], report["verdict"]
    assert (status, report["verdict"]["state"]) == (1, "hung")


@pytest.mark.full
@pytest.mark.host_cpu
def test_under_gvisor_nothing_is_claimed_of_other_sleeps(tmp_path):
    status, report = dump_under_gvisor(tmp_path, "debian", "idle")
    assert (status, report["verdict"]["state"], findings(report)) == (1, "unknown", [])
    assert [thread["state"] for thread in report["threads"]] == ["syscall"]
