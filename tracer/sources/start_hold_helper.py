"""Runs as a helper process that holds each new Python of a launched job, until the recorder has probed it.

The kernel tells it of every exec in the job. Only if the new program is Python does it seize the process with
ptrace, lead it to the end of its loader, and keep it there. So no other program is ever under ptrace.

That is a race against the interpreter's start, which takes a millisecond or two. A process of its own doesn't
wait for the recorder's GIL, and can let go when the recorder is stopped. If it dies, the kernel lets go.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from ..binary.python_programs import is_python_program
from .ebpf.ring import BpfRing

MESSAGE = struct.Struct("=ii")  # a Word, and its number


class Word(IntEnum):
    """What the recorder and this helper say to each other. The number is a pid, unless it says otherwise."""

    # From the recorder, on the socket. The first two are answered with DONE.
    SEIZE = 1  # this process is about to exec a Python
    WATCH = 2  # the ring of execs comes with it, and the number is its size
    RELEASE = 3
    # From the helper, on its standard output.
    DONE = 4  # the number is an errno, or 0
    LOADING = 5
    LOADED = 6  # it waits for RELEASE
    LET_GO = 7  # without a RELEASE, or it was never held


_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
_LIBC.ptrace.restype = ctypes.c_long

_CONT, _DETACH, _SYSCALL, _SEIZE, _INTERRUPT, _GET_SYSCALL_INFO = 7, 17, 24, 0x4206, 0x4207, 0x420E
_OPTIONS = 0x11  # TRACESYSGOOD, so that no stop can turn into a SIGTRAP if we die; and TRACEEXEC
_EVENT_EXEC, _EVENT_STOP = 4, 128
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_AT_BASE = 7
_LONGEST_HOLD_S = 30.0  # bpf/preload/recorder.h repeats this
_CHECK_EVERY_S = 0.05


@dataclass
class _Tracee:
    has_execed: bool
    loader: range | None = None  # the loader's code
    loaded_at: float | None = None


class _Holder:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._recorder = channel, os.getppid()
        self._tracees: dict[int, _Tracee] = {}
        self._execs: BpfRing | None = None
        self._stops, notify = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(notify)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._poll = select.epoll()
        for fd in (channel.fileno(), self._stops):
            self._poll.register(fd, select.EPOLLIN)

    def run(self) -> None:
        while True:
            ready = dict(self._poll.poll(_CHECK_EVERY_S if self._tracees else None))
            for record in self._execs.drain() if self._execs else ():
                self._catch(record.cast("I")[0])
            if self._stops in ready:
                os.read(self._stops, 4096)
                self._serve_stops()
            if self._channel.fileno() in ready and not self._obey():
                return
            self._let_go_of_the_forgotten()

    def _obey(self) -> bool:
        """Does what the recorder says next. Returns False once it has no more to say."""
        message, fds, _, _ = socket.recv_fds(self._channel, MESSAGE.size, 1)
        if not message:
            return False
        word, number = MESSAGE.unpack(message)
        if word == Word.SEIZE:
            _say(Word.DONE, self._seize(number, has_execed=False))
        elif word == Word.WATCH:
            self._execs = BpfRing(fds[0], number)
            # By its edge, or we would spin on an unfinished record, and keep its writer from the CPU.
            self._poll.register(fds[0], select.EPOLLIN | select.EPOLLET)
            with suppress(OSError):  # which takes a privilege. With it, no busy process can delay us.
                os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
            _say(Word.DONE, 0)
        elif (tracee := self._tracees.get(number)) and tracee.loaded_at:
            self._detach(number)
        return True

    def _seize(self, pid: int, *, has_execed: bool) -> int:
        if _LIBC.ptrace(_SEIZE, pid, None, _OPTIONS):
            return ctypes.get_errno()
        self._tracees[pid] = _Tracee(has_execed)
        if has_execed:
            _LIBC.ptrace(_INTERRUPT, pid, None, None)
        _say(Word.LOADING, pid)
        return 0

    def _catch(self, pid: int) -> None:
        if pid in self._tracees or not _runs_python(pid) or self._is_child_of_python(pid):
            return
        if _is_stopped(self._recorder) or self._seize(pid, has_execed=True):
            _say(Word.LET_GO, pid)

    def _is_child_of_python(self, pid: int) -> bool:
        while (fields := _stat(pid)) and (pid := int(fields[1])) not in (0, 1, self._recorder):
            if _runs_python(pid):
                return True
        return False

    def _serve_stops(self) -> None:
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = waited
                if os.WIFSTOPPED(status):
                    self._resume(pid, os.WSTOPSIG(status), status >> 16)
                elif self._tracees.pop(pid, None):
                    _say(Word.LET_GO, pid)

    def _resume(self, pid: int, stop: int, event: int) -> None:
        tracee = self._tracees[pid]
        if event == _EVENT_EXEC:
            tracee.has_execed, tracee.loader = True, None
        is_job_control = event == _EVENT_STOP and (stop != signal.SIGTRAP or not tracee.has_execed)
        if not event and stop != _SYSCALL_STOP:  # a signal, which it gets as it would have
            _LIBC.ptrace(_SYSCALL if tracee.has_execed else _CONT, pid, None, stop)
        elif is_job_control or (tracee.loader is None and not _runs_python(pid)):  # it may have execed again
            self._let_go(pid)
        else:
            # The first stop outside the loader comes before main, with every library mapped.
            tracee.loader = tracee.loader or _loader_code(pid)
            if event == _EVENT_EXEC or _program_counter(pid) in tracee.loader:
                _LIBC.ptrace(_SYSCALL, pid, None, None)
            else:
                tracee.loaded_at = time.monotonic()
                _say(Word.LOADED, pid)

    def _let_go_of_the_forgotten(self) -> None:
        waiting = {pid: tracee.loaded_at for pid, tracee in self._tracees.items() if tracee.loaded_at}
        is_absent = bool(waiting) and _is_stopped(self._recorder)
        for pid, since in waiting.items():
            if is_absent or time.monotonic() - since > _LONGEST_HOLD_S:
                self._let_go(pid)

    def _let_go(self, pid: int) -> None:
        _say(Word.LET_GO, pid)  # first, so that the recorder never takes a running program for a held one
        self._detach(pid)

    def _detach(self, pid: int) -> None:
        del self._tracees[pid]
        _LIBC.ptrace(_DETACH, pid, None, None)


def _say(word: Word, number: int) -> None:
    """Raises if the recorder has left thousands of words unread. We then end, which lets go of all."""
    os.write(1, MESSAGE.pack(word, number))


def _stat(pid: int) -> list[bytes]:
    """Returns the state, the parent and so on. Importing procfs.py would delay the start of every command."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def _is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] in ([b"T"], [b"t"])


def _runs_python(pid: int) -> bool:
    return is_python_program(f"/proc/{pid}/exe")


def _program_counter(pid: int) -> int:
    info = ctypes.create_string_buffer(16)
    _LIBC.ptrace(_GET_SYSCALL_INFO, pid, len(info), info)
    return int.from_bytes(info.raw[8:], "little")


def _loader_code(pid: int) -> range:
    """Returns where the loader is mapped: nowhere in a static program, or in musl, where it is libc too."""
    with suppress(OSError, KeyError, struct.error):
        base = dict(struct.iter_unpack("QQ", Path(f"/proc/{pid}/auxv").read_bytes()))[_AT_BASE]
        rows = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines()]
        paths = {tuple(int(end, 16) for end in row[0].split(b"-")): row[5] for row in rows if row[5:]}
        path = {start: path for (start, _), path in paths.items()}[base]
        if not path.rpartition(b"/")[2].startswith((b"ld-musl", b"libc.")):  # as Alpine and Debian call it
            return range(base, max(end for (_, end), other in paths.items() if other == path))
    return range(0)


def serve(fd: int) -> None:
    """Serves a start_hold.StartHold, until the recorder closes its end."""
    os.set_blocking(1, False)
    _Holder(socket.socket(fileno=fd)).run()
