"""The preloaded library runs inside the job, and changes nothing that the job does.

What it sees is tested with eBPF's own tests: see conftest.py.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack
from xml.etree import ElementTree

import pytest

from tests.live.harness import (
    PROGRAMS,
    TIMEOUT_S,
    launched,
    library,
    record,
    running,
    script,
    tell,
)
from tests.machine import SLOWDOWN
from tests.pythons import build, python_for

PRELOAD = "--engine", "preload"
STEADY = PROGRAMS / "steady.py"
COUNTED = """
import threading
counted = threading.Lock()
def count():
    for _ in range(500):
        with counted: pass
threads = [threading.Thread(target=count) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def preloaded(folder, *command, **options):
    return record(folder, *command, flags=PRELOAD, **options)


def check_counted(recorded):
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    assert 1000 in [lock["acquisitions"] for lock in recorded.json["locks"]], recorded.stderr


@pytest.mark.core
@pytest.mark.parametrize("flags", [(), pytest.param(("--throws",), marks=pytest.mark.full)], ids=str)
def test_results_errno_unwinding_signals_and_forks_are_as_without_it(tmp_path, flags):
    built = library(tmp_path, (PROGRAMS / "transcript.cc").read_text())
    command = python_for("debian"), "-c", f"import ctypes; ctypes.CDLL('{built}').print_transcript()"
    expected = subprocess.check_output(command, text=True, timeout=TIMEOUT_S)
    recorded = record(tmp_path, *command, flags=(*PRELOAD, *flags))
    assert "recovered from a fault" in expected
    assert (recorded.stdout, recorded.status) == (expected, 0), recorded.stderr


@pytest.mark.core
def test_it_counts_exactly(tmp_path):
    check_counted(preloaded(tmp_path, python_for("debian"), "-c", COUNTED))


@pytest.mark.parametrize("rounds", [2, pytest.param(30, marks=[pytest.mark.full, pytest.mark.timeout(600)])])
def test_the_job_runs_on_if_the_recorder_is_killed(tmp_path, rounds):
    for _ in range(rounds):
        with launched(tmp_path, python_for("debian"), STEADY, flags=PRELOAD) as recorded:
            recorded.process.stdout.readline()
            time.sleep(random.uniform(0, 0.4))
            recorded.process.kill()
            time.sleep(0.2)
            tell(recorded.process)
        assert recorded.stdout == "right\n"


def test_a_stopped_recorder_holds_nobody_up_and_the_loss_is_counted(tmp_path):
    source = f"print(flush=True); input()\nfor _ in range(200): exec({COUNTED!r})\nprint(flush=True); input()"
    environment = os.environ | {"GILSCOPE_SIZES": json.dumps({"events": 1 << 16})}
    with launched(tmp_path, python_for("debian"), "-c", source, flags=PRELOAD, env=environment) as recorded:
        recorded.process.stdout.readline()
        recorded.process.send_signal(signal.SIGSTOP)
        tell(recorded.process)
        assert recorded.process.stdout.readline() == "\n"
        recorded.process.send_signal(signal.SIGCONT)
        tell(recorded.process)
    assert (recorded.status, recorded.findings("error")) == (0, []), recorded.stderr
    assert recorded.json["lost_events"] > 200 * 1000


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))])
def test_a_job_that_scribbles_on_the_shared_memory_cannot_break_the_recorder(tmp_path, seed):
    source = f"""
import contextlib, ctypes, os, random, time
random.seed({seed})
def resident_pages():
    for line in [line for line in open("/proc/self/maps") if "SYSV" in line]:
        start, end = (int(number, 16) for number in line.split()[0].split("-"))
        resident = ctypes.create_string_buffer((end - start) // 4096)
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), resident)
        yield from (start + n * 4096 for n, bits in enumerate(resident.raw) if bits & 1 and n)
memory = os.open("/proc/self/mem", os.O_WRONLY)  # A page may be unmapped at any time.
for _ in range(20):
    exec({COUNTED!r})
    for page in list(resident_pages()):
        for _ in range(8):
            with contextlib.suppress(OSError):
                os.pwrite(memory, random.randbytes(1), page + random.randrange(4096))
    time.sleep(0.02)
print("finished")
"""
    recorded = preloaded(tmp_path, python_for("debian"), script(tmp_path, source))
    assert (recorded.stdout, recorded.status) == ("finished\n", 0), recorded.stderr
    assert any("overwrote" in gap["cause"] for gap in recorded.json["gaps"])


@pytest.mark.full
@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libasan.so"])
def test_it_coexists_with_an_allocator(tmp_path, allocator):
    path = subprocess.check_output(["gcc", f"-print-file-name={allocator}"], text=True).strip()
    source = f"{COUNTED}\nprint(open('/proc/self/maps').read())"
    settings = f"LD_PRELOAD={path}:$LD_PRELOAD", "ASAN_OPTIONS=detect_leaks=0"
    command = "sh", "-c", f'{" ".join(settings)} exec "$@"', "sh", python_for("debian"), "-c", source
    recorded = preloaded(tmp_path, *command)
    check_counted(recorded)
    assert allocator.split(".")[0] in recorded.stdout


OTHER_WRAPPER = """
    #define _GNU_SOURCE
    #include <dlfcn.h>
    long waits;
    int sem_post(void *semaphore) {
        waits++;
        return ((int (*)(void *))dlsym(RTLD_NEXT, "sem_post"))(semaphore);
    }
"""


@pytest.mark.parametrize("order", ["{}:$LD_PRELOAD", pytest.param("$LD_PRELOAD:{}", marks=pytest.mark.full)])
def test_another_library_that_wraps_the_same_function_still_gets_its_calls(tmp_path, order):
    built = library(tmp_path, OTHER_WRAPPER, name="other.c")
    source = f"{COUNTED}\nimport ctypes; print(ctypes.c_long.in_dll(ctypes.CDLL(None), 'waits').value)"
    command = "sh", "-c", f'LD_PRELOAD={order.format(built)} exec "$@"', "sh", python_for("debian")
    recorded = preloaded(tmp_path, *command, "-c", source)
    check_counted(recorded)
    assert int(recorded.stdout) >= 1000


@pytest.mark.parametrize("compiler", ["cc", pytest.param("musl-gcc", marks=pytest.mark.full)])
def test_it_does_nothing_in_a_program_that_is_not_python(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source = """
        #include <pthread.h>
        #include <stdio.h>
        void *show(void *path) {
            FILE *file = fopen(path, "r");
            for (int letter; (letter = getc(file)) != EOF;) putchar(letter);
            return 0;
        }
        int main(void) {
            pthread_t thread;
            show("/proc/self/status");
            return pthread_create(&thread, 0, show, "/proc/self/maps") || pthread_join(thread, 0);
        }
    """
    subprocess.run([compiler, script(tmp_path, source, "plain.c"), "-pthread"], cwd=tmp_path, check=True)
    recorded = preloaded(tmp_path, "sh", "-c", './a.out && "$0" -c ""', python_for("debian"), cwd=tmp_path)
    assert recorded.status == 0, recorded.stderr
    assert ("libgilscope" in recorded.stdout, "SYSV" in recorded.stdout) == (True, False)
    assert re.search(r"^SigCgt:\s0+$", recorded.stdout, re.M)


SANDBOX = """
    #include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>
    int enter_sandbox(void) {
        struct sock_filter rules[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 1, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_shmctl, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog program = {5, rules};
        return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
    }
"""


def test_it_stops_before_a_sandbox_could_kill_the_job_and_says_so(tmp_path):
    built = library(tmp_path, SANDBOX, name="sandbox.c")
    source = f"""
import ctypes, subprocess, sys
assert not ctypes.CDLL("{built}").enter_sandbox()
{COUNTED}
subprocess.run([sys.executable, "-c", {COUNTED!r}], check=True)
print("finished")
"""
    recorded = preloaded(tmp_path, python_for("debian"), script(tmp_path, source))
    assert (recorded.stdout, recorded.status) == ("finished\n", 0), recorded.stderr
    assert "restricted its system calls" in " ".join(recorded.stderr.split())


def test_what_it_cannot_see_is_named(tmp_path):
    text = " ".join(preloaded(tmp_path, python_for("debian"), "-c", COUNTED).stderr.split())
    assert re.search("What was watched.*The preload engine doesn't see.*who woke a thread", text)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [build("pyenv-3.11"), build("pyenv-3.13")])
@pytest.mark.parametrize("suite", ["test_threading", "test_subprocess", "test_signal"])
def test_cpythons_own_tests_give_the_same_results(tmp_path, name, suite):
    def results(file):
        cases = ElementTree.parse(file).iter("testcase")
        return sorted(
            (case.get("name"), *(each.tag for each in case if "system" not in each.tag)) for case in cases
        )

    command = python_for(name), "-m", "test", suite, "--junit-xml"
    quiet = {"cwd": tmp_path, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with running(*command, tmp_path / "plain.xml", **quiet) as plain:
        with launched(tmp_path, *command, tmp_path / "traced.xml", flags=PRELOAD, **quiet) as recorded:
            recorded.stderr = recorded.process.communicate(timeout=600 * SLOWDOWN)[1]
        assert plain.wait() == recorded.status, recorded.stderr
    assert len(results(tmp_path / "plain.xml")) > 40
    assert results(tmp_path / "traced.xml") == results(tmp_path / "plain.xml")


@pytest.mark.full
@pytest.mark.alone
def test_a_holder_that_has_no_cpu_is_no_hog(tmp_path):
    source = """
        import os, threading, time
        def work(end=time.monotonic() + 10):
            while time.monotonic() < end:
                sum(range(60_000)), os.stat("/")
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    with ExitStack() as stack:
        pinned = "taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        for _ in range(40):
            stack.enter_context(running(*pinned, "sh", "-c", "while :; do :; done"))
        recorded = preloaded(tmp_path, *pinned, python_for("debian"), script(tmp_path, source))
    assert recorded.status == 0, recorded.stderr
    assert "gil-hog" not in {each["kind"] for each in recorded.findings()}, recorded.stderr
