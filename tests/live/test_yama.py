"""Where Yama limits who may read a process, as on Ubuntu, a job is read whole and the advice is true."""

from pathlib import Path

import pytest
from gilscope.tracefile.reader import open_trace

from tests.live.harness import GILSCOPE, Recorded, running, script
from tests.live.users import NOBODY, as_user, finished
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.core]

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
USER = as_user(NOBODY, ["dac_read_search"])  # since the checkout may be private
ORPHAN = """
    import os, threading, time
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.01)
    first, second, both = threading.RLock(), threading.RLock(), threading.Barrier(2)
    def take(one, other):
        with one:
            both.wait()
            other.acquire()
    threading.Thread(target=take, args=(second, first)).start()
    take(first, second)
"""


@pytest.fixture(autouse=True)
def only_descendants():
    if not SCOPE.exists() or SCOPE.read_text() != "1\n":
        pytest.skip("needs kernel.yama.ptrace_scope=1, which scripts/vmtest has")


def test_a_deadlock_in_an_orphan_is_found_without_root(folder):
    command = "--stop-on", "deadlock", "--duration", 100, "--", python_for("debian"), script(folder, ORPHAN)
    done = finished(*USER, GILSCOPE, "record", *command, cwd=folder)
    assert open_trace(folder / "run.gilscope").end.reason == "deadlock", done.stderr
    assert Recorded(folder / "run.gilscope").json["verdict"]["state"] == "hung"


def test_dump_is_not_offered_as_a_way_to_do_without_root(folder):
    with running(*USER, python_for("debian"), "-c", "print(flush=True); input()") as target:
        target.stdout.readline()
        done = finished(*USER, GILSCOPE, "record", "-p", target.pid, cwd=folder)
    assert (done.returncode, "ptrace_scope is 1" in done.stderr) == (2, True), done.stderr


def test_dump_says_that_yama_is_why_it_may_not_read(folder):
    with running(*USER, python_for("debian"), "-c", "print(flush=True); input()") as target:
        target.stdout.readline()
        done = finished(*USER, GILSCOPE, "dump", "-p", target.pid, cwd=folder)
    assert (done.returncode, "ptrace_scope is 1" in done.stderr) == (2, True), done.stderr
