"""Whatever happens to the recorder, and whatever the target does meanwhile, the target is not harmed."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from gilscope.tracer.process import procfs

from tests.live.harness import (
    GILSCOPE,
    PROGRAMS,
    TIMEOUT_S,
    Recorded,
    attached,
    library,
    new_path,
    read_until,
    record,
    running,
    script,
    tell,
    wait_until,
)
from tests.pythons import python_for

pytestmark = pytest.mark.live

STEADY = PROGRAMS / "steady.py"
MANY = [pytest.mark.full, pytest.mark.timeout(1800)]


@contextmanager
def steady(*before):
    with running(python_for("debian"), *before, STEADY) as target:
        target.stdout.readline()
        yield target
        tell(target)
        assert (target.stdout.read(), target.wait()) == ("right\n", 7)


def patched(pid):
    """The files whose code in the process differs from that on disk, as it does under a breakpoint."""
    files = set()
    with Path(f"/proc/{pid}/mem").open("rb", 0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, mode, offset, _, inode, *path = line.split()
            if "x" in mode and inode != "0":
                start, end = (int(number, 16) for number in span.split("-"))
                with Path(path[0]).open("rb") as file:
                    code = os.pread(file.fileno(), end - start, int(offset, 16))
                if os.pread(memory.fileno(), len(code), start) != code:
                    files.add(path[0])
    return files


def is_stopped(pid):
    return any((task := procfs.task(pid, tid)) and task.state in "Tt" for tid in procfs.thread_ids(pid))


def has_bpf(pid):
    """So it is past its imports, and about to touch the target."""
    try:
        return any("bpf" in str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


def recorder(folder, *arguments, **options):
    return running(GILSCOPE, "record", "-o", new_path(folder), *arguments, stderr=subprocess.PIPE, **options)


@pytest.mark.core
@pytest.mark.parametrize("rounds", [3, pytest.param(100, marks=MANY)])
def test_attaching_and_being_killed_at_any_moment_leaves_no_mark(tmp_path, rounds):
    chance = random.Random(rounds)
    with steady() as target:
        for turn in range(rounds):
            limit = chance.choice([0, 10])
            with recorder(tmp_path, "-p", target.pid, "--max-overhead", limit) as process:
                if turn % 3 == 0:  # somewhere between loading and attaching
                    wait_until(lambda: has_bpf(process.pid))
                    time.sleep(chance.uniform(0, 0.6))
                else:
                    read_until(process.stderr, "recording")
                    assert patched(target.pid)
                    if turn % 3 == 2:  # somewhere in detaching
                        process.send_signal(signal.SIGINT)
                    time.sleep(chance.uniform(0, 0.3))
                assert not is_stopped(target.pid)
                process.kill()
                process.wait()  # or `running` would kill its helper too, in the middle of its work
            wait_until(lambda: not patched(target.pid))
            assert not is_stopped(target.pid)


@pytest.mark.core
def test_a_kill_while_probes_come_and_go_leaves_no_breakpoint(tmp_path):
    """The kernel gives up on a uprobe's removal once the process that asked for it has SIGKILL pending."""
    source = """
        import os, sys
        from gilscope.tracer.process.glibc import find_glibc
        from gilscope.tracer.sources.ebpf.kernel import Kernel
        from gilscope.tracer.sources.ebpf.uprobes import UprobeHelper, Uprobes
        from gilscope.tracer.process.live_space import LiveAddressSpace
        from gilscope.tracer.cpython.interpreter import find_interpreter
        from gilscope.tracer.sources.ebpf.sites.plan import libc_probes
        from gilscope.tracefile.levels import Level

        space = LiveAddressSpace(pid := int(sys.argv[1]))
        space.refresh()
        libc = find_glibc(space).modules[0].binary
        plan = {libc: libc_probes(libc, find_interpreter(space), Level.LOCKS)}
        uprobes = Uprobes(Kernel("builtin"), UprobeHelper())
        print(flush=True)
        while True:
            uprobes.detach(uprobes.attach(plan, pid, 1))
    """
    chance = random.Random(0)
    with steady() as target:
        for _ in range(3):
            with running(sys.executable, script(tmp_path, source), target.pid) as process:
                process.stdout.readline()
                wait_until(lambda: patched(target.pid))
                time.sleep(chance.uniform(0, 0.1))
                process.kill()
                assert process.wait() == -signal.SIGKILL
            wait_until(lambda: not patched(target.pid))


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=MANY)])
def test_a_launched_command_runs_on_if_the_recorder_is_killed_while_it_holds_it(tmp_path, rounds):
    chance = random.Random(rounds)
    shell = 'echo begun; /bin/true; env "$0" "$1"; echo $?'
    for _ in range(rounds):
        with recorder(tmp_path, "--", "sh", "-c", shell, python_for("debian"), STEADY) as process:
            assert os.read(process.stdout.fileno(), 6) == b"begun\n"
            wait_until(lambda: any(map(is_stopped, procfs.descendants(process.pid))))
            time.sleep(chance.uniform(0, 0.3))
            process.kill()
            pid = int(process.stdout.readline())
            wait_until(lambda pid=pid: not patched(pid))
            tell(process)
            assert process.stdout.read() == "right\n7\n"


def test_a_command_that_has_not_started_never_does_if_the_recorder_is_killed(tmp_path):
    with recorder(tmp_path, "--", "echo", "ran") as process:
        child = wait_until(lambda: procfs.descendants(process.pid))[0]
        process.kill()
        assert process.stdout.read() == ""
        wait_until(lambda: not procfs.is_running(child))


@pytest.mark.core
def test_two_recorders_on_a_process_under_seccomp_both_count_exactly(tmp_path):
    source = """
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        #define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), \\
                            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        int confine(void) {
            struct sock_filter code[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                ALLOW(read) ALLOW(write) ALLOW(futex) ALLOW(brk) ALLOW(mmap) ALLOW(munmap) ALLOW(exit_group)
                BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)};
            struct sock_fprog filter = {sizeof code / sizeof *code, code};
            return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter);
        }
    """
    program = """
        import ctypes, os, sys
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        lock, unlock = libc.pthread_mutex_lock, libc.pthread_mutex_unlock  # dlsym takes a lock too
        assert ctypes.CDLL(sys.argv[1]).confine() == 0
        os.write(1, b"\\n")
        while os.read(0, 1):
            for _ in range(1009):
                lock(mutex)
                unlock(mutex)
            os.write(1, b"\\n")
        os._exit(7)
    """
    confiner = library(tmp_path, source, name="confine.c")
    with running(python_for("debian"), script(tmp_path, program), confiner) as target:

        def take_locks():
            tell(target)
            assert target.stdout.readline() == "\n"

        target.stdout.readline()
        with attached(tmp_path, target.pid, "--max-overhead", 0) as first:
            with attached(tmp_path, target.pid, "--max-overhead", 0) as second:
                take_locks()
            take_locks()
        take_locks()
        assert not patched(target.pid)
        target.stdin.close()
        assert target.wait() == 7
    for recorded, count in ((first, 2018), (second, 1009)):
        assert [lock["acquisitions"] for lock in recorded.json["locks"] if lock["kind"] != "gil"] == [count]


ENDS = {
    "exit": ("sys.exit(7)", 7),
    "exec": ("os.execv(sys.executable, [sys.executable, '-c', 'raise SystemExit(7)'])", 7),
    "crash": ("os.kill(os.getpid(), 11)", -11),
}


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=MANY)])
@pytest.mark.parametrize("end", ENDS)
def test_a_target_that_ends_during_the_attach_gives_a_clean_end(tmp_path, end, rounds):
    source, status = ENDS[end]
    for turn in range(rounds):
        with running(
            python_for("debian"), "-c", f"import os, sys; print(flush=True); input(); {source}"
        ) as t:
            t.stdout.readline()
            path = new_path(tmp_path)
            with recorder(tmp_path, "-p", t.pid) as process:
                wait_until(path.exists)  # it is made just before the process is first read
                time.sleep(0.02 * turn)
                tell(t)
                assert t.wait() == status
                stderr = process.communicate(timeout=TIMEOUT_S)[1]
        assert "Traceback" not in stderr, stderr
        if process.returncode:
            assert (process.returncode, path.exists()) == (2, False)
            assert "ended before it could be traced" in stderr
        else:
            assert Recorded(path).json["complete"]


def test_a_stranger_that_gets_a_freed_pid_is_neither_traced_nor_signalled(tmp_path):
    command = """
        import subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", ""])
        child.wait()
        print(child.pid, flush=True)
        input()
    """
    driver = """
        import os, signal, subprocess, sys, time
        from gilscope.tracer.process import procfs
        gilscope, python, command, steady = sys.argv[1:]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        recorder = subprocess.Popen([gilscope, "record", "--", python, command], **pipes)
        pid = int(recorder.stdout.readline())
        # So it learns of the exit late. Its helpers stop too: one starts threads, which take pids.
        family = [recorder.pid, *procfs.descendants(recorder.pid)]
        for member in family:
            os.kill(member, signal.SIGSTOP)
            while {s.state for t in procfs.thread_ids(member) if (s := procfs.task(member, t))} - {"T", "Z"}:
                time.sleep(0.01)  # a signal takes effect only later
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(pid - 1))
        stranger = subprocess.Popen([python, steady], **pipes)
        assert int(stranger.stdout.readline()) == pid
        for member in family:
            os.kill(member, signal.SIGCONT)
        recorder.terminate()
        print(recorder.wait(), stranger.communicate("")[0].strip(), stranger.returncode)
    """
    scripts = script(tmp_path, driver, "driver.py"), GILSCOPE, python_for("debian"), script(tmp_path, command)
    unshare = "unshare", "--pid", "--kill-child", "--mount-proc", sys.executable
    with running(*unshare, *scripts, STEADY, cwd=tmp_path) as process:
        assert process.communicate(timeout=TIMEOUT_S)[0] == "143 right 7\n"
    report = Recorded(tmp_path / "run.gilscope").json
    assert not [thread for thread in report["threads"] if thread["name"].startswith("worker")]


def test_a_shell_gets_its_signals_and_may_fork_a_lot(tmp_path):
    shell = """
        trap 'echo caught' USR1
        kill -USR1 $$
        for n in $(seq 100); do /bin/true & done; wait
        sh -c 'kill -STOP $$; echo continued' &
        until grep -q 'State:.[Tt]' /proc/$!/status && grep -q 'STOP' /proc/$!/cmdline; do :; done
        while kill -CONT $! 2>/dev/null && ! grep -qs State:.Z /proc/$!/status; do :; done; wait
        "$0" -c 'import os; print(os.environ.get("OPENBLAS_NUM_THREADS"), os.listdir("/proc/self/fd"))'
        grep -E 'Sig(Blk|Ign)' /proc/self/status; ulimit -n
        exit 3
    """
    command = "sh", "-c", shell, python_for("debian")
    with running(*command) as plain:
        expected = plain.communicate(timeout=TIMEOUT_S)[0]
    assert expected.startswith("caught\ncontinued\n")
    recorded = record(tmp_path, *command)
    assert (recorded.status, recorded.stdout) == (3, expected)


def test_on_a_terminal_the_command_reads_it_and_obeys_ctrl_z_fg_and_ctrl_c(tmp_path):
    source = """
        import os, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("pid", os.getpid(), "asks")
        try:
            while True:
                print(input().upper())
        except KeyboardInterrupt:
            print("interrupted")
    """
    ours, theirs = os.openpty()
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = {**os.environ, "PS1": "prompt>", "HISTFILE": ""}
    bash = "setsid", "--ctty", "bash", "--norc", "--noediting"
    with running(*bash, **terminal, cwd=tmp_path, env=environment), os.fdopen(ours) as screen:
        os.close(theirs)

        def type_in(keys, answer):
            os.write(ours, keys.encode())
            return read_until(screen, answer)

        command = f"sh -c 'trap : INT TERM; {python_for('debian')} {script(tmp_path, source)}; exit 9'"
        pid = int(type_in(f"{GILSCOPE} record -- {command}\n", "asks").partition("pid ")[2].split()[0])
        type_in("one\n", "ONE")
        type_in("\x1a", "Stopped")
        wait_until(lambda: is_stopped(pid))
        os.write(ours, b"fg\n")
        wait_until(lambda: not is_stopped(pid))
        type_in("two\n", "TWO")
        wait_until(lambda: procfs.task(pid, pid).state == "S")  # input() misses a signal just before its read
        assert "interrupted" in type_in("\x03", "The trace is in")
        assert "status 9 told" in type_in("echo status $? t''old\n", " told")
    assert Recorded(tmp_path / "run.gilscope").json["complete"]


def test_a_command_that_is_slow_to_exit_keeps_its_own_status(tmp_path):
    """The kernel tells of an exit before it has freed the memory."""
    source = "import os; memory = b'x' * (1 << 29); os._exit(3)"
    assert record(tmp_path, python_for("debian"), "-c", source, flags=("--level", "waits")).status == 3


def test_the_api_records_from_two_threads_at_once_and_leaves_its_caller_as_it_was(tmp_path):
    source = """
        import json, os, resource, subprocess, sys
        from concurrent.futures import ThreadPoolExecutor
        import gilscope

        def record(status):
            trace = gilscope.record([sys.argv[1], "-c", f"raise SystemExit({status})"])
            return [process["exit"] for process in trace.to_dict()["processes"] if process["python"]]

        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 2000))
        own = subprocess.Popen(["sh", "-c", "exit 9"])
        gilscope.load
        with ThreadPoolExecutor(2) as pool:
            exits = list(pool.map(record, (3, 4, 5)))
        links = [os.path.realpath(fd.path) for fd in os.scandir("/proc/self/fd")]
        left = [link for link in links if "anon_inode" in link]
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        print(json.dumps([exits, own.wait(), left, limit, sys.getswitchinterval()]))
    """
    with running(sys.executable, script(tmp_path, source), python_for("debian")) as process:
        output = process.communicate(timeout=TIMEOUT_S)[0]
    assert json.loads(output) == [[[3], [4], [5]], 9, [], 1000, 0.005]
