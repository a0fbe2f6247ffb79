"""Namespaces on either side, and binaries that are no longer where they were mapped from."""

import shutil
import subprocess
from pathlib import Path

import pytest
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.process import procfs

from tests.live.builds import ON_CUE, TOUR, check_tour, config, on_cue
from tests.live.harness import (
    GILSCOPE,
    TIMEOUT_S,
    Recorded,
    attached,
    dump,
    findings,
    functions,
    read_until,
    running,
    script,
    threads_of,
    wait_until,
)
from tests.pythons import python_for
from tests.vm.debian import container_root

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]  # the first one installs a Debian root

UNSHARE = "unshare", "--pid", "--fork", "--kill-child", "--mount"


def contained(*command):
    """In a Debian root of its own, where /mnt is the folder of the programs. The host has neither path."""
    root = container_root()
    enter = f"""set -e
        mount --bind {root} {root}; cd {root}; mount --bind -r {TOUR.parent} mnt; mount -t proc proc proc
        pivot_root . media; exec env -i LANG=C.UTF-8 /usr/bin/python3 -B "$@"
    """
    return *UNSHARE, "sh", "-c", enter, "sh", *command


@pytest.mark.matrix
def test_a_target_in_a_container_is_read_exactly_from_the_host(tmp_path):
    with running(*contained("-c", ON_CUE, "/mnt/tour.py")) as process:
        read_until(process.stdout, "\n")
        (pid,) = procfs.descendants(process.pid)
        recorded = on_cue(tmp_path, process, pid=pid)
    check_tour(recorded)
    (main,) = (thread for thread in open_trace(recorded.path).threads.values() if thread.tid == pid)
    assert (main.name, main.ns_tid) == ("MainThread", 1)


@pytest.mark.matrix
def test_a_deadlock_in_a_container_has_its_holders_though_locks_store_other_ids(tmp_path):
    with running(*contained("/mnt/cases/sqlite_udf_gil_mutex.py")) as process:
        wait_until(lambda: [p for p in procfs.descendants(process.pid) if len(procfs.thread_ids(p)) > 1])
        (dumped,) = wait_until(lambda: findings(dump(process.pid), "error"))
        with attached(tmp_path, process.pid, "--stop-on", "deadlock") as recorded:
            recorded.process.wait(TIMEOUT_S)
    for finding in (dumped, recorded.finding("deadlock")):
        assert threads_of(finding) == {"MainThread", "report"}
        assert "sqlite3_step" in functions(finding)


@pytest.mark.parametrize("nested", [(), (*UNSHARE, "--mount-proc")], ids=["beside", "nested"])
def test_gilscope_works_inside_a_pid_namespace(tmp_path, nested):
    recorded = Recorded(tmp_path / "inside.gilscope")
    command = GILSCOPE, "record", "-o", recorded.path, "--", *nested, python_for("debian"), TOUR
    with running(*UNSHARE, "--mount-proc", *command, stderr=subprocess.PIPE) as process:
        recorded.stdout, recorded.stderr = process.communicate(timeout=TIMEOUT_S)
    recorded.status = process.returncode
    check_tour(recorded)
    assert all(each["pid"] < 100 for each in recorded.json["processes"])


def test_in_a_shared_pid_namespace_the_target_gets_no_child_and_only_it_is_traced(tmp_path):
    source = """
        import os, signal, sys
        signals = []
        signal.signal(signal.SIGCHLD, lambda *_: signals.append("SIGCHLD"))
        print(flush=True)
        sys.stdin.readline()
        print(signals, [name for name in os.listdir("/proc") if name.isdigit()])
    """
    recorded = Recorded(tmp_path / "beside.gilscope")
    with running(*UNSHARE, "--mount-proc", python_for("debian"), script(tmp_path, source)) as target:
        target.stdout.readline()
        (pid,) = procfs.descendants(target.pid)
        enter = "nsenter", "--target", str(pid), "--pid", "--mount"
        command = *enter, GILSCOPE, "record", "-o", recorded.path, "-p", "1", "--duration", "0.3"
        subprocess.run(command, check=True, timeout=TIMEOUT_S)
        assert target.communicate("\n", timeout=TIMEOUT_S)[0] == "[] ['1']\n"
    assert [process["pid"] for process in recorded.json["processes"]] == [1]


def test_an_interpreter_deleted_and_a_libc_replaced_since_they_were_mapped_are_read_as_they_were(tmp_path):
    python = shutil.copy(Path(python_for("debian")).resolve(), tmp_path / "python")
    mapped = subprocess.check_output(["ldd", python], text=True).split()
    libc = Path(shutil.copy(next(word for word in mapped if word.endswith("/libc.so.6")), tmp_path))
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONHOME": config(python_for("debian"))["prefix"]}
    with running(python, "-c", ON_CUE, TOUR, env=environment) as process:
        read_until(process.stdout, "\n")
        python.unlink()
        libc.unlink()
        shutil.copy(shutil.which("true"), libc)
        assert f"{libc} (deleted)" in Path(f"/proc/{process.pid}/maps").read_text()
        check_tour(on_cue(tmp_path, process))
