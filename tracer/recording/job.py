"""Passes signals on to a launched command, and ends it with all that it started.

The *job* is the command's own process, its *root*, with every descendant, orphans included. It shares our
process group, so a signal that gilscope gets need not be meant for it: see `Addressee`. One that is goes on
to the root, unless that has it already: `timeout`, Slurm and systemd signal many processes at once.
"""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from ...tracefile.records import KillReason
from ..binary.cpu import CPU
from ..process import procfs
from ..sources.source import Source
from .witness import Sighting, Witness

# A sender that signals one process after another gets this long to reach the job, before we pass it on.
SAME_SIGNAL_NS = 100_000_000
_NOTICE_DELAY_NS = 1_000_000_000  # how much later than the job we may have noticed the same signal
_WRAPPER_DELAY_NS = 1_000_000_000  # for a wrapper, such as a shell script, to pass a signal on by itself
_DEADLOCKED_DELAY_NS = 400_000_000  # for native handlers, such as faulthandler's, which need no GIL
_KILL_TIMEOUT_NS = 5_000_000_000  # for a process that even SIGKILL doesn't end
_PIDFD_SEND_SIGNAL = 424  # the system call's number on every CPU
_LIBC = ctypes.CDLL(None, use_errno=True)
_WAITS_FOR_CHILD = ("wait4", "waitid", "rt_sigsuspend")


class Addressee(Enum):
    """Whom a signal that gilscope received was meant for."""

    GILSCOPE = auto()  # it did not reach the command, or it is a SIGTERM from outside the job
    JOB = auto()  # as Ctrl-C is. The job may handle it and carry on, as it would without gilscope.
    NOBODY = auto()  # the job sent it to its own process group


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
        witness: Witness,
        root: int,
        *,
        grace_s: float,
        ignored_signals: Collection[int],
        is_wrapper: Callable[[int], bool],
        was_member: Callable[[int], bool],
    ) -> None:
        """Makes the job under `root`.

        `is_wrapper` says whether a process is known to run no Python, and `was_member` whether a pid has been
        in the job lately.
        """
        self.root = root
        self.killed: dict[int, KillReason] = {}  # by pid
        self.deadlocked: set[int] = set()  # pids whose GIL is deadlocked, so no Python handler can run
        self._source, self._witness = source, witness
        self._grace_ns = int(grace_s * 1e9)
        self._ignored_signals = ignored_signals
        self._is_wrapper, self._was_member = is_wrapper, was_member
        self._root_ended: int | None = None  # when we first saw that
        self._judged: dict[int, tuple[int, int]] = {}  # by signal: the times between which we last looked
        self._doomed: dict[int, int] = {}  # when each deadlocked process got a signal that it can't handle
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
            sent > received - _NOTICE_DELAY_NS
            for sent in self._last_signalled(followed, number, received).values()
        )

    def is_own_signal(self, number: int, received: int) -> bool:
        """Returns whether the job is already known to have sent this signal. That takes no time."""
        return any(map(self._is_from_job, self._new_sightings(number, received)))

    def addressee(self, number: int, received: int) -> Addressee:
        """Returns whom a signal was meant for. It waits for a sender that goes from process to process."""
        if not self._new_sightings(number, received):
            time.sleep(max(0, received + SAME_SIGNAL_NS - time.monotonic_ns()) / 1e9)
        seen = self._new_sightings(number, received)
        self._judged[number] = self._new_since(number, received), time.monotonic_ns()
        if not seen:
            return Addressee.GILSCOPE
        if any(map(self._is_from_job, seen)):
            return Addressee.NOBODY
        # A sender that is gone, such as /bin/kill, may have been the job's.
        if number == signal.SIGTERM and any(not s.sender or procfs.start_ticks(s.sender) for s in seen):
            return Addressee.GILSCOPE
        had_ended = self._root_ended is not None and self._root_ended < seen[0].time - SAME_SIGNAL_NS
        noticed = min(received, seen[-1].time)  # the witness runs on while we are stopped
        has_it = self.was_sent(number, noticed) or procfs.ignores_signal(self.root, number)
        return (
            Addressee.JOB if has_it and not had_ended and is_in_our_group(self.root) else Addressee.GILSCOPE
        )

    def _new_sightings(self, number: int, received: int) -> list[Sighting]:
        return self._witness.sightings(number, self._new_since(number, received))

    def _new_since(self, number: int, received: int) -> int:
        """Signals that come close together can't be paired with sightings, so they share them all."""
        since, until = self._judged.get(number, (0, 0))
        return until if received > until + SAME_SIGNAL_NS else since

    def _is_from_job(self, sighting: Sighting) -> bool:
        pid = sighting.sender
        while pid and not self._was_member(pid):  # a source may not know of it yet
            pid = procfs.parent(pid) or 0
        return bool(pid)

    def _last_signalled(self, pids: Collection[int], number: int, received: int) -> dict[int, int]:
        """Returns when each process was last sent a signal. If the source can't tell, the witness does."""
        known = {pid: self._source.last_signalled(pid, number) for pid in pids}
        seen = self._witness.sightings(number, received - _NOTICE_DELAY_NS) if None in known.values() else []
        return {
            pid: seen[-1].time
            if seen and is_in_our_group(pid) and not procfs.ignores_signal(pid, number)
            else sent or 0
            for pid, sent in known.items()
        }

    def end_deadlocked(self, received: int) -> None:
        """Kills the processes whose GIL is deadlocked, since they can't handle the signal that came then."""
        self._doomed = dict.fromkeys(self.deadlocked, received) | self._doomed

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
        if self._root_ended is None and self._source.key_of(self.root) is None:
            self._root_ended = now
        if due := [pid for pid, since in self._doomed.items() if now - since > _DEADLOCKED_DELAY_NS]:
            self.kill(due, KillReason.DEADLOCKED)
            self._doomed = {pid: since for pid, since in self._doomed.items() if pid not in due}
        for number, received in list(self._to_pass_on.items()):
            if now - received >= SAME_SIGNAL_NS:
                del self._to_pass_on[number]
                if not self._have_had([self.root], number, received):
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
        have_it = self._have_had(shutdown.untold, shutdown.signal, shutdown.began)
        for pid in list(shutdown.untold):
            if pid not in have_it:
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

    def _have_had(self, pids: Collection[int], number: int, received: int) -> set[int]:
        """Returns the processes to which someone else sent this signal at about the time when we got ours.

        Each sending counts once.
        """
        new = {
            pid: sent
            for pid, sent in self._last_signalled(pids, number, received).items()
            if sent > max(received - _NOTICE_DELAY_NS, self._counted.get((pid, number), 0))
        }
        self._counted.update({(pid, number): sent for pid, sent in new.items()})
        return set(new)

    def send(self, pid: int, number: int) -> bool:
        """Signals a process only if it is in the job. A pid is unfollowed before it can be reused."""
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError), ExitStack() as stack:
            stack.callback(os.close, fd := os.open(f"/proc/{pid}", os.O_RDONLY))  # it serves as a pidfd
            if self._source.key_of(pid) is not None:
                _send_signal(fd, number)
                self._counted[pid, number] = time.monotonic_ns()
                return True
        return False


def is_in_our_group(pid: int) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(pid) == os.getpgrp()
    return False


def _send_signal(pidfd: int, number: int) -> None:
    """Does what signal.pidfd_send_signal does, which a Python built against old headers lacks."""
    if _LIBC.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
