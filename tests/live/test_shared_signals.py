"""A signal for the whole job is the job's business. gilscope kills only when it is asked to end the job."""

import os
import signal
import time
from contextlib import contextmanager

import pytest

from tests.live.harness import CASES, TIMEOUT_S, launched, read_until, record, script, wait_until
from tests.live.test_signals import STUBBORN, the_python
from tests.live.test_terminal import has_echo, terminal
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

FULL = pytest.mark.full
SHORT_GRACE = "--grace", 0.2
CTRL_C, CTRL_BACKSLASH = "\x03", "\x1c"


def check_left_alone(recorded):
    assert recorded.status == 0, recorded.stderr
    assert {(each["told_to_end_ns"], each["killed"]) for each in recorded.json["processes"]} == {(None, None)}


@contextmanager
def on_a_terminal(folder, *command, flags=SHORT_GRACE):
    """Yields the Recorded, and a function that types keys and waits for an answer."""
    environment = {**os.environ, "HOME": str(folder), "TERM": "xterm"}
    with terminal() as (screen, streams):

        def type_in(keys, answer):
            os.write(screen.fileno(), keys.encode())
            return read_until(screen, answer)

        type_in.screen = screen
        options = {"before": ("setsid", "-c"), "env": environment, "cwd": folder, **streams}
        with launched(folder, *command, flags=flags, **options) as recorded:
            yield recorded, type_in


@pytest.mark.parametrize(
    "send",
    [
        pytest.param("os.killpg(0, 15)", marks=pytest.mark.core),
        pytest.param("os.killpg(0, 2); time.sleep(0.3); os.killpg(0, 2)", marks=FULL),
        pytest.param("os.killpg(0, 1)", marks=FULL),
        pytest.param("""subprocess.run(["sh", "-c", "kill -TERM 0"])""", marks=FULL),
    ],
)
def test_a_job_that_signals_its_own_group_carries_on(tmp_path, send):
    source = f"""
        import os, signal, subprocess, time
        got = []
        for number in (1, 2, 15):
            signal.signal(number, lambda number, _: got.append(number))
        worker = subprocess.Popen(["sleep", "999"])
        {send}
        worker.wait()
        time.sleep(1.5 * {SLOWDOWN})
        print(len(got))
    """
    command = python_for("debian"), script(tmp_path, source)
    recorded = record(tmp_path, *command, flags=SHORT_GRACE, start_new_session=True)
    check_left_alone(recorded)
    assert int(recorded.stdout) == send.count("kill")


def test_a_repl_takes_any_number_of_ctrl_cs(tmp_path):
    with on_a_terminal(tmp_path, python_for("debian"), "-q") as (recorded, type_in):
        type_in("", ">>> ")
        for _ in range(2):
            wait_until(lambda: not has_echo(type_in.screen))
            time.sleep(0.2 * SLOWDOWN)  # readline misses a signal just before it waits
            type_in(CTRL_C, ">>> ")
        type_in("import time; time.sleep(1.2); print(6 * 7)\n", "42")
        assert "told" not in type_in("exit()\n", "The trace is in")
    check_left_alone(recorded)


@FULL
@pytest.mark.parametrize("way", ["keys", "kill"])
def test_a_job_that_ignores_ctrl_c_ends_in_the_ways_that_gilscope_names(tmp_path, way):
    with on_a_terminal(tmp_path, python_for("debian"), "-c", f"print('up'); {STUBBORN}") as (
        recorded,
        type_in,
    ):
        type_in("", "up\r\n\r\n")
        type_in(CTRL_C, f"press Ctrl-\\ or run: kill {recorded.process.pid}")
        if way == "kill":
            recorded.process.terminate()
        type_in(CTRL_BACKSLASH * (way == "keys"), "The trace is in")
    python = the_python(recorded)
    assert (recorded.status, python["killed"]) == {"keys": (131, None), "kill": (137, "grace")}[way]
    assert (python["told_to_end_ns"] > 0, recorded.findings("error")) == (True, [])


@FULL
def test_ctrl_c_gets_out_of_a_deadlocked_gil(tmp_path):
    with on_a_terminal(tmp_path, python_for("debian"), CASES / "sqlite_udf_gil_mutex.py") as (
        recorded,
        type_in,
    ):
        type_in("", "ERROR")
        type_in(CTRL_C, "The trace is in")
    assert (recorded.status, the_python(recorded)["killed"]) == (137, "deadlocked")
    assert "GIL" in recorded.finding("deadlock")["locks"]


@FULL
@pytest.mark.parametrize(("handling", "status"), [("raise", 130), ("time.sleep(1.5)", 0)])
def test_a_deadlock_that_ctrl_c_breaks_is_still_reported(tmp_path, handling, status):
    source = f"""
        import threading, time
        first, second = threading.RLock(), threading.RLock()
        both = threading.Barrier(2)
        def take(one, other):
            with one:
                both.wait()
                other.acquire()
        threading.Thread(target=take, args=(second, first), daemon=True).start()
        try:
            take(first, second)
        except KeyboardInterrupt:
            {handling}
    """
    with on_a_terminal(tmp_path, python_for("debian"), script(tmp_path, source)) as (recorded, type_in):
        type_in("", "ERROR")
        assert "SIGINT told the job to end" in type_in(CTRL_C, "The trace is in")
    assert (recorded.status, recorded.json["verdict"]["state"]) == (status, "hung")


@FULL
def test_under_timeout_a_job_that_does_not_end_is_killed_after_the_grace(tmp_path):
    command = python_for("debian"), "-c", STUBBORN
    with launched(tmp_path, *command, flags=SHORT_GRACE, before=("timeout", "999")) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.send_signal(signal.SIGALRM)  # which is how its time runs out
        recorded.process.wait(TIMEOUT_S)
    assert the_python(recorded)["killed"] == "grace"


@FULL
def test_ctrl_c_after_the_command_has_ended_is_for_what_it_left_running(tmp_path):
    shell = 'setsid sleep 999 >/dev/null 2>&1 & "$0" -c ""'
    with on_a_terminal(tmp_path, "sh", "-c", shell, python_for("debian"), flags=()) as (recorded, type_in):
        type_in("", "Ctrl-C ends that")
        type_in(CTRL_C, "The trace is in")
    assert [each["exit"] for each in recorded.json["processes"] if each["name"] == "sleep"] in ([-15], [None])
