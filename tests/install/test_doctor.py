"""`gilscope doctor` on this machine, with and without what it asks for."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pythons import python_for

pytestmark = pytest.mark.live

GILSCOPE = Path(sys.executable).with_name("gilscope")
WAIT = "print(flush=True); input()"


def doctor(*arguments, prefix=()):
    done = subprocess.run([*prefix, GILSCOPE, "doctor", *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    verdicts = re.findall(r"^(ok|FAIL|unused|\?) +(.{15})", done.stdout, re.MULTILINE)
    return done.returncode, {subject.strip(): verdict for verdict, subject in verdicts}, done.stdout


@contextlib.contextmanager
def waiting(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield process.pid
        finally:
            process.communicate(b"\n")


@pytest.mark.core
def test_both_engines_load_and_a_launchers_python_is_found():
    with waiting("sh", "-c", '"$@"; true', "sh", python_for("debian"), "-c", WAIT) as pid:
        status, verdicts, text = doctor("-p", pid)
    assert status == 0, text
    assert verdicts["builtin engine"] == "ok", text
    assert verdicts["bcc engine"] == verdicts[f"process {pid}"] == "ok", text
    assert re.search(r"CPython 3\.\d+\.\d+, [1-9]\d* probe sites", text)


@pytest.mark.full
def test_a_process_without_python_fails_though_the_machine_is_ready():
    with waiting("sh", "-c", "echo; read line") as pid:
        status, verdicts, text = doctor("-p", pid)
    assert status == 2
    assert [subject for subject, verdict in verdicts.items() if verdict != "ok"] == [f"process {pid}"]
    assert "pgrep -af python" in text


def test_without_capabilities_nothing_untried_is_called_ok():
    status, verdicts, text = doctor(prefix=["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    assert status == 2
    assert (verdicts["privileges"], verdicts["kernel"], verdicts["engines"]) == ("FAIL", "?", "?")
    assert "CAP_SYS_ADMIN" in text


def test_a_missing_btf_is_named_with_its_kernel_option():
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /sys/kernel/btf && exec "$@"', "sh"]
    status, verdicts, text = doctor(prefix=hide)
    assert (status, verdicts["kernel"]) == (2, "FAIL")
    assert "CONFIG_DEBUG_INFO_BTF" in text


@pytest.mark.matrix
def test_an_unsupported_interpreter_is_refused_by_name():
    with waiting(python_for("pyenv-3.7"), "-c", WAIT) as pid:
        status, verdicts, text = doctor("-p", pid)
    assert (status, verdicts[f"process {pid}"]) == (2, "FAIL")
    assert "CPython 3.7" in text
