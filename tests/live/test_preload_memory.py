"""The preloaded library takes little of a job's address space, so a job that fits its limits still does."""

import os
import signal
import subprocess
import sys

import pytest

from tests.live.harness import TIMEOUT_S, Recorded, launched, script, tell
from tests.live.test_preload import COUNTED, PRELOAD, check_counted, preloaded
from tests.pythons import python_for

ALLOWANCE = 3 << 20
SIZE = """
import ctypes, os, resource, threading
threading.stack_size(1 << 18)
ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX, since each arena would reserve 64 MB
def size(field="VmSize"):
    return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith(field))
"""


def bare_peak(source):
    command = python_for("debian"), "-c", f"{source}\nprint(size('VmPeak'))"
    return int(subprocess.check_output(command))


@pytest.mark.parametrize("when", ["before", pytest.param("itself", marks=pytest.mark.full)])
def test_a_job_that_fits_its_address_limit_still_does_and_is_watched(tmp_path, when):
    source = f"{SIZE}\nkept = bytearray(10 << 20)\n{COUNTED}"
    limit = bare_peak(source) + ALLOWANCE
    if when == "before":
        command = "prlimit", f"--as={limit}", python_for("debian"), "-c", source
    else:
        setting = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({limit}, {limit}))"
        command = python_for("debian"), "-c", setting + source
    check_counted(preloaded(tmp_path, *command))


@pytest.mark.full
def test_mlockall_locks_little_more_than_without_it(tmp_path):
    source = f"{SIZE}\nassert not ctypes.CDLL(None).mlockall(3)\nfor _ in range(50): exec({COUNTED!r})"
    if subprocess.run([python_for("debian"), "-c", source], capture_output=True).returncode:
        pytest.skip("may not lock so much memory")
    recorded = preloaded(tmp_path, python_for("debian"), "-c", f"{source}\nprint(size('VmLck'))")
    assert (recorded.status, recorded.json["lost_events"]) == (0, 0), recorded.stderr
    assert int(recorded.stdout) < bare_peak(source) + ALLOWANCE


@pytest.mark.full
def test_a_backlog_takes_nothing_from_a_limit_and_none_of_it_is_lost(tmp_path):
    """The recorder is stopped, so the events go through several segments, from a process and its child."""
    source = f"""{SIZE}
print(size(), flush=True); input()
child, lock, sizes = os.fork(), threading.Lock(), []
for _ in range(2):
    for _ in range(100_000):
        with lock: pass
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)) if not sizes else None
    sizes.append(size())
if not child:
    os._exit(0)
os.wait()
print(max(sizes), flush=True); input()
"""
    with launched(tmp_path, python_for("debian"), "-c", f"{COUNTED}\n{source}", flags=PRELOAD) as recorded:
        before = int(recorded.process.stdout.readline())
        recorded.process.send_signal(signal.SIGSTOP)
        tell(recorded.process)
        after = int(recorded.process.stdout.readline())
        recorded.process.send_signal(signal.SIGCONT)
        tell(recorded.process)
    assert after - before < 2 << 20
    assert recorded.json["lost_events"] == 0, recorded.stderr
    assert [lock["acquisitions"] for lock in recorded.json["locks"]].count(200_000) == 2


@pytest.mark.full
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_worker_that_has_changed_its_user_can_still_map_more(tmp_path):
    source = f"""{COUNTED}
import os
os.setuid(65534)
lock = threading.Lock()
for _ in range(200_000):
    with lock: pass
"""
    recorded = preloaded(tmp_path, python_for("debian"), "-c", source)
    assert 200_000 in [lock["acquisitions"] for lock in recorded.json["locks"]], recorded.stderr


SHORT_OF_ROOM = """
    import os, sys
    from gilscope import cli
    from gilscope.tracer.recording import stack_reader
    class Room(tuple):
        def __getitem__(self, rank):
            return 1 << 30 if os.path.exists("room") else open("dropped", "w").close() or -1
    stack_reader._MAX_QUEUED_BYTES = Room(stack_reader._MAX_QUEUED_BYTES)
    sys.exit(cli.main())
"""
REPEATED = """
    import os, threading, time
    first, second = threading.Lock(), threading.Lock()
    def nest(outer, inner):
        with outer, inner: pass
    def repeat(*locks):
        while not os.path.exists("end"):
            nest(*locks), time.sleep(0.001)
    for locks in (first, second), (second, first):
        thread = threading.Thread(target=repeat, args=locks)
        thread.start(), time.sleep(1)
        while not os.path.exists("dropped"):
            time.sleep(0.01)
        open("room", "w").close(), time.sleep(1), open("end", "w").close()
        thread.join(), os.remove("end")
"""


@pytest.mark.full
def test_a_stack_that_the_recorder_had_no_room_for_is_sent_again(tmp_path):
    recorded = Recorded(tmp_path / "trace.gilscope")
    recorder = sys.executable, script(tmp_path, SHORT_OF_ROOM, "recorder.py"), "record", "-o", recorded.path
    job = python_for("debian"), script(tmp_path, REPEATED)
    subprocess.run([*recorder, *PRELOAD, "--", *job], cwd=tmp_path, check=True, timeout=TIMEOUT_S)
    sides = recorded.finding("lock-order-inversion")["evidence"]
    assert all("nest" in [frame["function"] for frame in side["stack"]] for side in sides)
