"""Tells whether a signal that gilscope received reached the job too, so that the job doesn't get it twice.

Without eBPF, a signal to another process can't be seen. So a *witness* sits in our process group with every
signal blocked, and /proc shows which it was sent. A terminal, `timeout`, Slurm and systemd all reach it.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from ...process import procfs

_WAIT_FOR_END_OF_INPUT = "import os; os.read(0, 1)"


class Witness:
    def __init__(self) -> None:
        self._sent: dict[int, int] = {}  # by signal, when it was last found to have been sent
        self._pid, self._pipe = _start()

    def last_signalled(self, pid: int, number: int) -> int:
        """Returns when a process of the job is inferred to have been sent this signal, or 0."""
        if pending := procfs.pending_signals(self._pid):
            self._sent |= {n: time.monotonic_ns() for n in signal.valid_signals() if pending >> n - 1 & 1}
            fresh = _start()  # a signal stays pending, and would hide the next
            self.close()
            self._pid, self._pipe = fresh
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == os.getpgrp() and not procfs.ignores_signal(pid, number):
                return self._sent.get(number, 0)
        return 0

    def close(self) -> None:
        os.close(self._pipe)
        with suppress(ChildProcessError):  # our caller may have reaped it
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)


def _start() -> tuple[int, int]:
    """Returns a new witness's pid, and a pipe. It ends when that is closed, and so with gilscope."""
    reading, writing = os.pipe()
    command = [sys.executable, "-I", "-S", "-c", _WAIT_FOR_END_OF_INPUT]
    streams = [(os.POSIX_SPAWN_DUP2, reading, stream) for stream in range(3)]
    environment = {name: value for name, value in os.environ.items() if name != "GILSCOPE_PRELOAD"}
    try:
        blocked = signal.valid_signals()
        return os.posix_spawn(
            command[0], command, environment, file_actions=streams, setsigmask=blocked
        ), writing
    finally:
        os.close(reading)
