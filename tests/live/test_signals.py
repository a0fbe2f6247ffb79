"""A launched job gets each signal once, and the time to shut down, while the recording goes on."""

import os
import re
import signal
import sys
import time

import pytest
from gilscope.tracer.process import procfs

from tests.live.harness import (
    CASES,
    PROGRAMS,
    TIMEOUT_S,
    attached,
    launched,
    read_until,
    record,
    running,
    script,
)
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

COUNTER, CHECKPOINT = PROGRAMS / "count_signals.py", PROGRAMS / "checkpoint.py"
STUBBORN = (
    "import signal as s, time; [s.signal(n, s.SIG_IGN) for n in (2, 15)]; print(flush=True); time.sleep(999)"
)


def prose(recorded):
    return " ".join(recorded.stderr.split())


def the_python(recorded):
    return next(process for process in recorded.json["processes"] if process["python"])


def to_gilscope(recorder, job, number):
    os.kill(recorder, number)


def to_the_group(recorder, job, number):
    os.killpg(recorder, number)


def as_timeout_does(recorder, job, number):
    os.kill(recorder, number)
    os.killpg(recorder, number)


def as_slurm_does(recorder, job, number):
    for pid in (*procfs.descendants(recorder), recorder):
        os.kill(pid, number)


def to_gilscope_and_then_the_job(recorder, job, number):
    os.kill(recorder, number)
    os.kill(job, number)


@pytest.mark.parametrize(
    "send",
    [
        pytest.param(to_gilscope, marks=pytest.mark.core),
        pytest.param(to_the_group, marks=pytest.mark.core),
        # Two copies count as one only if they arrive close together.
        pytest.param(as_timeout_does, marks=pytest.mark.alone),
        pytest.param(as_slurm_does, marks=pytest.mark.alone),
        pytest.param(to_gilscope_and_then_the_job, marks=[pytest.mark.alone, pytest.mark.ebpf_only]),
    ],
)
def test_each_signal_arrives_exactly_once(tmp_path, send):
    names = ["SIGUSR1", "SIGUSR2", "SIGUSR1", "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTERM"]
    with launched(tmp_path, python_for("debian"), COUNTER, flags=("--grace", 0), process_group=0) as recorded:
        recorder = recorded.process
        job = int(read_until(recorder.stdout, "\n"))
        for name in names:
            send(recorder.pid, job, signal.Signals[name])
            recorded.stdout += read_until(recorder.stdout, "\n")
            time.sleep(0.3 * SLOWDOWN)  # for a second copy to arrive, if there is one
    assert (recorded.stdout.split(), recorded.status) == (names, 7), recorded.stderr
    assert recorded.json["complete"]


@pytest.mark.ebpf_only
def test_sigusr1_ends_nothing(tmp_path):
    with launched(tmp_path, python_for("debian"), COUNTER, flags=("--grace", 0.1)) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.send_signal(signal.SIGUSR1)
        read_until(recorded.process.stdout, "SIGUSR1")
        time.sleep(0.5)
    assert (recorded.status, the_python(recorded)["told_to_end_ns"]) == (7, None)
    with running(python_for("debian"), COUNTER) as target:
        read_until(target.stdout, "\n")
        with attached(tmp_path, target.pid) as recorded:
            recorded.process.send_signal(signal.SIGUSR1)
        assert (target.communicate("")[0], recorded.status, recorded.json["complete"]) == ("", 0, True)


@pytest.mark.parametrize(
    ("name", "shell", "status"),
    [
        ("SIGTERM", (), 0),
        ("SIGINT", (), 0),
        ("SIGTERM", ("sh", "-c", '"$@"; exit 9', "sh"), 143),  # which dies, and leaves an orphan
        ("SIGINT", ("bash", "-c", 'trap : INT; "$@"; exit 9', "bash"), 9),  # which waits for its child
    ],
)
def test_a_job_saves_its_work_with_its_workers_and_that_is_recorded(tmp_path, name, shell, status):
    with launched(tmp_path, *shell, python_for("debian"), CHECKPOINT) as recorded:
        read_until(recorded.process.stdout, "training")
        recorded.process.send_signal(signal.Signals[name])
    assert (recorded.stdout.strip(), recorded.status) == ("saved 1 True", status), recorded.stderr
    assert [lock["acquisitions"] for lock in recorded.json["locks"] if "saving" in lock["name"]] == [10]
    assert "waiting up to 30 s (--grace) for the command to end" in recorded.stderr
    assert ("A second Ctrl-C" in recorded.stderr) == (name == "SIGINT")
    told = rf"{name} told the job to end. \S+ s later, python3 checkpoint.py \(pid \d+\) exited with status 0"
    assert re.search(told, prose(recorded))
    assert not recorded.findings()


@pytest.mark.alone
def test_a_duration_lets_the_job_save_its_work(tmp_path):
    recorded = record(tmp_path, python_for("debian"), CHECKPOINT, flags=("--duration", 1.5 * SLOWDOWN))
    assert (recorded.stdout, recorded.status) == ("training\nsaved 1 True\n", 124), recorded.stderr
    assert "because of --duration" in prose(recorded)


def test_a_job_that_does_not_end_is_killed_after_the_grace_and_the_report_says_so(tmp_path):
    with launched(tmp_path, python_for("debian"), "-c", STUBBORN, flags=("--grace", 1)) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.terminate()
        recorded.process.wait(TIMEOUT_S)
    process = the_python(recorded)
    assert (recorded.status, process["exit"], process["killed"]) == (137, -9, "grace")
    assert recorded.json["duration_ns"] - process["told_to_end_ns"] >= 1e9
    assert "with SIGKILL, when the time of --grace was up" in prose(recorded)


def test_a_second_ctrl_c_ends_the_job_at_once(tmp_path):
    with launched(tmp_path, python_for("debian"), "-c", STUBBORN, flags=("--grace", 0)) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.send_signal(signal.SIGINT)
        read_until(recorded.process.stderr, "waiting for the command to end. A second Ctrl-C ends it now.")
        recorded.process.send_signal(signal.SIGINT)
    assert (recorded.status, the_python(recorded)["killed"]) == (137, "interrupted")
    assert recorded.json["complete"]


def test_a_job_whose_gil_is_deadlocked_is_not_waited_for(tmp_path):
    case = CASES / "sqlite_udf_gil_mutex.py"
    with launched(tmp_path, python_for("debian"), case, flags=("--grace", 0)) as recorded:
        read_until(recorded.process.stderr, "ERROR deadlock")
        recorded.process.send_signal(signal.SIGINT)
    assert (recorded.status, the_python(recorded)["killed"]) == (137, "deadlocked")
    assert "GIL" in recorded.finding("deadlock")["locks"]


def test_a_deadlock_that_the_signal_breaks_is_still_reported(tmp_path):
    source = """
        import os, signal, threading
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        lock = threading.Lock()
        with lock, lock:
            pass
    """
    recorded = record(
        tmp_path, python_for("debian"), script(tmp_path, source), flags=("--stop-on", "deadlock")
    )
    assert (recorded.status, the_python(recorded)["exit"]) == (124, 0)
    assert "holds itself" in recorded.finding("deadlock")["summary"]


def test_a_sigquit_that_was_passed_on_is_no_crash(tmp_path):
    source = "import time; print(flush=True); time.sleep(999)"
    with launched(tmp_path, python_for("debian"), "-c", source, cwd=tmp_path) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.send_signal(signal.SIGQUIT)
    assert (recorded.status, recorded.findings()) == (131, [])
    assert "was killed by SIGQUIT" in prose(recorded)


def test_signals_that_gilscope_was_started_to_ignore(tmp_path):
    source = "import time; print(flush=True); time.sleep(999)"
    before = "sh", "-c", 'trap "" HUP INT; exec "$@"', "sh"
    with launched(tmp_path, python_for("debian"), "-c", source, before=before) as recorded:
        read_until(recorded.process.stdout, "\n")
        recorded.process.send_signal(signal.SIGHUP)
        time.sleep(0.4)
        assert recorded.process.poll() is None
        recorded.process.send_signal(signal.SIGINT)  # which the command ignores too, so it gets SIGTERM
    assert recorded.status == 143
    assert "SIGINT told the job to end" in prose(recorded)


def test_a_daemon_that_outlives_the_command_is_named_and_ended_by_ctrl_c(tmp_path):
    shell = 'sleep 999 >/dev/null 2>&1 & echo $!; "$0" -c ""; exit 3'
    with launched(tmp_path, "sh", "-c", shell, python_for("debian")) as recorded:
        daemon = int(read_until(recorded.process.stdout, "\n"))
        read_until(recorded.process.stderr, f"Waiting for what it left running: sleep (pid {daemon}).")
        recorded.process.send_signal(signal.SIGINT)
    assert (recorded.status, procfs.is_running(daemon)) == (3, False)
    assert not any(process["killed"] for process in recorded.json["processes"])


def test_the_api_lets_the_job_save_its_work_before_it_raises_keyboard_interrupt(tmp_path):
    source = """
        import sys, gilscope
        try:
            gilscope.record(sys.argv[2:], output=sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted", gilscope.load(sys.argv[1]).complete)
    """
    command = script(tmp_path, source), tmp_path / "trace", python_for("debian"), CHECKPOINT
    with running(sys.executable, *command) as caller:
        read_until(caller.stdout, "training")
        caller.send_signal(signal.SIGINT)
        assert caller.communicate(timeout=TIMEOUT_S)[0].strip() == "saved 1 True\ninterrupted True"
