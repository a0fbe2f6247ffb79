"""gilscope works when it is installed in Pythons other than the suite's, and beside an old pytest."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import gilscope
from tests.install.test_packaging import source, wheel  # noqa: F401 (fixtures)
from tests.live.harness import PROGRAMS, TIMEOUT_S, findings, library, read_until, running, script
from tests.live.test_printed_lines import INVERSION
from tests.live.users import finished
from tests.pythons import python_for

# ruff: noqa: F811
pytestmark = [pytest.mark.live, pytest.mark.wheels, pytest.mark.timeout(900)]

DEADLOCK = """
    import threading
    locks, both = (threading.Lock(), threading.Lock()), threading.Barrier(2, lambda: print(flush=True))
    def take(first, second):
        with first:
            both.wait()
            second.acquire()
    for pair in locks, locks[::-1]:
        threading.Thread(target=take, args=pair).start()
"""
KEEPS_GIL_OFF = "assert not (sys.abiflags == 't' and sys._is_gil_enabled())"


def new_environment(name, folder, *installs):
    """Returns its folder of programs. pip finds no other program, and so no compiler."""
    programs = folder / "bin"
    subprocess.run([python_for(name), "-m", "venv", folder], check=True)
    env = {**os.environ, "PATH": str(programs), "CC": "/nowhere", "CXX": "/nowhere"}
    for arguments in installs:
        subprocess.run([programs / "pip", "install", "-q", "--no-cache-dir", *arguments], env=env, check=True)
    return programs


@pytest.fixture(scope="module", params=["conda-3.10", "conda-3.15", "conda-3.14t", "conda-3.13t"])
def programs(request, tmp_path_factory, source, wheel):
    installs = {
        "conda-3.14t": [[source, "pytest"]],
        "conda-3.13t": [  # as docs/install.md says
            [
                "--only-binary=:all:",
                "backports.zstd",
                "capstone<6",
                "matplotlib",
                "pandas",
                "pyelftools",
                "rich",
            ],
            ["--no-deps", wheel],
            ["pytest"],
        ],
    }.get(request.param, [[wheel, "pytest"]])
    folder = tmp_path_factory.mktemp(request.param)
    yield new_environment(request.param, folder, *installs)
    shutil.rmtree(folder)


def succeed(folder, *command, status=0):
    done = finished(*command, cwd=folder)
    assert done.returncode == status, done.stdout + done.stderr
    assert not any(word in done.stderr for word in ("Traceback", "Warning:")), done.stderr
    return done


def kinds(path):
    return {finding.kind for finding in gilscope.load(path).findings if finding.severity == "error"}


@pytest.fixture
def hung(programs, tmp_path):
    with running(programs / "python", script(tmp_path, DEADLOCK)) as process:
        process.stdout.readline()
        yield process


def test_the_demo_and_the_views_of_its_trace(programs, tmp_path):
    assert "lock-order-inversion" in succeed(tmp_path, programs / "gilscope", "demo", "-o", "out").stdout
    assert (tmp_path / "out/demo.png").read_bytes().startswith(b"\x89PNG")
    [trace] = (tmp_path / "out").glob("*.gilscope")
    for name in "html", "perfetto":
        succeed(tmp_path, programs / "gilscope", "export", trace, "--format", name, "-o", name)
        assert (tmp_path / name).stat().st_size
    succeed(tmp_path, programs / "gilscope", "doctor")


def test_dump(programs, tmp_path, hung):
    done = succeed(tmp_path, programs / "gilscope", "dump", "--json", "-p", hung.pid)
    assert [each["kind"] for each in findings(json.loads(done.stdout), "error")] == ["deadlock"]


@pytest.mark.parametrize("engine", ["builtin", "preload"])
def test_record_with_a_cxx_name(programs, tmp_path, engine):
    native = library(
        tmp_path,
        """
        #include <mutex>
        namespace bank { std::mutex ledger; }
        extern "C" void post() { std::lock_guard<std::mutex> held(bank::ledger); }
        """,
    )
    program = script(tmp_path, f"{INVERSION}\n    import ctypes; ctypes.CDLL({str(native)!r}).post()")
    succeed(tmp_path, programs / "gilscope", "record", "--engine", engine, "--", programs / "python", program)
    assert kinds(tmp_path / "run.gilscope") == {"lock-order-inversion"}
    assert "bank::ledger" in {
        lock["name"] for lock in gilscope.load(tmp_path / "run.gilscope").to_dict()["locks"]
    }


def test_watch(programs, tmp_path, hung):
    command = programs / "gilscope", "watch", "-p", hung.pid, "-o", tmp_path / "traces", "--keep-last", 0.5
    with running(*command, stderr=subprocess.PIPE) as watch:
        read_until(watch.stderr, "saved in")
        watch.send_signal(signal.SIGTERM)
        assert watch.wait(TIMEOUT_S) == 0
    assert kinds(*Path(tmp_path, "traces").glob("*deadlock*")) == {"deadlock"}


def test_tracing(programs, tmp_path):
    block = f"import gilscope, sys\nwith gilscope.tracing() as run:{INVERSION}\n"
    checks = f"print(*(finding.kind for finding in run.trace.findings))\n{KEEPS_GIL_OFF}"
    done = succeed(tmp_path, programs / "python", script(tmp_path, block + checks))
    assert "lock-order-inversion" in done.stdout.split()


def check_plugin(programs, folder):
    shutil.copy(PROGRAMS / "suite.py", folder / "test_suite.py")
    script(folder, f"import sys\ndef test_plain_gil(): {KEEPS_GIL_OFF}", "test_gil.py")
    flags = "--gilscope", "--gilscope-output", "t.gilscope", "-k", "order or plain"
    done = succeed(folder, programs / "pytest", *flags, status=1)
    assert "1 failed, 4 passed" in done.stdout
    assert kinds(folder / "t.gilscope") == {"lock-order-inversion"}
    done = succeed(folder, programs / "pytest", "--gilscope", "-k", "hangs_in_pool", status=1)
    assert "ERROR deadlock" in done.stdout


def test_the_plugin(programs, tmp_path):
    check_plugin(programs, tmp_path)


def test_an_old_pytest_runs_as_ever_and_with_the_flag_works_or_refuses(wheel, tmp_path):
    programs = new_environment("conda-3.10", tmp_path / "venv", [wheel])
    (project := tmp_path / "project").mkdir()
    script(project, "def test(): pass", "test_it.py")
    for version in "4.6.11", "5.4.3", "6.2.5", "7.0.0":
        subprocess.run([programs / "pip", "install", "-q", f"pytest=={version}"], check=True)
        plain = programs / "pytest", "--assert=plain"  # before 6.2.5, it can't rewrite Python 3.10's
        assert "1 passed" in succeed(project, *plain).stdout
        if version < "7":
            assert "pytest 7 or later" in succeed(project, *plain, "--gilscope", status=4).stderr
    check_plugin(programs, project)
