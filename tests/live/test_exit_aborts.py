"""CPython aborts its exit if another thread has the lock of a standard stream. The report names it."""

import os

import pytest

from tests.live.harness import functions, record, script, threads_of
from tests.live.hung_jobs import silent_socket
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

# The write lasts until the interpreter is finalizing: then a child empties the pipe.
WRITER = """
    import atexit, os, sys, threading, time
    from subprocess import DEVNULL, PIPE, Popen

    def progress():
        exiting.wait()
        sys.stdout.buffer.write(bytes(1 << 17))

    reader = Popen(["sh", "-c", "head -c 1; sleep 0.6; cat"], stdin=PIPE, stdout=DEVNULL)
    os.dup2(reader.stdin.fileno(), 1)
    exiting = threading.Event()
    threading.Thread(target=progress, name="progress", daemon=True).start()
    atexit.register(lambda: (exiting.set(), time.sleep(0.2)))
"""
READER = """
    import sys, threading, time

    def prompt():
        sys.stdin.buffer.read()

    threading.Thread(target=prompt, name="prompt", daemon=True).start()
    time.sleep(0.2)
"""
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}


@pytest.mark.alone
@pytest.mark.both_sources
@pytest.mark.parametrize("level", ["locks", pytest.param("waits", marks=pytest.mark.full)])
@pytest.mark.parametrize("python", [*map(build, ["debian", "pyenv-3.8", "conda-3.14", "conda-3.15"])])
def test_a_daemon_thread_that_is_ended_with_the_lock_of_stdout_is_the_cause(tmp_path, python, level):
    command = python_for(python), script(tmp_path, WRITER)
    recorded = record(tmp_path, *command, flags=("--level", level, "--fail-on", "crash"), env=BUFFERED)
    assert [each["kind"] for each in recorded.findings("error")] == ["teardown-gil-use"], recorded.stderr
    finding = recorded.finding("teardown-gil-use")
    assert threads_of(finding) == {"progress", "MainThread"}
    assert "progress" in functions(finding)
    assert (recorded.json["verdict"]["state"], recorded.status) == ("crashed", 1)


@pytest.mark.full
@pytest.mark.both_sources
def test_a_crash_names_the_daemon_thread_that_still_reads_stdin(tmp_path):
    with silent_socket() as stdin:
        recorded = record(tmp_path, python_for("debian"), script(tmp_path, READER), stdin=stdin)
    finding = recorded.finding("crash")
    assert threads_of(finding) == {"prompt", "MainThread"}
    assert "prompt" in functions(finding)
