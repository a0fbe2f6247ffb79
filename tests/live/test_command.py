"""What `record` does with its command, its output, signals, and mistakes."""

import os
import signal
import subprocess

import pytest
from gilscope.tracer.process import procfs

from tests.live.harness import GILSCOPE, attached, record, run, running, script, tell
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

WAITING = "import sys; print(flush=True); sys.stdin.readline(); print('done')"


def refused(done, *words):
    assert done.returncode == 2, done.stderr
    assert "Traceback" not in done.stderr
    assert done.stderr.count("gilscope: ") == 1
    assert len(done.stderr.splitlines()) == 2  # the cause, and the remedy
    for word in words:
        assert word in done.stderr


@pytest.mark.parametrize(
    "target", [("--engine", "builtin", "--", "true"), ("-p", str(os.getpid()))], ids=["ebpf", "attach"]
)
def test_without_privileges_it_says_to_use_sudo(tmp_path, target):
    command = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", GILSCOPE, "record", *target]
    refused(subprocess.run(command, capture_output=True, text=True, cwd=tmp_path), "privilege")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["record", "dump", "top"])
def test_a_pid_that_is_missing_or_runs_no_python_is_refused(tmp_path, command):
    refused(run(command, "-p", 2**22 + 1, cwd=tmp_path), "no process")
    with running("cat") as cat:
        refused(run(command, "-p", cat.pid, cwd=tmp_path), "no Python")
        assert cat.poll() is None
    assert list(tmp_path.iterdir()) == []


def test_a_command_that_is_missing_or_runs_no_python_is_refused(tmp_path):
    refused(run("record", "--", "no-such-command", cwd=tmp_path), "Can't run no-such-command")
    refused(run("record", "--", "sh", "-c", "true | true", cwd=tmp_path), "no Python")
    refused(run("record", cwd=tmp_path), "-p")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [build("pyenv-3.7")])
def test_an_unsupported_interpreter_is_refused_by_name(tmp_path, name):
    launched = run("record", "--", python_for(name), "-c", "print('ran')", cwd=tmp_path)
    refused(launched, "CPython 3.7")
    assert launched.stdout == ""
    with running(python_for(name), "-c", WAITING) as target:
        target.stdout.readline()
        refused(run("record", "-p", target.pid, cwd=tmp_path), "CPython 3.7")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ("big", "not a JSON object"),
        ('{"event": 4096}', "unknown name 'event'"),
        ('{"events": 100000}', "power of two"),
        ('{"locks": true}', "entries"),
    ],
)
def test_bad_sizes_are_refused(tmp_path, sizes, words):
    environment = {**os.environ, "GILSCOPE_SIZES": sizes}
    refused(run("record", "--", "true", cwd=tmp_path, env=environment), "GILSCOPE_SIZES", words)


def test_a_file_that_is_no_trace_is_refused(tmp_path):
    refused(run("report", script(tmp_path, "print()")), "program.py")


def test_an_existing_trace_is_kept_and_the_command_is_not_run(tmp_path):
    (tmp_path / "old").write_text("precious")
    done = run("record", "-o", tmp_path / "old", "--", python_for("debian"), "-c", "print('ran')")
    refused(done, "already exists")
    assert ((tmp_path / "old").read_text(), done.stdout) == ("precious", "")


@pytest.mark.core
@pytest.mark.parametrize(
    ("source", "status"), [("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)]
)
def test_the_commands_status_is_passed_on(tmp_path, source, status):
    recorded = record(tmp_path, python_for("debian"), "-c", source)
    assert recorded.status == status
    assert [process["exit"] for process in recorded.json["processes"] if process["python"]] == [
        7 if status == 7 else -9
    ]


def test_a_duration_ends_the_command_and_its_children_even_if_they_resist(tmp_path):
    source = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            if os.fork():
                os._exit(0)
        os.write(1, b"%d\\n" % os.getpid())  # in one piece, since two processes write
        time.sleep(1000)
    """
    flags = "--duration", 1.5, "--grace", 0.5
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=flags)
    assert recorded.status == 124
    assert [procfs.is_running(int(pid)) for pid in recorded.stdout.split()] == [False, False]


@pytest.mark.core
def test_a_process_that_was_attached_to_runs_on_after_ctrl_c(tmp_path):
    with running(python_for("debian"), "-c", WAITING) as target:
        target.stdout.readline()
        with attached(tmp_path, target.pid) as recorded:
            pass
        tell(target)
        assert (target.stdout.read(), target.wait()) == ("done\n", 0)
    assert (recorded.status, recorded.json["complete"], recorded.json["findings"]) == (0, True, [])
    assert recorded.path.stat().st_mode & 0o777 == 0o600


@pytest.mark.core
@pytest.mark.parametrize("options", [[], ["-X", "faulthandler"]])
def test_a_crash_names_the_thread_its_stack_and_its_locks(tmp_path, options):
    source = """
        import ctypes, threading
        guard = threading.Lock()
        def fall():
            with guard:
                ctypes.string_at(1)
        threading.Thread(target=fall, name="faller").start()
    """
    recorded = record(tmp_path, python_for("debian"), *options, script(tmp_path, source))
    assert recorded.status == 128 + signal.SIGSEGV
    crash = recorded.finding("crash")
    assert "SIGSEGV" in crash["summary"]
    assert any("guard" in lock for lock in crash["locks"])
    for side, line in zip(crash["evidence"], (5, 6), strict=True):  # where it took the lock, and fell
        assert side["thread"] == "faller"
        assert ("fall", line) in [(frame["function"], frame["line"]) for frame in side["stack"]]
