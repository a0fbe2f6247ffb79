"""Whatever goes wrong in the recorder, a launched job runs on to its own end, and we exit with 2 after it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gilscope.tracer.process import procfs

import gilscope
from tests.live.harness import (
    GILSCOPE,
    PROGRAMS,
    TIMEOUT_S,
    Recorded,
    launched,
    read_until,
    running,
    script,
    tell,
    wait_until,
)
from tests.live.test_harm import patched
from tests.pythons import python_for

pytestmark = pytest.mark.live

TRACE = Path(__file__).parents[1] / "tracefile" / "real-version-1.gilscope"
# It takes locks, forks, and has a shell start another Python, so that every stage of the recorder has work.
JOB = """
    import os, sys, threading, time
    lock = threading.Lock()
    for turn in range(12):
        with lock:
            time.sleep(0.05)
        if turn % 4 == 0 and not os.fork():
            time.sleep(0.1)
            os._exit(0)
    print("worked", flush=True)
"""
SHELL = '"$0" "$1" && "$0" -c "print(\'finished\')"; exit 7'
# Runs the real command, but the named function raises from its Nth call on.
INJECT = """
    import itertools, pkgutil, sys
    from gilscope import cli

    place, name = sys.argv[1].rsplit(".", 1)
    owner, calls, first = pkgutil.resolve_name(f"gilscope.{place}"), itertools.count(1), int(sys.argv[2])
    real = getattr(owner, name)

    def failing(*arguments, **options):
        if next(calls) >= first:
            raise RuntimeError("injected")
        return real(*arguments, **options)

    setattr(owner, name, failing)
    sys.exit(cli.main(sys.argv[4:]))
"""
FULL = pytest.mark.full
STAGES = [
    ("tracer.sources.start_hold:StartHold.release", 1),
    ("tracer.recording.prober:Prober.inspect", 1),
    ("tracer.sources.ebpf.probing:EbpfProbes.open_window", 1),
    pytest.param("tracer.sources.ebpf.probing:EbpfProbes.start", 2, marks=FULL),
    pytest.param("tracer.recording.notes:NoteReader.read", 20, marks=FULL),
    pytest.param("tracer.recording.notes:NoteReader.end_the_missing", 2, marks=FULL),
    pytest.param("tracer.sources.ebpf.overhead:OverheadLimiter.settle", 40, marks=FULL),
    ("tracer.recording.event_reader:EventReader.drain", 15),
    pytest.param("tracer.recording.event_reader:EventReader.write", 4, marks=FULL),
    pytest.param("tracer.recording.stack_reader:StackReader._name", 1, marks=FULL),
    pytest.param("tracer.recording.snapshot_taker:SnapshotTaker.schedule", 4, marks=FULL),
    pytest.param("tracer.recording.inherited_locks:InheritedLocks.see", 4, marks=FULL),
    ("tracer.sources.ebpf.probing:EbpfProbes.end", 1),
    ("tracefile.writer:TraceWriter.flush", 1),
    pytest.param("live_findings:LiveFindings.check", 10, marks=FULL),
    pytest.param("ui.record_messages:RecordMessages._say", 1, marks=FULL),
    pytest.param("tracer.recording.recorder:Recorder.finish", 1, marks=FULL),
    pytest.param("ui.reporting.show", 1, marks=FULL),
]


def failing(folder, stage, call):
    return sys.executable, script(folder, INJECT, "inject.py"), stage, call


@pytest.mark.parametrize(("stage", "call"), STAGES)
def test_a_failure_at_any_stage_leaves_the_job_to_its_own_end(tmp_path, stage, call):
    job = "sh", "-c", SHELL, python_for("debian"), script(tmp_path, JOB)
    with launched(tmp_path, *job, before=failing(tmp_path, stage, call)) as recorded:
        recorded.process.wait(TIMEOUT_S)
        written_before_our_exit = os.read(recorded.process.stdout.fileno(), 100)
    assert (written_before_our_exit, recorded.status) == (b"worked\nfinished\n", 2), recorded.stderr
    assert "injected" in recorded.stderr
    if "recording to" in recorded.stderr:
        assert recorded.json["complete"] == (stage == "ui.reporting.show")


@pytest.mark.parametrize(
    "stage", ["tracer.sources.ebpf.kernel:Kernel.attach_tracepoints", "tracer.recording.tree:Tree.adopt"]
)
def test_after_a_failure_before_the_start_the_command_never_runs(tmp_path, stage):
    with launched(tmp_path, "echo", "ran", before=failing(tmp_path, stage, 1)) as recorded:
        pass
    assert (recorded.stdout, recorded.status, recorded.path.exists()) == ("", 2, False)


def test_after_a_failure_the_probes_are_off_and_signals_still_arrive_once(tmp_path):
    job = python_for("debian"), PROGRAMS / "count_signals.py"
    before = failing(tmp_path, "tracefile.writer:TraceWriter.flush", 2)
    with launched(tmp_path, *job, before=before, process_group=0) as recorded:
        recorder = recorded.process
        pid = int(read_until(recorder.stdout, "\n"))
        read_until(recorder.stderr, "The command runs on untraced")
        wait_until(lambda: not patched(pid))
        os.killpg(recorder.pid, signal.SIGUSR1)
        recorded.stdout += read_until(recorder.stdout, "\n")
        recorder.terminate()
        recorded.stdout += read_until(recorder.stdout, "SIGTERM\n")
    assert (recorded.stdout.split(), recorded.status) == (["SIGUSR1", "SIGTERM"], 2)
    assert f"the command ended with status 7. What was recorded is in {recorded.path}" in recorded.stderr


def test_a_full_disk_leaves_the_job_to_its_own_end(tmp_path):
    shell = 'mkdir disk; mount -t tmpfs -o size=256k none disk; "$@"; code=$?; cp disk/trace .; exit $code'
    command = GILSCOPE, "record", "-o", "disk/trace", "--", python_for("debian"), PROGRAMS / "steady.py"
    with running("unshare", "-m", "sh", "-c", shell, "sh", *command, cwd=tmp_path, stderr=-1) as recorder:
        assert "No space left on device" in read_until(recorder.stderr, "runs on untraced")
        stdout, stderr = recorder.communicate("\n", timeout=TIMEOUT_S)
    assert (stdout.split()[1:], recorder.returncode) == (["right"], 2)
    assert "Free some space" in stderr
    assert Recorded(tmp_path / "trace").thread("worker-0")["gil_acquisitions"] > 0


@pytest.mark.parametrize(("redirection", "status"), [("2>/dev/full", 2), ("2>&-", 7)])
def test_without_a_usable_stderr_the_whole_job_is_recorded(tmp_path, redirection, status):
    job = "sh", "-c", SHELL, python_for("debian"), script(tmp_path, JOB)
    with launched(tmp_path, *job, before=("sh", "-c", f'exec "$@" {redirection}', "sh")) as recorded:
        pass
    assert (recorded.stdout, recorded.status) == ("worked\nfinished\n", status)
    assert recorded.json["complete"]


def test_a_job_outlives_its_terminal_and_is_recorded_to_its_end(tmp_path):
    ours, theirs = os.openpty()
    with launched(tmp_path, python_for("debian"), PROGRAMS / "steady.py", stderr=theirs) as recorded:
        os.close(theirs)
        with os.fdopen(ours) as screen:
            read_until(screen, "recording")
        read_until(recorded.process.stdout, "\n")
        tell(recorded.process)
    assert (recorded.stdout, recorded.status, recorded.json["complete"]) == ("right\n", 2, True)


@pytest.mark.parametrize(("limit", "workers"), [(128, 30), pytest.param(1024, 200, marks=FULL), (64, 3)])
def test_with_too_few_descriptors_less_is_traced_and_the_job_ends_by_itself(tmp_path, limit, workers):
    source = """
        import os, sys, time
        reader, writer = os.pipe()
        for _ in range(int(sys.argv[1])):
            if not os.fork():
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
        sys.stdin.readline()
        os.close(writer)
        print({os.wait()[1] for _ in range(int(sys.argv[1]))})
    """
    before = "sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh"
    wrapper = "sh", "-c", 'for _ in $(seq 60); do /bin/true; done; exec "$@"', "sh"  # as pyenv's shims are
    with launched(
        tmp_path, *wrapper, python_for("debian"), script(tmp_path, source), workers, before=before
    ) as recorded:
        recorded.stderr = read_until(
            recorded.process.stderr, f"too few file descriptors: the limit is {limit:,}"
        )
    assert (recorded.stdout, recorded.status) == ("{0}\n", 2), recorded.stderr
    assert "ulimit -Hn" in recorded.stderr
    if limit >= 128:
        processes = [process for process in recorded.json["processes"] if process["python"]]
        assert [process["exit"] for process in processes] == [0] * (workers + 1)
        assert processes[0]["problem"] is None
        assert any("descriptors" in (process["problem"] or "") for process in processes)


@pytest.mark.parametrize("limit", [20, 50])
def test_with_too_few_descriptors_to_load_the_probes_the_command_never_runs(tmp_path, limit):
    with launched(
        tmp_path, "echo", "ran", before=("sh", "-c", f'ulimit -n {limit}; exec "$@"', "sh")
    ) as recorded:
        pass
    assert (recorded.stdout, recorded.status, len(recorded.stderr.splitlines())) == ("", 2, 2)
    assert "too few file descriptors" in recorded.stderr


def test_if_the_helper_is_killed_later_processes_run_without_probes(tmp_path):
    shell = """"$0" -c 'print(flush=True); input(); print(1)'; "$0" -c 'print(2)'"""
    with launched(tmp_path, "sh", "-c", shell, python_for("debian")) as recorded:
        read_until(recorded.process.stdout, "\n")
        family = procfs.descendants(recorded.process.pid)
        (helper,) = (pid for pid in family if b"uprobe_helper" in Path(f"/proc/{pid}/cmdline").read_bytes())
        os.kill(helper, signal.SIGKILL)
        tell(recorded.process)
    assert (recorded.stdout, recorded.status, recorded.json["complete"]) == ("1\n2\n", 2, True)
    assert "The helper process that sets the probes is not running" in recorded.stderr


@pytest.mark.parametrize("arguments", [["report", TRACE], ["report", "--json", TRACE], ["--help"]], ids=str)
def test_output_that_cannot_be_written_is_our_failure_and_no_finding(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([GILSCOPE, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.splitlines()[:1]) == (
        2,
        ["gilscope: Can't write the output: No space left on device."],
    )
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([GILSCOPE, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


@pytest.mark.parametrize(
    "mistake",
    [{"engine": "typo"}, {"duration": 0}, {"grace": -1}, {"keep_last": "5"}, {"grace": None}],
    ids=str,
)
def test_the_api_refuses_a_bad_option_before_it_starts_anything(tmp_path, mistake):
    with pytest.raises(gilscope.GilscopeError, match=next(iter(mistake))):
        gilscope.record(["touch", tmp_path / "ran"], **mistake)
    assert list(tmp_path.iterdir()) == []
