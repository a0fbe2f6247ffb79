"""What a launched wrapper starts runs as without gilscope, and its Python is watched from the start."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.live.harness import GILSCOPE, Recorded, launched, read_until, record, script, tell
from tests.live.users import NOBODY, as_user, finished
from tests.pythons import build, python_for

pytestmark = [pytest.mark.live, pytest.mark.both_sources]

OWNER = 54322  # an id that needs no account
FIRST_LINES = """
    import _thread
    first = _thread.allocate_lock()
    for _ in range(1013):
        with first:
            pass
"""
WHO = 'int printf(const char *, ...), geteuid(void); int main(void) { printf("%d\\n", geteuid()); }'


def program(folder, source, *flags):
    subprocess.run(["cc", *flags, script(folder, source, "helper.c"), "-o", folder / "helper"], check=True)
    return folder / "helper"


def pythons(recorded):
    return [process for process in recorded.json["processes"] if process["python"]]


def gaps(recorded):
    return [gap["cause"] for gap in recorded.json["gaps"]]


@pytest.mark.core
@pytest.mark.both_sources(default=True)
def test_only_python_is_ever_traced_and_each_is_watched_from_its_first_line(tmp_path):
    shell = """
        grep TracerPid /proc/$$/status /proc/self/status
        env "$0" -S "$1"; timeout 999 "$0" -S "$1"; sh -c 'exec "$0" -S "$1"' "$0" "$1"
        "$0" -S -c 'import os; os.execlp("grep", "grep", "TracerPid", "/proc/self/status")'
        exec grep TracerPid /proc/self/status
    """
    recorded = record(tmp_path, "sh", "-c", shell, python_for("debian"), script(tmp_path, FIRST_LINES))
    assert [line.split()[-1] for line in recorded.stdout.splitlines()] == ["0"] * 4, recorded.stderr
    assert [lock["acquisitions"] for lock in recorded.json["locks"]].count(1013) == 3
    assert (len(pythons(recorded)), gaps(recorded)) == (4, [])


@pytest.mark.full
@pytest.mark.parametrize("shell", ['"$0" -c ""; ./helper; true', '"$0" -c ""; exec ./helper', None])
def test_a_set_user_id_program_keeps_its_user(folder, source, shell):
    os.chown(helper := program(folder, WHO), OWNER, OWNER)
    helper.chmod(0o4755)
    # With CAP_SYS_PTRACE, ptrace would keep the user too. The checkout may be private.
    user = as_user(NOBODY, ["dac_read_search", *["bpf", "perfmon", "sys_admin"] * (source == "ebpf")])
    command = ("sh", "-c", shell, python_for("debian")) if shell else ("./helper",)
    if finished(*user, "./helper", cwd=folder).stdout != f"{OWNER}\n":
        pytest.skip("the folder is mounted with nosuid")
    engine = "builtin" if source == "ebpf" else "preload"
    done = finished(*user, GILSCOPE, "record", "--engine", engine, "--", *command, cwd=folder)
    assert done.stdout == f"{OWNER}\n", done.stderr
    if shell:
        assert len(pythons(Recorded(folder / "run.gilscope"))) == 1


@pytest.mark.full
def test_a_program_with_address_sanitizer_checks_for_leaks_and_passes(tmp_path):
    helper = program(tmp_path, WHO, "-fsanitize=address")
    recorded = record(tmp_path, "sh", "-c", '"$0" -c ""; "$1"', python_for("debian"), helper)
    assert (recorded.status, recorded.stdout) == (0, "0\n"), recorded.stderr


@pytest.mark.parametrize("mishap", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.full)])
def test_a_script_and_its_pythons_go_on_without_the_recorder(tmp_path, mishap):
    shell = 'echo begun; read line; /bin/true; "$0" -c "print(\'ran\', flush=True); input()"; echo ended'
    with launched(tmp_path, "sh", "-c", shell, python_for("debian")) as recorded:
        recorder = recorded.process
        read_until(recorder.stdout, "begun")
        recorder.send_signal(mishap)
        os.waitid(os.P_PID, recorder.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        tell(recorder)
        read_until(recorder.stdout, "ran")
        recorder.send_signal(signal.SIGCONT)
        if mishap == signal.SIGSTOP:
            read_until(recorder.stderr, "recording")
        tell(recorder)
        read_until(recorder.stdout, "ended")
    if mishap == signal.SIGSTOP:
        (python,) = pythons(recorded)
        assert python["id"] in [gap["process"] for gap in recorded.json["gaps"]]


@pytest.mark.full
def test_a_python_that_came_and_went_while_the_recorder_was_stopped_leaves_a_gap(tmp_path):
    shell = 'echo begun; read line; "$0" -c "import time; time.sleep(0.2)"; echo ended; read line; "$0" -c ""'
    with launched(tmp_path, "sh", "-c", shell, python_for("debian")) as recorded:
        recorder = recorded.process
        read_until(recorder.stdout, "begun")
        recorder.send_signal(signal.SIGSTOP)
        os.waitpid(recorder.pid, os.WUNTRACED)
        tell(recorder)
        read_until(recorder.stdout, "ended")
        recorder.send_signal(signal.SIGCONT)
        tell(recorder)
    assert "a Python ended before it could be probed" in gaps(recorded)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_pythons_of_a_parallel_make_are_all_watched_from_their_start(tmp_path):
    recipe = f"{python_for('debian')} -S {script(tmp_path, FIRST_LINES)}"
    script(tmp_path, f"all: a b c d e f\na b c d e f:\n\t{recipe}\n", "Makefile")
    recorded = record(tmp_path, "make", "-j6", cwd=tmp_path)
    assert ([lock["acquisitions"] for lock in recorded.json["locks"]].count(1013), gaps(recorded)) == (6, [])


@pytest.mark.parametrize("name", [build("pyenv-3.7")])
def test_an_unsupported_python_in_a_script_runs_at_once_and_is_listed(tmp_path, name):
    shell = '"$0" -c "print(1)"; "$0" -c "print(2)"; "$1" -c ""'
    recorded = record(tmp_path, "sh", "-c", shell, python_for(name), python_for("debian"))
    assert (recorded.status, recorded.stdout) == (0, "1\n2\n"), recorded.stderr
    assert recorded.json["duration_ns"] < 30e9  # which is how long one would wait for no answer
    assert "CPython 3.7" in next(filter(None, (each["problem"] for each in recorded.json["processes"])))
