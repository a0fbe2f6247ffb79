"""What is beyond a limit may hide a hang. So the report says so, is not healthy, and fails --fail-on."""

import json
import sys
import time

import pytest

from tests.live.harness import PROGRAMS, run, script
from tests.live.hung_jobs import HANGS, started

pytestmark = pytest.mark.live

# One work item is queued again and again, since a million futures take 2 GB.
LONG_QUEUE = """
    import time
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(1)
    pool.submit(time.sleep, 1000)
    pool.submit(int)
    time.sleep(0.1)
    item = pool._work_queue.get()
    for _ in range(1_000_000):
        pool._work_queue.put(item)
    last = pool.submit(int)
    print("ready", flush=True)
    last.result()
"""
LARGE_POLL = """
    import os, resource, select
    resource.setrlimit(resource.RLIMIT_NOFILE, (9000, 9000))
    poll, (reading, _) = select.poll(), os.pipe()
    for _ in range(8200):
        poll.register(os.dup(reading), select.POLLIN)
    print("ready", flush=True)
    poll.poll()
"""


def check_fails(folder, program, *command):
    with started(sys.executable, *program) as process:
        time.sleep(0.2)
        flags = "--fail-on", "deadlock", "--stall", 1000, "-o", folder / "trace"
        done = run(*command, "-p", process.pid, *flags)
    assert done.returncode == 1, done.stdout + done.stderr
    assert "A hang may have been missed" in done.stdout + done.stderr
    assert (
        json.loads(run("report", "--json", "--stall", 1000, folder / "trace").stdout)["verdict"]["state"]
        == "unknown"
    )


@pytest.mark.parametrize(
    "command", [["dump"], pytest.param(["record", "--duration", 1], marks=pytest.mark.full)]
)
def test_a_task_that_was_not_read_fails_the_gate(tmp_path, command):
    check_fails(tmp_path, [HANGS / "crowds.py", "deep", 4500], *command)


@pytest.mark.full
@pytest.mark.parametrize("source_code", [LONG_QUEUE, LARGE_POLL], ids=["queue", "poll"])
def test_so_does_a_wait_that_was_not_followed(tmp_path, source_code):
    check_fails(tmp_path, [script(tmp_path, source_code)], "dump")


@pytest.mark.full
def test_so_does_a_recording_that_ends_before_the_tasks_are_read(tmp_path):
    program = HANGS / "crowds.py", "last_slot_twin", 200_000  # half of these have to be read whole
    check_fails(tmp_path, program, "record", "--duration", 0.1)


@pytest.mark.full
def test_so_does_a_recording_that_ends_before_the_threads_are_read(tmp_path):
    check_fails(tmp_path, [PROGRAMS / "parked.py", "deep", 4000, 1], "record", "--duration", 0.1)
