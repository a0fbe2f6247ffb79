"""Things about a host or a process that most lack: a time namespace, a stop, trampolines, packed symbols."""

import lzma
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.live.builds import names
from tests.live.harness import (
    GILSCOPE,
    TIMEOUT_S,
    Recorded,
    attached,
    dump,
    library,
    read_until,
    running,
    script,
    wait_until,
)
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = pytest.mark.live


@pytest.mark.parametrize("offset", ["600", "-5"])
def test_times_are_right_in_a_time_namespace(tmp_path, offset):
    source = "import time; time.sleep(1)"
    recorded = Recorded(tmp_path / "run.gilscope")
    command = GILSCOPE, "record", "-o", recorded.path, "--", python_for("debian"), "-c", source
    subprocess.run(
        ["unshare", "--time", f"--monotonic={offset}", "--fork", *command], check=True, timeout=TIMEOUT_S
    )
    assert 1e9 < recorded.json["duration_ns"] < 5e9 * SLOWDOWN
    [sleep] = [wait for wait in recorded.json["waits"] if wait["resource"] == "time"]
    assert 0.95e9 < sleep["total_ns"] < 1.5e9 * SLOWDOWN
    assert "clock_nanosleep" in str(sleep["stack"])


TIMED_WAIT = """
    import threading, time
    state_lock = threading.RLock()
    state_lock.acquire()
    threading.Thread(target=lambda: state_lock.acquire(timeout=900), name="waiter").start()
    print("ready", flush=True)
    time.sleep(900)
"""


def stop_and_continue(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    os.kill(pid, signal.SIGCONT)


def test_a_timed_wait_keeps_its_lock_after_a_stop(tmp_path):
    def waiter():
        return next(thread for thread in dump(process.pid)["threads"] if thread["name"] == "waiter")

    with running(python_for("debian"), script(tmp_path, TIMED_WAIT)) as process:
        read_until(process.stdout, "ready")
        wait_until(lambda: waiter()["holder_tid"])
        with attached(tmp_path, process.pid, "--level", "waits") as recorded:
            stop_and_continue(process.pid)
            time.sleep(0.5 * SLOWDOWN)
            assert (waiter()["syscall"], waiter()["holder_tid"]) == ("futex", process.pid)
    waits = [wait for wait in recorded.json["waits"] if "waiter" in wait["threads"]]
    assert {wait["on"] for wait in waits} == {"program.state_lock"}, waits


@pytest.mark.parametrize("python", [build("debian-13"), build("pyenv-3.12"), build("debian-sid-3.15")])
def test_native_frames_go_through_perfs_trampolines(tmp_path, python):
    source = "def inner(_):\n print(flush=True); input()\ndef outer(): sorted([1], key=inner)\nouter()"

    def functions(*options):
        with running(python_for(python), *options, "-c", source) as process:
            read_until(process.stdout, "\n")
            [thread] = wait_until(
                lambda: [each for each in dump(process.pid)["threads"] if each["syscall"] == "read"]
            )
        Path(f"/tmp/perf-{process.pid}.map").unlink(missing_ok=True)
        return names(thread["stack"])

    plain, with_trampolines = functions(), functions("-X", "perf")
    landmarks = "read", "inner", "outer", "<module>", "PyEval_EvalCode", "Py_RunMain"
    order = [name for name in plain if name in landmarks]
    assert order[-5:] == list(landmarks[1:])
    assert [name for name in with_trampolines if name in landmarks] == order


def test_a_stripped_librarys_packed_symbols_name_its_frames(tmp_path):
    """As Fedora packs them into .gnu_debugdata."""
    source = """
        #include <unistd.h>
        __attribute__((noinline)) static void hidden_rest(void) { write(1, "\\n", 1); pause(); }
        void enter(void) { hidden_rest(); }
    """
    built = library(tmp_path, source, "-w", name="packed.c")
    symbols = tmp_path / "symbols"
    subprocess.run(["objcopy", "--only-keep-debug", built, symbols], check=True)
    symbols.write_bytes(lzma.compress(symbols.read_bytes()))
    subprocess.run(
        ["objcopy", "--strip-all", "--add-section", f".gnu_debugdata={symbols}", built], check=True
    )
    with running(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{built}').enter()") as process:
        read_until(process.stdout, "\n")
        [thread] = wait_until(
            lambda: [each for each in dump(process.pid)["threads"] if each["syscall"] == "pause"]
        )
    assert names(thread["stack"])[1:3] == ["hidden_rest", "enter"]
