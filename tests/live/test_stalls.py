"""Slow jobs get their cause from the scheduler's events, and their healthy twins get none."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from gilscope.tracer.sources.ebpf.syscalls import has_uprobe_multi

from tests.live.harness import (
    CASES,
    PROGRAMS,
    attached,
    functions,
    library,
    record,
    running,
    script,
    wait_until,
)
from tests.pythons import build, python_for

pytestmark = pytest.mark.live

JOBS = PROGRAMS / "slow_jobs.py"
WAITS = "--level", "waits"
BUILDS = [
    build(name)
    for name in (
        "pyenv-3.8",
        "pyenv-3.9",
        "pyenv-3.12",
        "conda-3.14t",
        "conda-3.15",
        "debian-sid",
        "bolt-3.13",
    )
]
PARTS = "running_ns", "ready_ns", "gil_wait_ns", "lock_wait_ns", "other_wait_ns", "idle_ns", "unwatched_ns"


def names(stack):
    return [frame["function"].rpartition(".")[2] for frame in stack]


def waits_in(recorded, function):
    """The rows of `waits` with this function in their stack, other than those for the GIL."""
    return [
        row for row in recorded.json["waits"] if function in names(row["stack"]) and row["on"] != "the GIL"
    ]


def kinds(recorded):
    return sorted(finding["kind"] for finding in recorded.findings())


@pytest.mark.parametrize("python", [pytest.param("debian", marks=pytest.mark.core), *BUILDS])
def test_every_wait_has_its_place_its_resource_and_who_ended_it(tmp_path, python):
    recorded = record(tmp_path, python_for(python), JOBS, "every_wait", flags=WAITS)
    for function, on, ender in (
        ("for_socket", "a socket", "releaser"),
        ("for_queue", "items, a queue.Queue", "releaser"),
        ("for_event", "done, a threading.Event", "releaser"),
        ("for_lock", "lock", "every_wait"),
        ("for_pipe", "a pipe", None),
        ("for_child", "a child process to end", None),
        ("releaser", "a sleep to end", None),
    ):
        row = next(row for row in waits_in(recorded, function) if row["on"] == on)
        assert row["total_ns"] > 100e6
        if ender:
            assert (ender in names(row["ended_by"][0]["stack"]), row["ended_by"][0]["asleep"]) == (True, True)
    assert waits_in(recorded, "releaser")[0]["ended_by"] == []
    threads = recorded.trace.threads.dropna(subset="running_ns")
    assert (threads[list(PARTS)] >= 0).all(axis=None)
    assert (threads[list(PARTS)].sum(axis=1) == threads.end_ns - threads.start_ns).all()
    assert set(recorded.trace.waits.on) >= {"a socket", "a pipe"}


@pytest.mark.alone
def test_the_time_that_a_thread_ran_is_what_its_own_clock_says(tmp_path):
    program = """
        import os, threading, time
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        def work():
            for _ in range(20):
                end = time.thread_time() + 0.025
                while time.thread_time() < end: pass
                time.sleep(0.01)
        if child := os.fork():
            (thread := threading.Thread(target=work, name="work")).start()
            thread.join()
            os.kill(child, 9)
        while not child: pass
    """
    thread = record(tmp_path, python_for("debian"), script(tmp_path, program), flags=WAITS).thread("work")
    assert thread["running_ns"] == pytest.approx(500e6, rel=0.1)
    assert thread["ready_ns"] > 200e6


@pytest.fixture(scope="module")
def exhausted(tmp_path_factory):
    return record(tmp_path_factory.mktemp("pool"), python_for("debian"), CASES / "exhausted_pool.py")


@pytest.mark.core
def test_an_exhausted_pool_is_named_with_those_who_had_it(exhausted):
    waiter, holder = exhausted.finding("pool-starved", "warning")["evidence"]
    assert "checkout" in names(waiter["stack"])
    assert next(frame["function"] for frame in holder["stack"] if frame["python"]) == "client"
    top = exhausted.json["waits"][0]
    assert (top["on"], top["for_work"]) == ("pool, a queue.Queue", False)


def test_an_exhausted_pool_limits_its_job(exhausted):
    """This needs a real CPU. Under emulation, starting Python takes most of the job's time."""
    assert exhausted.json["verdict"]["state"] == "limited"


def test_a_semaphore_is_a_pool_too(tmp_path):
    recorded = record(tmp_path, python_for("debian"), JOBS, "semaphore_pool", flags=WAITS)
    assert "slots, a threading.Semaphore" in recorded.finding("pool-starved", "warning")["summary"]


def test_a_slow_producer_is_found_through_the_thread_that_feeds_its_queue(tmp_path):
    recorded = record(tmp_path, python_for("debian"), JOBS, "slow_producer", flags=WAITS)
    verdict = recorded.json["verdict"]
    assert (verdict["state"], kinds(recorded)) == ("limited", [])
    assert "waits in slow_producer" in verdict["summary"]
    assert "ran in compute" in verdict["summary"]
    assert "decode" in names(waits_in(recorded, "slow_producer")[0]["ended_by"][0]["stack"])


def test_threads_without_work_limit_nothing(tmp_path):
    recorded = record(tmp_path, python_for("debian"), JOBS, "idle_workers", flags=WAITS)
    assert (recorded.json["verdict"]["state"], kinds(recorded)) == ("healthy", [])
    for function in "serve_forever", "consume", "_worker":
        assert waits_in(recorded, function)[0]["for_work"], function


def test_a_blocking_call_in_a_task_is_counted_and_timed(tmp_path):
    recorded = record(tmp_path, python_for("debian"), CASES / "blocked_event_loop.py")
    finding = recorded.finding("event-loop-blocked", "warning")
    assert (finding["count"], finding["cost_ns"]) == (10, pytest.approx(3e9, rel=0.05))
    assert "in call_billing" in finding["summary"]


@pytest.mark.full
def test_a_slow_import_blocks_a_loop_but_a_notebooks_cell_is_meant_to(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.3)")
    source = """
        import asyncio
        async def main():
            import slow
            await asyncio.sleep(0.01)
            exec(compile("import time; time.sleep(0.3)", "cell.py", "exec"))
        asyncio.run(main())
    """
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, source), flags=WAITS)
    assert "slow.py" in recorded.finding("event-loop-blocked", "warning")["summary"]
    assert "cell.py" in recorded.finding("event-loop-blocked", "info")["summary"]


@pytest.mark.parametrize(
    ("python", "loop"),
    [
        pytest.param("debian", "asyncio", marks=pytest.mark.core),
        *(pytest.param(*each.values, "asyncio", marks=each.marks) for each in BUILDS),
        pytest.param("servers", "uvloop", marks=pytest.mark.wheels),
    ],
)
def test_a_long_step_blocks_a_loop_and_many_short_ones_do_not(tmp_path, python, loop):
    blocked = record(tmp_path, python_for(python), JOBS, "blocking_tasks", loop, flags=WAITS)
    found = {
        f["summary"].rpartition(", which ")[2]: f for f in blocked.findings() if "_tasks" in functions(f)
    }
    assert {how: finding["count"] for how, finding in found.items()} == {
        "computed.": 2,
        "waited for a threading.Event.": 1,
    }
    assert "render" in functions(found["computed."])
    busy = record(tmp_path, python_for(python), JOBS, "busy_tasks", loop, flags=WAITS)
    assert [finding["summary"] for finding in busy.findings() if "handle" in functions(finding)] == []


@pytest.mark.parametrize("level", ["waits", pytest.param("locks", marks=pytest.mark.full)])
def test_a_holder_without_a_cpu_is_no_hog(tmp_path, level):
    recorded = record(
        tmp_path, python_for("debian"), CASES / "holder_without_cpu.py", flags=("--level", level)
    )
    assert "gil-hog" not in kinds(recorded)
    assert "spin" in functions(recorded.finding("cpu-starved", "info"))


SPINNERS = """
    import threading
    def spin():
        while True: pass
    for _ in range(2): threading.Thread(target=spin, daemon=True).start()
    print(flush=True)
    input()
"""


@pytest.mark.full
@pytest.mark.alone  # on a busy machine, the stop may come while neither thread has got as far as waiting
def test_a_stop_is_no_hog(tmp_path):
    with running(python_for("debian"), script(tmp_path, SPINNERS)) as target:
        target.stdout.readline()
        with attached(tmp_path, target.pid, "--max-overhead", 0) as recorded:
            for number, seconds in ((signal.SIGCONT, 0.3), (signal.SIGSTOP, 0.6), (signal.SIGCONT, 0.3)):
                target.send_signal(number)
                time.sleep(seconds)
    assert kinds(recorded) == []
    assert "while it was stopped" in recorded.finding("cpu-starved", "info")["summary"]


@contextmanager
def cgroup_with_quota(pid, percent):
    version_1 = Path("/sys/fs/cgroup/cpu")
    folder = (version_1 if version_1.exists() else version_1.parent) / f"gilscope-test-{os.getpid()}"
    with ExitStack() as stack:
        try:
            folder.mkdir()
            stack.callback(folder.rmdir)
            (folder / ("cpu.cfs_quota_us" if version_1.exists() else "cpu.max")).write_text(f"{percent}000")
            (folder / "cgroup.procs").write_text(str(pid))
        except OSError as error:
            pytest.skip(f"a cgroup with a CPU quota can't be made here: {error}")
        stack.callback((folder.parent / "cgroup.procs").write_text, str(pid))
        yield


@pytest.mark.full
def test_throttling_is_named_as_the_cause_of_starvation(tmp_path):
    with running(python_for("debian"), script(tmp_path, SPINNERS)) as target:
        target.stdout.readline()
        with cgroup_with_quota(target.pid, 10), attached(tmp_path, target.pid) as recorded:
            time.sleep(3)
    assert kinds(recorded) == []
    assert "may use 0.1 CPUs, and was throttled" in recorded.finding("cpu-starved", "info")["summary"]


def test_a_bare_futex_lock_is_blamed_on_its_holders_stack(tmp_path):
    source = """
        #include <linux/futex.h>
        #include <sys/syscall.h>
        #include <time.h>
        #include <unistd.h>
        static int word;
        void take(void) {
            while (__sync_lock_test_and_set(&word, 2)) syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 2, 0);
        }
        void give(void) { __sync_lock_release(&word); syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1); }
    """
    program = """
        import ctypes, sys, threading, time
        lock = ctypes.CDLL(sys.argv[1])
        def refill():
            end = time.thread_time() + 0.3
            while time.thread_time() < end: pass
        lock.take()
        (waiter := threading.Thread(target=lock.take, name="waiter")).start()
        refill()
        lock.give()
        waiter.join()
    """
    native = library(tmp_path, source, name="lock.c")
    recorded = record(tmp_path, python_for("debian"), script(tmp_path, program), native, flags=WAITS)
    worst = recorded.json["blame"][0]
    assert (worst["waiter"], worst["holder"], "refill" in names(worst["holder_stack"])) == (
        "waiter",
        "MainThread",
        True,
    )


@pytest.mark.full
def test_a_stall_on_a_lock_is_told_with_its_holder_and_so_is_the_kill(tmp_path):
    recorded = record(
        tmp_path, python_for("debian"), CASES / "lock_stall_then_killed.py", flags=("--stall", 2)
    )
    words = " ".join(recorded.stderr.split())
    assert "stall" in words
    assert "serve, in serve (lock_stall_then_killed.py" in words
    assert "cfg_lock; behind it, MainThread" in words
    assert "was killed by SIGKILL" in words


@pytest.mark.wheels
@pytest.mark.alone
@pytest.mark.timeout(300)
def test_a_trainer_waits_for_its_loaders_workers_as_long_as_it_says_itself(tmp_path):
    recorded = record(tmp_path, python_for("torch-2.13"), CASES / "input_bound_training.py")
    trainer = next(process["id"] for process in recorded.json["processes"] if process["python"])
    rows = [row for row in waits_in(recorded, "train") if row["process"] == trainer and not row["for_work"]]
    assert sum(row["total_ns"] for row in rows) == pytest.approx(float(recorded.stdout) * 1e9, rel=0.1)
    verdict = recorded.json["verdict"]
    assert verdict["state"] == "limited"
    assert all(
        "imported a module under it" in each["summary"] for each in recorded.findings()
    )  # PyTorch does
    assert all(
        words in verdict["summary"] for words in ("waits in train", "DataLoader worker", "ran in decode")
    )


@pytest.mark.wheels
@pytest.mark.timeout(300)
def test_a_rank_waits_for_the_slow_one(tmp_path):
    program = CASES / "ranks_in_different_collectives.py"
    verdict = record(tmp_path, python_for("torch-2.13"), program, "--slow", flags=WAITS).json["verdict"]
    waiter, _, cause = verdict["summary"].partition("of that, ")
    assert (verdict["state"], "rank 0" in waiter) == ("limited", True)
    assert "rank 1" in cause
    assert "ran in slow_augment" in cause


def without_perf_events(tmp_path):
    """Returns an environment in which the kernel refuses them."""
    source = """
        #include <errno.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        __attribute__((constructor)) static void refuse_perf_events(void) {
            struct sock_filter rules[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_perf_event_open, 0, 1),
                BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EACCES), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
        }
    """
    if not has_uprobe_multi():
        pytest.skip("this kernel's uprobes are perf events too")
    return os.environ | {"LD_PRELOAD": str(library(tmp_path, source, name="refuse.c"))}


@pytest.mark.full
def test_without_perf_events_waits_and_new_libraries_are_still_seen_and_the_report_says_so(tmp_path):
    refusing = without_perf_events(tmp_path)
    program = "import ctypes, time; time.sleep(0.5)\nctypes.CDLL(None).usleep(200_000)"
    recorded = record(tmp_path, python_for("debian"), "-c", program, env=refusing)
    assert "no running thread was sampled" in " ".join(recorded.stderr.split())
    assert any("ffi_call" in names(row["stack"]) for row in recorded.json["waits"])


@pytest.mark.wheels
@pytest.mark.timeout(300)
@pytest.mark.parametrize("flags", [(), ("--fixed",)], ids=str)
def test_the_walkthroughs_service_has_its_two_findings_until_it_is_fixed(tmp_path, flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    clients = [python_for("debian"), PROGRAMS / "shop_clients.py", str(port)]
    with running(python_for("servers"), PROGRAMS / "shop.py", port, *flags) as shop:
        wait_until(listens)
        subprocess.run([*clients, "1"], check=True, timeout=60)  # the first requests import much
        with attached(tmp_path, shop.pid) as recorded:
            subprocess.run([*clients, "4"], check=True, timeout=60)
    assert kinds(recorded) == ([] if flags else ["event-loop-blocked", "pool-starved"]), recorded.stderr
    if not flags:
        assert "in charge_card" in recorded.finding("event-loop-blocked", "warning")["summary"]
        assert "slept in fetch_price" in recorded.finding("pool-starved", "warning")["summary"]
