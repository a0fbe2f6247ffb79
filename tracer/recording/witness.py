"""Tells whether a signal that gilscope received went to its whole process group, and who sent it.

Python's handlers learn neither. So a *witness* sits in our group, beside the command, and reports each signal
that it gets. A terminal, `timeout`, Slurm and systemd all reach it, and a `kill` of gilscope's pid doesn't.
"""

from __future__ import annotations

import os
import select
import signal
import sys
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# It ends with its input, and so with gilscope. Its arguments are the signals to report.
_PROGRAM = """
import _signal, _thread, os, sys, time
_thread.start_new_thread(lambda: (os.read(0, 1), os._exit(0)), ())
while sent := _signal.sigwaitinfo(map(int, sys.argv[1:])):
    os.write(1, b"%d %d %d\\n" % (sent.si_signo, time.monotonic_ns(), sent.si_pid))
"""
_REPORTED = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM
_MARK = signal.SIGRTMIN  # which the kernel hands over after all of those
_KEPT = 64  # sightings of each signal
_ANSWER_TIMEOUT_MS = 2000  # for a witness that has been stopped


class Sighting(NamedTuple):
    """A signal that the witness got."""

    time: int
    sender: int  # a pid; 0 for the kernel, and for a process outside our PID namespace


class Witness:
    def __init__(self) -> None:
        self._seen: dict[int, deque[Sighting]] = defaultdict(lambda: deque(maxlen=_KEPT))  # by signal
        self._marks = 0  # that it has yet to report
        their_input, self._input = os.pipe()
        self._output, their_output = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate((their_input, *[their_output] * 2))]
        # Its command line must not name gilscope, as a virtual environment may, or `pkill -f` would reach it.
        command = [
            str(Path(sys.executable).resolve()),
            "-ISc",
            _PROGRAM,
            *(f"{n:d}" for n in (*_REPORTED, _MARK)),
        ]
        environment = {name: value for name, value in os.environ.items() if name != "GILSCOPE_PRELOAD"}
        try:
            self._pid = os.posix_spawn(
                command[0], command, environment, file_actions=streams, setsigmask=signal.valid_signals()
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        self._has_ended = False

    def sightings(self, number: int, since: int) -> list[Sighting]:
        """Returns those of one signal from a time until now."""
        self._read(0)
        if not self._has_ended:
            os.kill(self._pid, _MARK)
            self._marks += 1
            self._read(_ANSWER_TIMEOUT_MS)
        return [each for each in self._seen[number] if each.time >= since]

    def _read(self, patience_ms: int) -> None:
        while not self._has_ended and self._poll.poll(patience_ms if self._marks else 0):
            lines = os.read(self._output, 1 << 16).splitlines()  # a pipe holds no more, and splits no line
            self._has_ended = not lines
            for line in lines:
                with suppress(ValueError):  # a message of its interpreter's
                    number, *fields = map(int, line.split())
                    if number == _MARK:
                        self._marks = max(0, self._marks - 1)
                    else:
                        self._seen[number].append(Sighting(*fields))

    def close(self) -> None:
        os.close(self._input)
        os.close(self._output)
        with suppress(ChildProcessError):  # our caller may have reaped it
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
