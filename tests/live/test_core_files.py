"""`dump --core` gives a hung job's answer from a core file, whether gcore or the kernel wrote it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from tests.live.harness import TIMEOUT_S, dump, findings, functions, run, script
from tests.live.hung_jobs import HANGS, engine_environment, started, summaries  # noqa: F401
from tests.live.test_hang_cases import command as case_command
from tests.live.test_hang_kinds import ANSWERS, IDLE, SLOW, command
from tests.machine import SLOWDOWN
from tests.pythons import BUILDS, python_for

pytestmark = pytest.mark.live

CYCLE = """
    import threading, time
    accounts, audit, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def transfer():
        with accounts:
            both.wait()
            with audit:
                pass

    def review():
        with audit:
            both.wait()
            print("ready", flush=True)
            with accounts:
                pass

    threading.Thread(target=transfer, name="clerk").start()
    review()
"""
IN_ONE_PROCESS = [
    *("native futex_lock", "native native_pool", "native atfork_join", "native reentrant_callback"),
    *("threads lock_across_event", "threads lock_across_future", "threads lock_across_join"),
    *("threads lock_across_full_queue", "threads forgotten_consumer"),
]
needs_kernel_cores = pytest.mark.skipif(
    Path("/proc/sys/kernel/core_pattern").read_text().strip() != "core", reason="cores go elsewhere here"
)


def by_gcore(folder, process):
    subprocess.run(["gcore", "-o", folder / "core", str(process.pid)], check=True, capture_output=True)
    return folder / f"core.{process.pid}"


def by_kernel(folder, process, number=signal.SIGABRT):
    """The process must run in `folder`."""
    resource.prlimit(process.pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    process.send_signal(number)
    assert process.wait(TIMEOUT_S) == -number
    [core] = folder.glob("core*")
    return core


def core_of(folder, *program, write=by_gcore, **options):
    with started(*program, cwd=folder, **options) as process:
        time.sleep(0.7 * SLOWDOWN)
        return write(folder, process)


def read(core, *flags):
    """Returns the JSON and the text, which comes through a saved trace."""
    saved = core.with_name("saved.gilscope")
    done = run("dump", "--json", "--core", core, "--force", "-o", saved, *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), run("report", saved).stdout


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        pytest.param(by_gcore, (), id="gcore"),
        pytest.param(by_kernel, (), id="kernel", marks=[needs_kernel_cores, pytest.mark.core]),
        pytest.param(
            by_kernel, ("-X", "faulthandler"), id="handled", marks=[needs_kernel_cores, pytest.mark.host_cpu]
        ),
    ],
)
def test_a_core_gives_the_verdict_and_the_findings_of_a_dump(tmp_path, write, flags):
    with started(python_for("debian"), *flags, script(tmp_path, CYCLE), cwd=tmp_path) as process:
        live = dump(process.pid)
        report, text = read(write(tmp_path, process))
    assert report["verdict"] == live["verdict"], text
    assert [each["id"] for each in report["findings"]] == [each["id"] for each in live["findings"]] != []
    assert "from a core file" in text


@pytest.mark.full
@needs_kernel_cores
@pytest.mark.parametrize("python", BUILDS)
def test_every_build_is_read(tmp_path, python):
    report, text = read(core_of(tmp_path, python_for(python), script(tmp_path, CYCLE), write=by_kernel))
    [finding] = findings(report)
    assert finding["kind"] == "deadlock", text
    assert all(name in functions(finding) for name in ("transfer", "review")), text


@pytest.mark.full
@pytest.mark.parametrize("python", BUILDS)
def test_a_core_by_gcore_gives_the_deadlock_or_says_that_it_lacks_stacks(tmp_path, python):
    report, text = read(core_of(tmp_path, python_for(python), script(tmp_path, CYCLE)))
    lacks_stacks = "lacks the stacks of 1 of its 2 threads" in " ".join(text.split())
    assert report["verdict"]["state"] == ("unknown" if lacks_stacks else "hung"), text
    assert not lacks_stacks or python.startswith("debian-sid")


@pytest.mark.full
@pytest.mark.parametrize("name", IN_ONE_PROCESS)
def test_each_kind_of_hang_in_one_process_is_explained(tmp_path, engine_environment, name):  # noqa: F811
    answer = replace(ANSWERS[name], threads=ANSWERS[name].threads[:1])  # a core has no native thread's name
    answer.check(*read(core_of(tmp_path, *command(name), env=engine_environment)))


@pytest.mark.full
def test_a_deadlock_among_tasks_is_found_and_one_with_a_timeout_is_not(tmp_path):
    report, text = read(
        core_of(tmp_path, python_for("debian"), HANGS / "tasks.py", "two_locks", "wait_for_twin")
    )
    assert [(each["kind"], each["proven"]) for each in findings(report)] == [("deadlock", True)], text


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *(f"healthy {name}" for name in (*IDLE, *SLOW) if name != "alarm_releases_lock"),
        *("processes two_shared_locks", "processes full_stderr", "threads silent_peer", "threads retry_loop"),
    ],
)
def test_what_a_core_can_not_show_is_not_claimed(tmp_path, engine_environment, name):  # noqa: F811
    report, text = read(core_of(tmp_path, *command(name), env=engine_environment))
    assert summaries(report) == [], text
    is_idle = name.split()[1] in IDLE
    assert report["verdict"]["state"] in ("unknown", *["healthy"] * is_idle), text


@pytest.mark.full
def test_a_hang_that_a_signal_handler_could_end_says_so(tmp_path, engine_environment):  # noqa: F811
    report, text = read(core_of(tmp_path, *command("healthy alarm_releases_lock"), env=engine_environment))
    [finding] = findings(report)
    assert (finding["proven"], "A handler could end" in " ".join(finding["notes"])) == (False, True), text


@pytest.mark.full
@pytest.mark.parametrize("name", ["executor_nested_wait", "asyncio_result_on_loop"])
def test_a_case_from_a_public_report_is_hung(tmp_path, name):
    report, text = read(core_of(tmp_path, *case_command(name)))
    assert (report["verdict"]["state"], findings(report)[0]["kind"]) == ("hung", "deadlock"), text


@needs_kernel_cores
@pytest.mark.parametrize("flags", [pytest.param((), marks=pytest.mark.full), ("-X", "faulthandler")])
def test_a_crash_has_its_stack(tmp_path, flags):
    source = (
        "import ctypes, resource\ndef peek(): ctypes.string_at(0)\nresource.setrlimit(4, (-1, -1))\npeek()"
    )
    subprocess.run(
        [python_for("debian"), *flags, script(tmp_path, source)], cwd=tmp_path, capture_output=True
    )
    report, text = read(next(tmp_path.glob("core*")))
    [finding] = findings(report)
    assert (report["verdict"]["state"], finding["kind"]) == ("crashed", "crash"), text
    assert "peek" in functions(finding)
    assert "raise" not in functions(finding)


def test_bad_cores_and_missing_binaries_get_a_cause_and_a_remedy(tmp_path):
    python = Path(shutil.copy(os.path.realpath(python_for("debian")), tmp_path / "python3"))
    core = core_of(tmp_path, python, script(tmp_path, CYCLE))

    def refusal(path, *flags):
        done = run("dump", "--core", path, *flags)
        assert (done.returncode, done.stderr.count("\n")) == (2, 2), done.stderr
        return done.stderr

    (cut := tmp_path / "cut").write_bytes(core.read_bytes()[:1_000_000])
    assert "cut short" in refusal(cut)
    assert "not a core file" in refusal(python)
    assert "not a core file" in refusal(tmp_path / "program.py")
    moved = python.rename(tmp_path / "moved")
    assert "is missing" in refusal(core)
    assert "not the same build" in refusal(core, "--executable", "/bin/sh")
    assert "libc.so.6, which is missing" in refusal(core, "--executable", moved, "--root", tmp_path)
    assert read(core, "--executable", moved)[0]["verdict"]["state"] == "hung"
