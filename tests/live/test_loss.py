"""What can be kept is kept, and what is lost is counted, shown, and never taken for a finding."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from gilscope.tracefile.events import Type
from gilscope.tracefile.reader import open_trace
from gilscope.tracer.process import procfs

from gilscope.base.errors import GilscopeError
from tests.live.harness import (
    GILSCOPE,
    PROGRAMS,
    TIMEOUT_S,
    Recorded,
    attached,
    functions,
    new_path,
    read_until,
    record,
    run,
    running,
    script,
    tell,
    wait_until,
)
from tests.machine import SLOWDOWN
from tests.pythons import python_for

pytestmark = pytest.mark.live

OBEDIENT = PROGRAMS / "obedient.py"
FULLY = "--max-overhead", 0
BY_THE_CLOCK = Type.RUNNING, Type.READY


def sized(**sizes):
    return {"env": {**os.environ, "GILSCOPE_SIZES": json.dumps(sizes)}}


def do(target, line):
    tell(target, line)
    assert target.stdout.readline() == "\n"


def rest(pid):
    wait_until(lambda: procfs.task(pid, pid).state == "S")


@contextmanager
def obedient():
    with running(python_for("debian"), OBEDIENT) as target:
        target.stdout.readline()
        rest(target.pid)
        yield target


@contextmanager
def paused(recorder):
    recorder.send_signal(signal.SIGSTOP)
    os.waitpid(recorder.pid, os.WUNTRACED)
    yield
    recorder.send_signal(signal.SIGCONT)


def so_far(path):
    """The trace as it is on disk now, or None while it has no head."""
    try:
        return open_trace(path)
    except GilscopeError:
        return None


def causes(recorded):
    return {gap["cause"] for gap in recorded.json["gaps"] if gap["lost_events"]}


@pytest.mark.alone
def test_after_sigkill_all_but_the_last_second_opens_marked_incomplete(tmp_path):
    path = new_path(tmp_path)
    command = GILSCOPE, "record", "-o", path, *FULLY, "-p"
    with obedient() as target, running(*command, target.pid, stderr=subprocess.PIPE) as recorder:
        read_until(recorder.stderr, "recording")
        do(target, "nest(second)")
        wait_until(lambda: (trace := so_far(path)) and trace.event_count)
        do(target, "for _ in range(1009): nest(first)")
        time.sleep(SLOWDOWN)  # the second that may be lost
        recorder.kill()
    done = run("report", "--json", "--fail-on", "error", path)
    report = json.loads(done.stdout)
    assert 1009 in [lock["acquisitions"] for lock in report["locks"]]
    assert (done.returncode, report["complete"], report["findings"]) == (1, False, [])
    assert "warning" in done.stderr


def test_a_full_disk_ends_the_recording_and_keeps_what_was_written(tmp_path):
    shell = 'mkdir disk; mount -t tmpfs -o size=64k none disk; "$@"; status=$?; cp disk/trace .; exit $status'
    with running(python_for("debian"), PROGRAMS / "steady.py") as target:
        target.stdout.readline()
        command = GILSCOPE, "record", "-o", "disk/trace", *FULLY, "-p", target.pid
        with running("unshare", "-m", "sh", "-c", shell, "sh", *command, cwd=tmp_path, stderr=-1) as recorder:
            stderr = recorder.communicate(timeout=TIMEOUT_S)[1]
        assert target.communicate("")[0] == "right\n"
    assert recorder.returncode == 2
    assert stderr.splitlines()[1:] == [
        "gilscope: Can't write disk/trace: No space left on device. What was written so far is kept.",
        "Free some space, or write to another disk.",
    ]
    kept = Recorded(tmp_path / "trace")
    assert not kept.json["complete"]
    assert kept.thread("worker-0")["gil_acquisitions"] > 0


@pytest.mark.core
def test_a_ring_overflow_is_counted_exactly_shown_and_makes_fail_on_fail(tmp_path):
    """A second recorder, with room for everything, tells the true count."""
    with (
        obedient() as target,
        attached(tmp_path, target.pid, *FULLY) as whole,
        attached(tmp_path, target.pid, *FULLY, "--fail-on", "error", **sized(events=1 << 16)) as lossy,
    ):
        with paused(lossy.process):
            # The unlock is lost, so the mutex seems to be held from there on.
            flood = "[nest(third) for _ in range(3001)]"
            do(target, f"libc.pthread_mutex_lock(second); {flood}; libc.pthread_mutex_unlock(second)")
        wait_until(lambda: (trace := so_far(lossy.path)) and any(gap.lost for gap in trace.gaps))
        do(target, "in_threads(1, nest, first, second, third)")
        wait_until(lambda: len(procfs.thread_ids(target.pid)) == 1)
        rest(target.pid)
    lost = lossy.json["lost_events"]
    assert lost > 4000
    # Each recorder has a timer and a clock of its own, so only the other events are the same in both.
    kept, true = (np.concatenate([*open_trace(each.path).events()])["type"] for each in (lossy, whole))
    missing = np.isin(true, BY_THE_CLOCK, invert=True).sum() - np.isin(kept, BY_THE_CLOCK, invert=True).sum()
    assert 0 <= lost - missing <= np.isin(true, BY_THE_CLOCK).sum() + 1 < 100 * SLOWDOWN
    assert (whole.json["lost_events"], causes(lossy)) == (0, {"the ring buffer overflowed"})
    assert (lossy.status, lossy.findings()) == (1, [])
    assert f"{lost:,} events lost" in lossy.stderr
    texts = lossy.trace.plot().findobj(lambda artist: hasattr(artist, "get_text"))
    assert any("lost" in text.get_text().lower() for text in texts)


@pytest.mark.parametrize("sizes", [{"threads": 3}, {"processes": 1}, {"locks": 2, "seen": 2}], ids=str)
def test_a_full_kernel_map_gives_no_false_finding(tmp_path, sizes):
    source = """
        import os, threading
        locks = [threading.Lock() for _ in range(8)]
        barrier = threading.Barrier(8)
        def work():
            barrier.wait()
            for _ in range(20):
                for outer, inner in zip(locks, locks[1:]):
                    with outer, inner:
                        os.sched_yield()
            barrier.wait()
        threads = [threading.Thread(target=work) for _ in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        if not os.fork():
            os._exit(0)
        os.wait()
        print("done")
    """
    flags = "--fail-on", "error"
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=flags, **sized(**sizes))
    assert (recorded.stdout, recorded.findings("error")) == ("done\n", [])
    # A request has a row for each hold. A hold that outlived its forgotten lock would add one for ever.
    rows = Counter(open_trace(recorded.path).orders()[["thread", "time"]].tolist())
    assert max(rows.values(), default=0) <= 4  # the GIL, and three locks of a nested import
    if "locks" not in sizes:  # those two drop what was least recently used, and are never full
        assert (causes(recorded), recorded.status) == ({"a kernel map was full"}, 1)


def test_a_fork_an_exec_and_an_exit_whose_notes_were_lost_are_caught_up_with(tmp_path):
    python = python_for("debian")
    with obedient() as target:
        do(target, "import subprocess; start = lambda *a: subprocess.Popen(a, stdin=-1, stdout=-1)")
        do(target, f"leaver, changer = start('cat'), start('sh', '-c', 'read a; exec {python} {OBEDIENT}')")
        do(
            target,
            "ask = lambda p, line=b'': (os.write(p.stdin.fileno(), line + b'\\n'), p.stdout.readline())",
        )
        with attached(tmp_path, target.pid, *FULLY, **sized(notes=os.sysconf("SC_PAGESIZE"))) as recorded:
            with paused(recorded.process):
                do(target, "for _ in range(200): in_threads(1, int)")
                do(target, f"leaver.communicate(); ask(changer); late = start({python!r}, '{OBEDIENT}')")
                do(target, "late.stdout.readline()")

            def probed():
                trace = so_far(recorded.path)
                return trace and len({c.process for c in trace.coverage.values() if c.level.name == "LOCKS"})

            wait_until(lambda: probed() == 3)
            do(target, "ask(changer, b'for _ in range(101): nest(first)')")
            do(target, "ask(late, b'for _ in range(103): nest(first)')")
    assert {101, 103} <= {lock["acquisitions"] for lock in recorded.json["locks"]}
    assert (causes(recorded), recorded.findings("error")) == ({"the ring buffer overflowed"}, [])
    ended = {each.name for each in open_trace(recorded.path).processes.values() if each.end}
    assert {"cat", "sh"} <= ended


# ---- --keep-last ----

FLIGHT = """
    import ctypes, os, select, sys, threading
    a, b, kept = threading.Lock(), threading.Lock(), threading.Lock()
    def early_order():
        with a:
            with b:
                pass
    def late_order():
        with b:
            with a:
                pass
    def early_take():
        kept.acquire()
    def join(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()
    join(early_order)
    early_take()
    print(flush=True)
    while not select.select([0], [], [], 0.0002)[0]:
        pass
    join(late_order)
    end = input()
    if end == "crash":
        ctypes.string_at(1)
    if end == "deadlock":
        def wait_for_kept():
            kept.acquire()
        other, taken = threading.Lock(), threading.Event()
        threading.Thread(target=lambda: (other.acquire(), taken.set(), wait_for_kept())).start()
        taken.wait()
        other.acquire()
    print(flush=True)
    input()
"""


def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@contextmanager
def flying(folder):
    recorded = Recorded(new_path(folder))
    command = GILSCOPE, "record", "-o", recorded.path, "--keep-last", 0.5, "--stop-on", "deadlock", "--"
    with running(*command, python_for("debian"), script(folder, FLIGHT), stderr=subprocess.PIPE) as recorder:
        recorder.stdout.readline()
        yield recorder, recorded
        recorded.stderr = recorder.stderr.read()
        recorded.status = recorder.wait()


def wait_for_cuts(path, count):
    for _ in range(count):
        with path.open("rb") as old:
            wait_until(lambda: not os.path.samestat(os.fstat(old.fileno()), path.stat()))


@pytest.mark.parametrize(("end", "status"), [("deadlock", 124), ("crash", 139), ("interrupt", 130)])
def test_keep_last_keeps_the_end_and_the_old_holds_and_orders_that_explain_it(tmp_path, end, status):
    with flying(tmp_path) as (recorder, recorded):
        begun = time.monotonic_ns()
        wait_for_cuts(recorded.path, 2)
        tell(recorder, end)
        if end == "interrupt":
            recorder.stdout.readline()
            recorder.send_signal(signal.SIGINT)
    assert (recorded.status, recorded.json["complete"]) == (status, True), recorded.stderr
    assert open_trace(recorded.path).end.kept_from > begun
    stacks = "\n".join(map(functions, recorded.findings()))
    assert "early_order" in stacks, recorded.stderr
    assert "late_order" in stacks
    if end != "interrupt":
        assert "early_take" in functions(recorded.finding(end)), recorded.stderr


@pytest.mark.full
def test_keep_last_stays_flat_on_disk_and_in_memory(tmp_path):
    sizes, memory = [], []
    with flying(tmp_path) as (recorder, recorded):
        for _ in range(60):
            wait_for_cuts(recorded.path, 1)
            sizes.append(recorded.path.stat().st_size)
            memory.append(resident(recorder.pid))
        recorder.terminate()
    assert max(sizes[30:]) < 2 * max(sizes[:30])
    assert memory[-1] - memory[20] < 4 << 20
    assert sorted(path.name for path in tmp_path.iterdir()) == ["program.py", recorded.path.name]
