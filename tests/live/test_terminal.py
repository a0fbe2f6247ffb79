"""While a job shares the terminal, gilscope leaves it alone, and its environment too."""

import os
import re
import signal
import subprocess
import termios
from contextlib import contextmanager

import pytest

from tests.live.harness import GILSCOPE, launched, read_until, record, running, script, wait_until
from tests.pythons import python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

WAITING = "import sys; print('up', flush=True); sys.stdin.readline()"


@contextmanager
def terminal():
    """Yields our end, and the options that start a process in a session of its own at the other."""
    ours, theirs = os.openpty()
    with os.fdopen(ours) as screen, os.fdopen(theirs):
        yield screen, dict.fromkeys(("stdin", "stdout", "stderr"), theirs)


def has_echo(screen):
    return bool(termios.tcgetattr(screen)[3] & termios.ECHO)


def test_a_jobs_lines_and_prompts_show_as_they_are(tmp_path):
    source = """
        import time
        for tick in range(3):
            print("tick", tick, flush=True)
            time.sleep(0.3)
        print("got", input("Overwrite? "))
    """
    job = python_for("debian"), script(tmp_path, source)
    with terminal() as (screen, options), launched(tmp_path, *job, before=("setsid", "-c"), **options):
        shown = read_until(screen, "Overwrite? ")
        os.write(screen.fileno(), b"y\n")
        shown += read_until(screen, "The trace is in")
    banner, _, rest = shown.partition("\r\n")
    assert banner.startswith("gilscope: recording to")
    assert rest.startswith("tick 0\r\ntick 1\r\ntick 2\r\nOverwrite? y\r\ngot y\r\n\r\n")


@pytest.mark.parametrize("end", ["grace", "second Ctrl-C"])
def test_a_repl_that_is_killed_leaves_the_terminal_with_echo(tmp_path, end):
    flags = "--grace", 1 if end == "grace" else 0
    job = python_for("debian"), "-q"
    environment = {**os.environ, "HOME": str(tmp_path), "TERM": "xterm"}
    with terminal() as (screen, options):
        with launched(
            tmp_path, *job, flags=flags, before=("setsid", "-c"), env=environment, **options
        ) as done:
            read_until(screen, ">>> ")
            wait_until(lambda: not has_echo(screen))
            done.process.send_signal(signal.SIGINT)
            read_until(screen, "A second Ctrl-C")
            os.write(screen.fileno(), b"\x03" * (end != "grace"))
            read_until(screen, "The trace is in")
        assert (done.status, has_echo(screen)) == (137, True)


@pytest.mark.ebpf_only
def test_attached_to_a_process_elsewhere_it_shows_a_status_line(tmp_path):
    with running(python_for("debian"), "-c", WAITING) as target, terminal() as (screen, options):
        target.stdout.readline()
        with running(
            "setsid", "-c", GILSCOPE, "record", "-p", target.pid, cwd=tmp_path, **options
        ) as recorder:
            assert re.search(r"\d s  [\d,]+ events  0 lost", read_until(screen, "lost"))
            recorder.send_signal(signal.SIGTERM)
            read_until(screen, "The trace is in run.gilscope")
            assert recorder.wait() == 0


def test_attached_to_a_process_on_the_same_terminal_it_shows_none(tmp_path):
    shell = """
        sleep 9 | "$0" -c "$1" >up &
        until [ -s up ]; do sleep 0.1; done
        exec "$2" record -p $! --duration 1
    """
    with terminal() as (screen, options):
        command = "setsid", "-c", "sh", "-c", shell, python_for("debian"), WAITING, GILSCOPE
        with running(*command, cwd=tmp_path, **options):
            assert "\x1b[K" not in read_until(screen, "The trace is in")


@pytest.mark.parametrize("locale", [{"LANG": "C"}, {"LC_CTYPE": "C"}, {}], ids=str)
def test_the_job_gets_exactly_our_callers_environment(tmp_path, locale, source):
    environment = {"PATH": os.defpath, "ODD": "a=b\udcff", **locale}
    without_ours = "-u LD_PRELOAD -u GILSCOPE_PRELOAD -u GILSCOPE_TRACE" * (source == "preload")
    command = "sh", "-c", f'env {without_ours} | od -c; "$0" -c ""', python_for("debian")
    expected = subprocess.check_output(command, env=environment, text=True)
    assert record(tmp_path, *command, env=environment).stdout == expected
