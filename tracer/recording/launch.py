"""Starts a command, and holds each of its programs at the start until we know whether it is Python.

ptrace is used only that far: an interpreter is let go before its first instruction of Python, and its
children are never held. If we die, the kernel lets go of them all, and they run on.
"""

from __future__ import annotations

import ctypes
import json
import os
import pwd
import queue
import signal
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.errors import HostError, TargetError
from ...base.sudo import invoking_user
from ..options import Options
from ..process import capabilities, procfs

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
_LIBC.ptrace.restype = ctypes.c_long

_CONT, _DETACH, _SYSCALL, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 17, 24, 0x4206, 0x4208, 0x420E
# TRACESYSGOOD, so that no stop can turn into a SIGTRAP if we die; and TRACEFORK, VFORK, CLONE and EXEC.
_PTRACE_OPTIONS = 0x1F
_EVENT_EXEC, _EVENT_STOP = 4, 128
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_STOPS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_OWN_TRACEES = 0x40000000 | 0x20000000  # __WALL | __WNOTHREAD
_AT_BASE = 7
_PIPE_BYTES = 65536
# Two launches at once could each inherit the other's pipes, and then wait for each other to close them.
_FORKING = threading.Lock()


def _check_privileges() -> None:
    if invoking_user() and (missing := capabilities.missing("CAP_SETUID", "CAP_SETGID", "CAP_KILL")):
        raise HostError(
            f"gilscope lacks {missing}, to run and end the command as the user who called sudo.",
            "Start the command yourself, and attach with -p.",
        )


class Launch:
    """A forked child that becomes the command once `start` is called."""

    def __init__(self, options: Options) -> None:
        _check_privileges()
        self.failure: BaseException | None = None  # of our thread; the kernel then lets go of them all
        self.loading: set[int] = set()  # pids that we still hold
        self.loaded: queue.SimpleQueue[int] = queue.SimpleQueue()  # each waits for an `answer`
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when `loaded` has grown
        self._command = options.command
        self._answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._status: int | None = None
        self._pythons: set[int] = set()
        self._closed = False
        self._thread: threading.Thread | None = None
        self._started = False
        user = _User(os.environ if options.environment is None else options.environment)
        self.environment = user.environment
        with _FORKING:
            self._fork(user, options.ignored_signals)

    def _fork(self, user: _User, ignored_signals: Sequence[int]) -> None:
        wait, self._go = os.pipe()
        self._failure, report = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._go)
                # Python ignores the first two, which exec would pass on. Our handlers would swallow a signal.
                handled = [n for n in signal.valid_signals() if callable(signal.getsignal(n))]
                for number in (signal.SIGPIPE, signal.SIGXFSZ, *handled, *ignored_signals):
                    signal.signal(number, signal.SIG_IGN if number in ignored_signals else signal.SIG_DFL)
                if more_variables := os.read(wait, _PIPE_BYTES):
                    user.execute(self._command, json.loads(more_variables))
            except OSError as error:
                os.write(report, struct.pack("i", error.errno))
            finally:
                os._exit(127)
        os.close(wait)
        os.close(report)

    def start(self, variables: Mapping[str, str], *, needs_hold: bool) -> None:
        """Runs the command, with more variables. Unless it `needs_hold`, it runs even if ptrace is denied."""
        seized: queue.SimpleQueue[int] = queue.SimpleQueue()
        self.loading.add(self.pid)
        self._thread = threading.Thread(target=self._trace, args=(seized,), name="launch", daemon=True)
        self._thread.start()
        if error := seized.get():
            if not procfs.is_running(self.pid):
                raise TargetError(f"{self._command[0]} was killed before it could start.", "Run it again.")
            if needs_hold:
                raise HostError(
                    f"gilscope may not hold the command at its start: {os.strerror(error)}.",
                    "It needs CAP_SYS_PTRACE for that. Or start the command yourself, and attach with -p.",
                )
            self.loading.clear()
        self._started = True
        with suppress(BrokenPipeError):  # it has been killed
            os.write(self._go, json.dumps(variables).encode())
        if failure := os.read(self._failure, 4):
            raise TargetError(
                f"Can't run {self._command[0]}: {os.strerror(struct.unpack('i', failure)[0])}.",
                'Check the name. sudo resets PATH: give the full path, or use sudo env "PATH=$PATH" ...',
            )

    def answer(self, is_python: bool) -> None:
        """Lets the oldest program in `loaded` run on. Unless it is Python, its next exec holds it again."""
        self._answers.put(is_python)

    def let_go(self, pids: set[int]) -> None:
        """Lets go of programs that loaded Python after their start, each thread at its next stop."""
        self._pythons = pids

    def abandon(self) -> None:
        """Lets go of every program at its next stop."""
        self._closed = True
        self._answers.put(True)

    def close(self, *, wait: bool) -> int | None:
        """Returns the command's exit code, or minus its signal. One that never started is killed."""
        self.abandon()
        if not self._started and procfs.parent(self.pid) == os.getpid():
            os.kill(self.pid, signal.SIGKILL)  # a fork of our caller's may hold the pipe open
        os.close(self._go)
        os.close(self._failure)
        if self._thread:
            self._thread.join(0.2)  # it stays on for any tracee that outlived a SIGKILL
        try:
            while self._status is None and (wait or not self._started):
                status = os.waitpid(self.pid, 0)[1]
                self._status = None if os.WIFSTOPPED(status) else status
        except ChildProcessError:  # the thread was quicker
            if self._thread:
                self._thread.join(0.2)
        if not (self._thread and self._thread.is_alive()):
            os.close(self.fd)
        return None if self._status is None else os.waitstatus_to_exitcode(self._status)

    def peek_exit_code(self) -> int | None:
        """Returns what `close` will, or None while the command runs."""
        unreaped = procfs.zombie_exit(self.pid)
        return unreaped if self._status is None else os.waitstatus_to_exitcode(self._status)

    # A tracee belongs to the thread that seized it, so all that follows runs in one.

    def _trace(self, seized: queue.SimpleQueue[int]) -> None:
        failed = _LIBC.ptrace(_SEIZE, self.pid, None, _PTRACE_OPTIONS)
        seized.put(ctypes.get_errno() if failed else 0)
        if failed:
            return
        try:
            self._serve_stops()
        except BaseException as error:
            self.failure = error
            self.loading.clear()

    def _serve_stops(self) -> None:
        loaders: dict[int, range | None] = {}  # the loader's code, for those that are still in it
        with suppress(ChildProcessError):
            while True:
                tid, status = os.waitpid(-1, _OWN_TRACEES)
                if os.WIFSTOPPED(status):
                    request, pass_on = self._resumption(tid, status, loaders)
                    _LIBC.ptrace(request, tid, None, pass_on)
                    continue
                loaders.pop(tid, None)
                self.loading.discard(tid)
                if tid == self.pid:
                    self._status = status

    def _resumption(self, tid: int, status: int, loaders: dict[int, range | None]) -> tuple[int, int]:
        stop, event = os.WSTOPSIG(status), status >> 16
        pass_on = 0 if event or stop == _SYSCALL_STOP else stop
        if self._closed or (self._pythons and (t := procfs.task(tid, tid)) and t.pid in self._pythons):
            return _DETACH, pass_on
        if event == _EVENT_STOP and stop in _STOPS:
            return _LISTEN, 0
        if event == _EVENT_EXEC:
            self.loading.add(tid)
            loaders[tid] = None
        elif stop == _SYSCALL_STOP and tid in loaders:
            # The first system call from outside the loader comes before main, with every library mapped.
            pc = _program_counter(tid)
            loader = loaders[tid] = loaders[tid] or _loader_code(tid, pc)
            if pc not in loader:
                del loaders[tid]
                return _DETACH if self._is_python(tid) else _CONT, 0
        return _SYSCALL if tid in loaders else _CONT, pass_on

    def _is_python(self, pid: int) -> bool:
        self.loaded.put(pid)
        os.eventfd_write(self.fd, 1)
        is_python = self._answers.get()
        self.loading.discard(pid)
        return is_python


def _program_counter(tid: int) -> int:
    info = ctypes.create_string_buffer(16)
    _LIBC.ptrace(_GET_SYSCALL_INFO, tid, len(info), info)
    return int.from_bytes(info.raw[8:], "little")


def _loader_code(pid: int, entry: int) -> range:
    """Returns where the loader's code is: nowhere in a static program, or in musl, where it is libc too."""
    with suppress(OSError, struct.error):
        if dict(struct.iter_unpack("QQ", Path(f"/proc/{pid}/auxv").read_bytes())).get(_AT_BASE):
            for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                mapping = range(*(int(end, 16) for end in line.split()[0].split(b"-")))
                if entry in mapping:
                    name = line.rpartition(b"/")[2]  # Alpine's is ld-musl-*.so.1, and Debian's libc.so
                    return range(0) if name.startswith((b"ld-musl", b"libc.")) else mapping
    return range(0)


class _User:
    """The user whom the command runs as, which under sudo is the caller.

    The user is looked up in advance, since that is unsafe after a fork.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._ids = invoking_user()
        self._groups: list[int] = []
        self.environment = dict(environment)
        if self._ids:
            with suppress(KeyError):
                entry = pwd.getpwuid(self._ids[0])
                self._groups = os.getgrouplist(entry.pw_name, self._ids[1])
                self.environment |= {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}

    def execute(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        if self._ids:
            os.setgroups(self._groups)
            os.setgid(self._ids[1])
            os.setuid(self._ids[0])
        os.execvpe(command[0], list(command), {**self.environment, **variables})
