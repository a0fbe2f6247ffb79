"""What a dump says of threads that sleep in system calls: what they need, from whom, and since when."""

import fcntl
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from gilscope.tracefile.resources import Resource, Scope
from gilscope.tracer.process import procfs
from gilscope.tracer.snapshot.dump import dump

from tests.pythons import python_for
from tests.snapshot.stuck import PROGRAMS, View, running, settled, target_of

NOBODY, OUTSIDE = Scope.NOBODY, Scope.OUTSIDE
PIPE, UNIX, TCP = r"pipe \d+", r"Unix socket \d+", r"127\.0\.0\.1:\d+"
SLEEP = r"sleep \(pid \d+\)"
OTHER_USER = 65534

# By thread: the resource, its name, the scope, the releasers ("?" if unlikely), and whether it is inferred.
NEEDS = {
    "sleep": (Resource.TIME, "", OUTSIDE, "", False),
    "select nothing": (Resource.TIME, "", OUTSIDE, "", False),
    "pause": (Resource.SIGNAL, "", OUTSIDE, "", False),
    "sigwait": (Resource.SIGNAL, "", OUTSIDE, "", False),
    "terminal": (Resource.OTHER, "the terminal", OUTSIDE, "", False),
    "eventfd": (Resource.OTHER, "an eventfd", Scope.THREADS, "", True),
    "read": (Resource.PIPE_DATA, PIPE, NOBODY, "child", False),
    "write": (Resource.PIPE_ROOM, PIPE, NOBODY, "child", False),
    "both ends": (Resource.PIPE_DATA, PIPE, NOBODY, "child parent?", False),
    "own pipe": (Resource.PIPE_DATA, PIPE, NOBODY, "parent", False),
    "shared pipe": (Resource.PIPE_DATA, PIPE, OUTSIDE, "child parent? test", False),
    "stdin": (Resource.PIPE_DATA, PIPE + r" \(its stdin\)", OUTSIDE, "", False),
    "fifo": (Resource.PIPE_DATA, "/.*/fifo", NOBODY, "child", True),
    "lonely fifo": (Resource.SERVER, "lonely", OUTSIDE, "", False),
    "epoll": (Resource.PIPE_DATA, PIPE, NOBODY, "child", True),
    "poll listener": (Resource.CLIENT, "own", OUTSIDE, "", False),
    "poll socket": (Resource.SOCKET_DATA, UNIX, NOBODY, "child", False),
    "recv": (Resource.SOCKET_DATA, UNIX, NOBODY, "child", True),
    "send": (Resource.SOCKET_ROOM, UNIX, NOBODY, "child", True),
    "accept": (Resource.CLIENT, TCP, OUTSIDE, "", False),
    "connect": (Resource.SERVER, "the connection to busy", NOBODY, "child", True),
    "tcp": (Resource.SOCKET_DATA, f"the connection to {TCP}", NOBODY, "child", True),
    "unix": (Resource.SOCKET_DATA, "the connection to server", NOBODY, "child", True),
    "tcp unaccepted": (Resource.SOCKET_DATA, f"the connection to {TCP}", NOBODY, "child", True),
    "unix unaccepted": (Resource.SOCKET_DATA, "the connection to server", NOBODY, "child", True),
    "tcp accepted": (Resource.SOCKET_DATA, f"the connection from {TCP}", NOBODY, "parent", True),
    "unix accepted": (Resource.SOCKET_DATA, "the connection from a client of own", NOBODY, "parent", True),
    "wait4": (Resource.CHILD, SLEEP, NOBODY, "sleep", False),
    "waitid": (Resource.CHILD, SLEEP, NOBODY, "sleep", False),
    "waitid pidfd": (Resource.CHILD, SLEEP, NOBODY, "sleep", False),
    "poll pidfd": (Resource.CHILD, SLEEP, NOBODY, "sleep", False),
    "any child": (Resource.CHILD, "any child", NOBODY, "child sleep", True),
    "process group": (Resource.CHILD, "any child", NOBODY, "child sleep", True),
    "flock": (Resource.FILE_LOCK, "/.*/flock", NOBODY, "child", False),
    "inherited flock": (Resource.FILE_LOCK, "/.*/inherited", NOBODY, "child? parent", False),
    "own flock": (Resource.FILE_LOCK, "/.*/own lock", NOBODY, "parent", False),
    "outside flock": (Resource.FILE_LOCK, "/.*/outside", OUTSIDE, "test", False),
    "posix": (Resource.FILE_LOCK, "/.*/posix", NOBODY, "child", False),
    "ofd": (Resource.FILE_LOCK, "/.*/ofd", NOBODY, "child", False),
}


@contextmanager
def waiting(*prefix):
    """The pid of kernel_waits.py, once all its threads sleep. We hold a pipe and a lock that it waits on."""
    ends = os.pipe()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "outside").open("w") as lock:
        Path(folder).chmod(0o777)
        Path(lock.name).chmod(0o666)
        fcntl.flock(lock, fcntl.LOCK_EX)
        source = (PROGRAMS / "kernel_waits.py").read_text()  # another user may not see the file
        command = *prefix, python_for("debian"), "-c", source, folder, *map(str, ends)
        try:
            with running(*command, pass_fds=ends) as process:
                pid = procfs.descendants(process.pid)[0] if "--fork" in prefix else process.pid
                with target_of(pid) as target:
                    settled(target)
                yield pid
        finally:
            for end in ends:
                os.close(end)


class Dumped:
    """The last snapshots of a dump of kernel_waits.py."""

    def __init__(self, pid, recording):
        self.roles = {pid: "parent", procfs.parent(pid): "unshare", os.getpid(): "test"}
        for other in procfs.descendants(pid):
            self.roles[other] = "sleep" if procfs.process_name(other) == "sleep" else "child"
        self.snapshots = {self.roles[recording.processes[s.process].pid]: s for s in recording.snapshots}
        self.states = {recording.threads[s.thread].name: s for s in self.snapshots["parent"].threads}

    def facts(self, need):
        releasers = sorted(self.roles[each.pid] + "?" * (not each.likely) for each in need.releasers)
        return need.scope, " ".join(releasers), need.inferred

    def check(self, expected):
        for thread, (resource, name, *facts) in expected.items():
            (need,) = self.states[thread].needs
            assert (thread, need.resource, *self.facts(need)) == (thread, resource, *facts)
            assert re.fullmatch(name, need.name), (thread, need.name)


@pytest.fixture(scope="module")
def dumped():
    with waiting() as pid:
        return Dumped(pid, dump([pid]))


def test_each_wait_has_its_resource_and_its_releasers(dumped):
    dumped.check(NEEDS)


def test_only_waits_with_a_timeout_are_timed(dumped):
    timed = {name for name in dumped.states if "timed" in name} | {"MainThread", "sleep", "select nothing"}
    assert {name for name, state in dumped.states.items() if state.timed} == timed


@pytest.mark.parametrize("thread", ["poll", "timed poll", "select", "timed select"])
def test_a_poll_has_a_need_for_each_descriptor(dumped, thread):
    assert set(dumped.states[thread].needs) == {*dumped.states["read"].needs, *dumped.states["stdin"].needs}


def test_a_poll_that_only_the_job_can_end_is_followed_whole(dumped):
    assert [need.scope for need in dumped.states["poll many"].needs] == [NOBODY] * 100


def test_only_connections_that_came_through_a_listener_are_accepted(dumped):
    accepted = {name for name, state in dumped.states.items() if any(need.accepted for need in state.needs)}
    assert accepted == {"tcp accepted", "unix accepted"}


def test_a_snapshot_says_who_was_forked_and_which_signals_are_caught(dumped):
    assert {role: each.forked for role, each in dumped.snapshots.items()} == {
        "parent": False,
        "child": True,
        "sleep": False,
    }
    catchers = [
        role for role, each in dumped.snapshots.items() if each.caught_signals >> signal.SIGUSR1 - 1 & 1
    ]
    assert catchers == ["parent"]


def test_a_program_that_is_not_python_has_needs_too(dumped):
    (state,) = dumped.snapshots["sleep"].threads
    assert (state.timed, [need.resource for need in state.needs]) == (True, [Resource.TIME])


@pytest.mark.live
def test_other_pid_and_network_namespaces_change_nothing():
    with_loopback = (
        "import fcntl, os, socket, struct, sys; SIOCSIFFLAGS, IFF_UP = 0x8914, 1\n"
        "fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', IFF_UP))\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    with waiting("unshare", "--pid", "--net", "--fork", sys.executable, "-c", with_loopback) as pid:
        shared = {"shared pipe": (Resource.PIPE_DATA, PIPE, OUTSIDE, "child parent? test unshare", False)}
        Dumped(pid, dump([pid])).check(NEEDS | shared)


@pytest.mark.live
def test_without_root_only_what_another_user_may_hold_is_in_doubt():
    program = (
        "import os, pickle, sys; from gilscope.tracer.snapshot.dump import dump; pid = int(sys.argv[1])\n"
        "dump([pid])  # imports all that it needs, from where the other user may not read\n"
        f"os.setgid({OTHER_USER}); os.setuid({OTHER_USER}); pickle.dump(dump([pid]), sys.stdout.buffer)"
    )
    with waiting("setpriv", f"--reuid={OTHER_USER}", f"--regid={OTHER_USER}", "--clear-groups") as pid:
        recording = pickle.loads(subprocess.check_output([sys.executable, "-c", program, str(pid)]))
        doubted = {"shared pipe": (Resource.PIPE_DATA, PIPE, NOBODY, "child parent?", True)}
        Dumped(pid, recording).check(NEEDS | doubted)


def test_one_snapshot_says_how_long_a_thread_has_slept_and_never_says_more():
    allowed, before = os.sched_getaffinity(0), time.monotonic_ns()
    with running("sh", "-c", "echo ready; read line") as shell, target_of(shell.pid) as target:
        settled(target)
        asleep = time.monotonic_ns()
        time.sleep(0.6)
        target.last_seen.clear()
        view = View(target)
    (state,) = view.states.values()
    assert (view.snapshot.time - asleep) / 2 < state.asleep_ns < view.snapshot.time - before
    assert os.sched_getaffinity(0) == allowed


def test_a_stopped_thread_waits_for_something_outside():
    program = "import os; print('ready', flush=True); os.read(os.pipe()[0], 1)"
    with running(sys.executable, "-c", program) as process, target_of(process.pid) as target:
        assert [need.scope for need in settled(target).snapshot.threads[0].needs] == [NOBODY]
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        assert [need.scope for need in settled(target).snapshot.threads[0].needs] == [OUTSIDE]


def test_a_holder_that_starts_outside_the_job_after_the_host_was_searched_is_found():
    reading, writing = os.pipe()
    program = f"import os; print('ready', flush=True); os.read({reading}, 1)"
    with (
        running(sys.executable, "-c", program, pass_fds=(reading, writing)) as job,
        target_of(job.pid) as target,
    ):
        os.close(reading)
        os.close(writing)
        assert [need.scope for need in settled(target).snapshot.threads[0].needs] == [NOBODY]
        with running("sh", "-c", f"exec 3>/proc/{job.pid}/fd/{writing}; echo ready; read line") as outsider:
            time.sleep(1)
            (need,) = settled(target).snapshot.threads[0].needs
    assert (need.scope, {each.pid for each in need.releasers}) == (OUTSIDE, {job.pid, outsider.pid})


def test_a_peer_or_a_process_outside_the_job_makes_the_wait_depend_on_the_outside(tmp_path):
    program = (
        "import os, select, socket, sys\n"
        "tcp, unix = socket.create_connection(('127.0.0.1', sys.argv[1])), socket.socket(socket.AF_UNIX)\n"
        "unix.connect('server'); starter = os.pidfd_open(os.getppid())\n"
        "print('ready', flush=True); select.select([tcp, unix, starter], [], [])"
    )
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(tmp_path / "server"))
        unix.listen()
        port = tcp.getsockname()[1]
        command = sys.executable, "-c", program, str(port)
        with running(*command, cwd=tmp_path) as job, target_of(job.pid) as target:
            needs = settled(target).snapshot.threads[0].needs
    assert [(need.resource, need.scope) for need in needs] == [
        (Resource.SOCKET_DATA, OUTSIDE),
        (Resource.SOCKET_DATA, OUTSIDE),
        (Resource.CHILD, OUTSIDE),
    ]
    assert needs[0].name == f"the connection to 127.0.0.1:{port}"


def test_a_sleep_on_a_cpu_that_we_are_kept_off_is_timed_from_when_we_first_saw_it():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    command = "taskset", "-c", str(min(allowed)), "sh", "-c", "echo ready; read line"
    with running(*command) as shell, target_of(shell.pid) as target:
        os.sched_setaffinity(0, {max(allowed)})
        try:
            time.sleep(0.3)
            started = time.monotonic_ns()
            first = settled(target).snapshot
            second = View(target).snapshot
        finally:
            os.sched_setaffinity(0, allowed)
    assert second.time - first.time <= second.threads[0].asleep_ns <= second.time - started
