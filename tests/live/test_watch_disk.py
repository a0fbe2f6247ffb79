"""`gilscope watch` outlasts its folder and a full disk, and calls only what it has saved "saved"."""

import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import gilscope
from tests.live.harness import GILSCOPE, TIMEOUT_S, attached, read_until, running, wait_until
from tests.live.test_watch import ask, saved, service, watching  # noqa: F401 (a fixture)

# ruff: noqa: F811
pytestmark = pytest.mark.live


def kinds(trace):
    return {finding.kind for finding in trace.findings}


def test_a_removed_folder_is_made_again_and_the_past_is_still_there(tmp_path, service):
    folder = tmp_path / "traces"
    with watching(service, folder, "--save-on", "crash") as watch:
        ask(service, "hog")
        shutil.rmtree(folder)
        read_until(watch.stderr, "made again")
        watch.send_signal(signal.SIGUSR1)
        read_until(watch.stderr, "SIGUSR1: saved in")
    for trace in *saved(folder, "SIGUSR1"), gilscope.load(folder / "flight.gilscope"):
        assert (trace.complete, "gil-hog" in kinds(trace)) == (True, True)


@pytest.mark.full
def test_a_folder_that_cannot_be_made_for_a_while_is_waited_for(tmp_path, service):
    parent = tmp_path / "parent"
    with watching(service, parent / "traces", "--keep-last", 1, "--save-on", "deadlock") as watch:
        with stopped(watch):
            shutil.rmtree(parent)
            parent.write_text("in the way")
        ask(service, "deadlock")
        read_until(watch.stderr, "not saved")
        parent.unlink()
        read_until(watch.stderr, ", saved in")
    assert [trace.verdict.state for trace in saved(parent / "traces", "deadlock")] == ["hung"]


@contextmanager
def stopped(process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


def fill(disk):
    """Takes all the room that there is, or has come free since the last call."""
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))


@contextmanager
def watching_on_small_disk(service, folder, *flags, log=""):
    """Yields the process, and the path to its disk from outside its mount namespace."""
    (folder / "disk").mkdir()
    shell = f'mount -t tmpfs -o size=4m none disk && echo && exec "$@" {log}'
    command = GILSCOPE, "watch", "-p", service.pid, "-o", "disk/traces", *flags
    with running(
        "unshare", "-m", "sh", "-c", shell, "sh", *command, cwd=folder, stderr=subprocess.PIPE
    ) as watch:
        watch.stdout.readline()
        yield watch, Path(f"/proc/{watch.pid}/cwd/disk")
        watch.terminate()
        assert watch.wait(TIMEOUT_S) == 0


@pytest.mark.full
def test_on_a_full_disk_findings_are_logged_and_those_that_last_are_saved_later(tmp_path, service):
    flags = "--keep-last", 6, "--save-on", "gil-hog,deadlock,crash"
    with watching_on_small_disk(service, tmp_path, *flags) as (watch, disk):
        log = read_until(watch.stderr, "SIGUSR1 saves")
        (disk / "pinned").hardlink_to(disk / "traces/flight.gilscope")  # so that replacing it frees nothing
        while "No trace can be saved" not in log:
            fill(disk)
            log += read_until(watch.stderr, "\n")
        fill(disk)
        for bug in "hog", "crash_a_child", "deadlock":
            ask(service, bug)
        while not all(re.search(f"{kind}-\\w+, not saved", log) for kind in ("gil-hog", "crash", "deadlock")):
            log += read_until(watch.stderr, "\n")
        assert "saved in" not in log, log

        (disk / "ballast").unlink()
        while not re.search(r"deadlock-\w+, saved in", log):
            log += read_until(watch.stderr, "\n")
        shutil.copytree(disk / "traces", tmp_path / "copy")
    claims = re.findall(r"(\S+), saved in disk/traces/(\S+):", log)
    for id, name in claims:
        trace = gilscope.load(tmp_path / "copy" / name)
        assert (trace.complete, id in {finding.id for finding in trace.findings}) == (True, True), log
    assert log.count("not saved") == len(set(re.findall(r"(\S+), not saved", log))), log


@pytest.mark.full
def test_a_log_on_the_full_disk_goes_on_too(tmp_path, service):
    with watching_on_small_disk(service, tmp_path, "--keep-last", 2, log="2>>disk/log") as (_, disk):
        log = disk / "log"
        wait_until(lambda: log.exists() and "SIGUSR1 saves" in log.read_text())
        with log.open("a") as file:
            file.write("\n" * (-log.stat().st_size % 65536))  # no room is left in its last page
        flight = disk / "traces/flight.gilscope"
        (disk / "pinned").hardlink_to(flight)
        wait_until(lambda: fill(disk) or (flight.exists() and not flight.stat().st_size))
        (disk / "ballast").unlink()
        wait_until(lambda: "again, from now on" in log.read_text())


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--keep-last", 0.5)])
def test_record_says_that_its_trace_was_removed(tmp_path, service, flags):
    (folder := tmp_path / "traces").mkdir()
    with attached(folder, service.pid, "--duration", 3, *flags) as recorded:
        with stopped(recorded.process):
            shutil.rmtree(folder)
        recorded.process.wait(TIMEOUT_S)
    assert (recorded.status, "removed" in recorded.stderr, "kept" in recorded.stderr) == (2, True, False)
