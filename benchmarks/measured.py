"""Runs a gilscope command under limits on time and memory, and measures what it uses."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import GILSCOPE, Failed

KILL_ABOVE_MB = 2500
_POLL_S = 0.05
# A child's peak memory starts at its parent's, so a small process stands between.
_PARENT = """
import os, sys, time
output, *command = sys.argv[1:]
redirect = (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
pid = os.posix_spawn(command[0], command, os.environ, file_actions=[redirect], setsigdef=[2])
print(pid, flush=True)
_, status, used = os.wait4(pid, 0)
print(os.waitstatus_to_exitcode(status), time.monotonic(), used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@dataclass(frozen=True)
class Usage:
    cpu_s: float
    peak_mb: float
    ended: float  # by time.monotonic()


class Command(contextlib.AbstractContextManager):
    """A running gilscope command. Leaving the block kills it, with whatever it has launched."""

    def __init__(self, *arguments, timeout_s, output=os.devnull):
        self._name = arguments[0]
        self._process = subprocess.Popen(
            [sys.executable, "-ISc", _PARENT, output, GILSCOPE, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._pid = int(self._process.stdout.readline())
        self._lines = []
        self._killed_for = None
        self._recording_since = None
        self._started = threading.Event()
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()
        threading.Thread(target=self._guard, args=(timeout_s,), daemon=True).start()

    def __exit__(self, *exception):
        self._kill()
        self._process.wait()

    def wait_until_recording(self):
        """Returns the time at which the command said that it records."""
        self._started.wait()
        if self._recording_since is None:
            self.finish()
            raise Failed(f"`{self._name}` ended before it recorded")
        return self._recording_since

    def memory_mb(self):
        """Returns the resident memory, or None once the command has ended."""
        with contextlib.suppress(OSError):
            if found := re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self._pid}/status").read_text()):
                return int(found[1]) * 1024 / 1e6
        return None

    def interrupt(self):
        """Sends what Ctrl-C sends, and returns the time."""
        self.send(signal.SIGINT)
        return time.monotonic()

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)

    def finish(self, statuses=(0,)):
        """Waits for the command's end, and returns what it used."""
        figures = self._process.stdout.readline().split()
        if self._killed_for or not figures:
            raise Failed(f"`{self._name}` was killed {self._killed_for or 'from outside'}")
        status, ended, cpu_s, peak_kib = map(float, figures)
        if status not in statuses:
            self._reader.join(1)
            raise Failed(f"`{self._name}` exited with {status:.0f}: {' '.join(self._lines[-2:])}")
        return Usage(cpu_s=cpu_s, peak_mb=peak_kib * 1024 / 1e6, ended=ended)

    def _read_messages(self):
        for line in self._process.stderr:
            self._lines.append(line.strip())
            if not self._started.is_set() and re.match(r"(\S+ )?recording\b", line):
                self._recording_since = time.monotonic()
                self._started.set()
        self._started.set()

    def _guard(self, timeout_s):
        deadline = time.monotonic() + timeout_s
        while (memory_mb := self.memory_mb()) is not None:
            if memory_mb > KILL_ABOVE_MB:
                self._killed_for = f"at {KILL_ABOVE_MB:,} MB"
            elif time.monotonic() > deadline:
                self._killed_for = f"after {timeout_s:g} s"
            if self._killed_for:
                self._kill()
                return
            time.sleep(_POLL_S)

    def _kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def measure(*arguments, timeout_s, output=os.devnull):
    """Runs a gilscope command to its end, and returns what it used."""
    with Command(*arguments, timeout_s=timeout_s, output=output) as command:
        return command.finish()
