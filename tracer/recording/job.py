"""Passes signals on to a launched command, and ends it with all that it started.

The *job* is the command's own process, its *root*, with every descendant, orphans included. A signal for
gilscope is meant for the root. Often the root has it already: a terminal, `timeout`, Slurm and systemd signal
many processes at once. The source notes when each process was last sent each signal, so none gets one twice.
"""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ...tracefile.records import KillReason
from ..binary.cpu import CPU
from ..process import procfs
from ..sources.source import Source

# A sender that signals one process after another gets this long to reach the job, before we pass it on.
SAME_SIGNAL_NS = 100_000_000
_NOTICE_DELAY_NS = 1_000_000_000  # how much later than the job we may have noticed the same signal
_WRAPPER_DELAY_NS = 1_000_000_000  # for a wrapper, such as a shell script, to pass a signal on by itself
_DEADLOCKED_DELAY_NS = 400_000_000  # for native handlers, such as faulthandler's, which need no GIL
_KILL_TIMEOUT_NS = 5_000_000_000  # for a process that even SIGKILL doesn't end
_PIDFD_SEND_SIGNAL = 424  # the system call's number on every CPU
_LIBC = ctypes.CDLL(None, use_errno=True)
_WAITS_FOR_CHILD = ("wait4", "waitid", "rt_sigsuspend")


@dataclass
class _Shutdown:
    signal: int
    began: int
    deadline: int | None  # for SIGKILL
    kill_reason: KillReason
    untold: set[int]  # processes that were there when it began, and have not had the signal
    told: dict[int, int] = field(default_factory=dict)  # when each of the others had it, by pid


class Job:
    """Signals and ends the processes of a launched command. Call `step` at least every 0.1 s."""

    def __init__(
        self,
        source: Source,
        root: int,
        *,
        grace_s: float,
        ignored_signals: Collection[int],
        is_wrapper: Callable[[int], bool],
    ) -> None:
        """Makes the job under `root`. `is_wrapper` says whether a process is known to run no Python."""
        self.root = root
        self.killed: dict[int, KillReason] = {}  # by pid
        self.deadlocked: set[int] = set()  # pids whose GIL is deadlocked, so no Python handler can run
        self._source = source
        self._grace_ns = int(grace_s * 1e9)
        self._ignored_signals = ignored_signals
        self._is_wrapper = is_wrapper
        self._to_pass_on: dict[int, int] = {}  # when we received each signal, by its number
        self._counted: dict[tuple[int, int], int] = {}  # the last sending that we know of, by pid and number
        self._shutdown: _Shutdown | None = None

    @property
    def is_ending(self) -> bool:
        return self._shutdown is not None

    @property
    def is_unkillable(self) -> bool:
        """Returns whether SIGKILL was sent so long ago that waiting any longer is useless."""
        deadline = self._shutdown.deadline if self._shutdown else None
        return deadline is not None and time.monotonic_ns() > deadline + _KILL_TIMEOUT_NS

    def root_runs(self) -> bool:
        return self.root in self._source.followed()

    def runs(self) -> bool:
        """Returns whether the root has yet to end. Once the job has been told to end, all of it counts."""
        followed = self._source.followed()
        return not self.is_unkillable and (self.root in followed or (self.is_ending and bool(followed)))

    def was_sent(self, number: int, received: int) -> bool:
        """Returns whether a signal that gilscope received may have reached the job too."""
        followed = self._source.followed()
        return self.root not in followed or any(
            self._source.last_signalled(pid, number) > received - _NOTICE_DELAY_NS for pid in followed
        )

    def pass_on(self, number: int, received: int) -> None:
        """Gives the root a signal that gilscope received, unless the root got it too."""
        self._to_pass_on.setdefault(number, received)

    def end(self, number: int, began: int) -> None:
        """Tells the job to end with this signal, and starts its grace period."""
        if number in self._ignored_signals:  # it inherited that, as from `&` in a script
            number = signal.SIGTERM
        deadline = time.monotonic_ns() + self._grace_ns if self._grace_ns else None
        self._shutdown = _Shutdown(number, began, deadline, KillReason.GRACE, self._source.followed())

    def cut_grace_short(self) -> None:
        if self._shutdown and not self._is_overdue(self._shutdown):
            self._shutdown.deadline, self._shutdown.kill_reason = time.monotonic_ns(), KillReason.INTERRUPTED

    def kill(self, pids: Iterable[int], reason: KillReason) -> None:
        for pid in pids:
            if self.send(pid, signal.SIGKILL):
                self.killed.setdefault(pid, reason)

    def step(self) -> None:
        now = time.monotonic_ns()
        for number, received in list(self._to_pass_on.items()):
            if now - received >= SAME_SIGNAL_NS:
                del self._to_pass_on[number]
                if not self._has_had(self.root, number, received):
                    self.send(self.root, number)
        if shutdown := self._shutdown:
            living = self._source.followed()
            if self._is_overdue(shutdown):
                self.kill(living, shutdown.kill_reason)
            elif now - shutdown.began >= SAME_SIGNAL_NS:
                self._tell(shutdown, living, now)
                early = now - _DEADLOCKED_DELAY_NS
                stuck = [pid for pid in self.deadlocked & living if shutdown.told.get(pid, now) < early]
                self.kill(stuck, KillReason.DEADLOCKED)

    @staticmethod
    def _is_overdue(shutdown: _Shutdown) -> bool:
        return shutdown.deadline is not None and time.monotonic_ns() >= shutdown.deadline

    def _tell(self, shutdown: _Shutdown, living: set[int], now: int) -> None:
        shutdown.untold &= living
        for pid in list(shutdown.untold):
            if not self._has_had(pid, shutdown.signal, shutdown.began):
                if not self._is_ours_to_tell(shutdown, pid, living, now):
                    continue
                # Workers and background commands often ignore Ctrl-C, and count on their parent to end them.
                deaf = pid != self.root and procfs.ignores_signal(pid, shutdown.signal)
                self.send(pid, signal.SIGTERM if deaf else shutdown.signal)
            shutdown.untold.remove(pid)
            shutdown.told[pid] = now

    def _is_ours_to_tell(self, shutdown: _Shutdown, pid: int, living: set[int], now: int) -> bool:
        """Returns whether gilscope, and not the process's parent, should tell this process to end.

        A process may need its children to save its work, so we leave them to it for as long as it lives.
        The exception is a wrapper that has had the signal, and does nothing but wait for its child.
        """
        if pid == self.root:
            return True
        parent = procfs.parent(pid) or 0
        if parent not in living:
            return self.root not in living
        if now - shutdown.told.get(parent, now) < _WRAPPER_DELAY_NS or not self._is_wrapper(parent):
            return False
        call = procfs.syscall(parent, parent)
        return call is not None and CPU.syscall_name(call.number) in _WAITS_FOR_CHILD

    def _has_had(self, pid: int, number: int, received: int) -> bool:
        """Returns whether someone else sent the process this signal at about the time when we got ours.

        Each sending counts once.
        """
        sent = self._source.last_signalled(pid, number)
        if sent <= max(received - _NOTICE_DELAY_NS, self._counted.get((pid, number), 0)):
            return False
        self._counted[pid, number] = sent
        return True

    def send(self, pid: int, number: int) -> bool:
        """Signals a process only if it is in the job. A pid is unfollowed before it can be reused."""
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(f"/proc/{pid}", os.O_RDONLY))  # it serves as a pidfd
            if self._source.key_of(pid) is not None:
                _send_signal(fd, number)
                self._counted[pid, number] = time.monotonic_ns()
                return True
        return False


def _send_signal(pidfd: int, number: int) -> None:
    """Does what signal.pidfd_send_signal does, which a Python built against old headers lacks."""
    if _LIBC.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
