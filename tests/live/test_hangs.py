"""Hangs of many shapes, each explained by `record` while it forms, by a late `record`, and by `dump`."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from gilscope.tracer.process import procfs
from gilscope.tracer.snapshot.dump import INTERVAL_NS

from tests.live import harness
from tests.live.harness import PROGRAMS, attached, dump, findings, functions, read_until, running, threads_of
from tests.live.rules import about, rules  # noqa: F401
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

SHAPES = "many", "import_lock", "pool", "native_thread", "join_with_gil", "constructor", "once", "hog"
# The threads that wait, and words of the summary.
DEADLOCKS = [
    ("many", {"first", "second", "third"}, "holds hang_shapes.green and waits for hang_shapes.blue"),
    ("many", {"evict"}, "hang_shapes.cache, which it holds itself"),
    ("many", {"MainThread"}, "hang_shapes.state, which it holds itself"),
    ("many", {"relock"}, "hung_a, which it holds itself"),
    ("many", {"after_mutex_holder"}, "has ended"),
    ("many", {"after_rlock_holder"}, "has ended"),
    ("many", {"writer_a", "writer_b"}, "holds written_a and waits for written_b"),
    ("many", {"supervisor", "helper"}, "holds hang_shapes.work and waits for the end of helper"),
    ("import_lock", {"load", "register"}, "the import lock of locking_import"),
    ("pool", {"pool_0"}, "waits for the result of a task of a ThreadPoolExecutor"),
    ("native_thread", {"MainThread", "notifier"}, "notifier holds hung_a and waits for the GIL"),
    ("join_with_gil", {"MainThread", "notifier"}, "holds the GIL and waits for the end of notifier"),
    ("constructor", {"MainThread", "loader"}, "holds the GIL and waits for dl_load_lock"),
    ("once", {"MainThread", "initializer"}, "holds the GIL and waits for once_drops_control"),
]
PATIENT = {"patient", "behind_patient"}  # in a cycle with a timeout, which is a stall once it has lasted
BUILDS = [build("pyenv-3.11"), build("conda-3.14"), build("pyenv-3.8"), build("debian-sid")]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    source = (PROGRAMS / "constructor.cc").read_text()
    return harness.library(tmp_path_factory.mktemp("plugin"), source, name="plugin.cc")


def shape(python, rules, plugin, name):  # noqa: F811
    return running(python, PROGRAMS / "hang_shapes.py", rules, name, plugin)


def go(process):
    harness.tell(process)
    read_until(process.stdout, "ready")


def own_clock(process):
    """Seconds, less those in which the process waited for a CPU, as it does on a busy machine."""
    return time.monotonic() - int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1]) / 1e9


def flags(processes):
    return [part for process in processes for part in ("-p", process.pid)][1:]


@pytest.fixture(scope="module", params=BUILDS)
def seen(request, tmp_path_factory, rules, plugin):  # noqa: F811
    """The shapes' pids, and a report from each way of looking."""
    folder, reports = tmp_path_factory.mktemp("hangs"), {}
    with ExitStack() as stack:
        python = python_for(request.param)
        processes = {name: stack.enter_context(shape(python, rules, plugin, name)) for name in SHAPES}
        for process in processes.values():
            read_until(process.stdout, "started")
        pids = flags(processes.values())
        for way in "record", "late":
            with attached(folder, *pids, "--max-overhead", 0) as recorded:
                for process in processes.values() if way == "record" else ():
                    go(process)
                printed = recorded.stderr
                while printed.count("ERROR deadlock") < len(DEADLOCKS):
                    printed += read_until(recorded.process.stderr, "\n")
            reports[way] = recorded.json
        reports["dump"] = dump(*pids)
        return {name: process.pid for name, process in processes.items()}, reports


def found_in(seen, way, name):
    pids, reports = seen
    ids = {each["id"] for each in reports[way]["processes"] if each["pid"] == pids[name]}
    return [each for each in findings(reports[way]) if ids & set(each["processes"])]


ways = pytest.mark.parametrize("way", ["record", "late", "dump"])


@ways
@pytest.mark.parametrize(("name", "threads", "words"), DEADLOCKS)
def test_a_deadlock_is_named_with_its_threads_and_stacks(seen, way, name, threads, words):
    [finding] = [each for each in found_in(seen, way, name) if threads_of(each) - {"leaver"} == threads]
    assert (finding["kind"], finding["severity"]) == ("deadlock", "error")
    assert words in finding["summary"]
    assert all(side["stack"] for side in finding["evidence"])


@ways
@pytest.mark.parametrize("name", [name for name in SHAPES if name != "hog"])
def test_a_deadlock_is_no_hog_or_inversion_as_well_and_a_timed_wait_is_none(seen, way, name):
    found = found_in(seen, way, name)
    timed = [each for each in found if each["kind"] == "stall" and threads_of(each) <= PATIENT]
    kinds = [each["kind"] for each in found if each not in timed]
    assert kinds == ["deadlock"] * sum(name == each[0] for each in DEADLOCKS)


def test_a_recording_shows_where_each_lock_was_taken(seen):
    [finding] = about(seen[1]["record"], "hang_shapes.red")
    assert sum(side["role"].startswith("took") for side in finding["evidence"]) == 3


@ways
def test_a_holder_that_never_lets_go_of_the_gil_is_a_hog(seen, way):
    [finding] = [each for each in found_in(seen, way, "hog") if each["kind"] != "stall"]  # after 5 s
    assert finding["kind"] == "gil-hog"
    assert "hog" in functions(finding).split()


@pytest.mark.parametrize("name", ["native_thread", "join_with_gil"])
@pytest.mark.alone
def test_a_deadlock_is_printed_within_two_seconds(tmp_path, rules, plugin, name):  # noqa: F811
    with shape(python_for("debian"), rules, plugin, name) as process:
        read_until(process.stdout, "started")
        with attached(tmp_path, process.pid) as recorded:
            go(process)
            formed = own_clock(recorded.process)
            read_until(recorded.process.stderr, "ERROR deadlock")
            assert own_clock(recorded.process) - formed < 2 * SLOWDOWN


def test_a_dump_needs_no_privilege_beyond_reading_the_process(rules, plugin):  # noqa: F811
    plain = "setpriv", "--bounding-set=-all,+sys_ptrace,+dac_override", "--inh-caps=-all", harness.GILSCOPE
    with shape(python_for("debian"), rules, plugin, "native_thread") as process:
        go(process)

        def errors():
            with running(*plain, "dump", "-p", process.pid) as dumper:
                text = " ".join(dumper.communicate()[0].split())
                return "notifier holds hung_a and waits for the GIL" in text

        harness.wait_until(errors)


def test_an_idle_process_gets_no_finding(tmp_path):
    source = """
        import concurrent.futures, multiprocessing.pool, queue, sys, threading
        for wait in queue.Queue().get, queue.SimpleQueue().get, threading.Event().wait:
            thread = threading.Thread(target=wait)
            thread.start()
        threading.Thread(target=thread.join).start()
        pools = concurrent.futures.ThreadPoolExecutor(), multiprocessing.pool.ThreadPool(2)
        pools[0].submit(int).result()
        print("ready", flush=True)
        sys.stdin.read()
    """
    with running(python_for("debian"), harness.script(tmp_path, source)) as process:
        read_until(process.stdout, "ready")
        report = dump(process.pid)
    assert report["findings"] == []
    assert {thread["state"] for thread in report["threads"]} == {"idle", "syscall"}


@pytest.mark.wheels
def test_a_rank_that_skips_a_barrier_is_shown_through_the_launcher(tmp_path):
    source = """
        import os, threading, torch.distributed as dist
        def meet():
            dist.barrier()
        def skip():
            threading.Event().wait()
        dist.init_process_group("gloo")
        os.write(1, b"ready\\n")
        meet() if dist.get_rank() == 0 else skip()
    """
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    local = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = "env", "GLOO_SOCKET_IFNAME=lo", python_for("torch-2.13"), *launch, *local
    with running(*command, harness.script(tmp_path, source)) as launcher:
        read_until(launcher.stdout, "ready\nready")
        text = harness.run("dump", "-p", launcher.pid).stdout
        began = sum(os.times()[2:4])
        report = dump(procfs.descendants(launcher.pid)[0])
        took = sum(os.times()[2:4]) - began + INTERVAL_NS / 1e9  # CPU time and its one sleep
    print(text, f"One rank's dump took {took:.1f} s.")
    assert "ERROR" not in text
    for word in "rank 0", "rank 1", "meet", "barrier", "skip":
        assert word in text
    assert {each["kind"] for each in report["findings"]} <= {"stall"}
    assert took < 3 * SLOWDOWN
