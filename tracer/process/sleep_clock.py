"""Tells when a sleeping thread last ran, from `se.exec_start` in /proc/PID/task/TID/sched.

That is a time on the clock of the thread's last CPU. Each CPU's clock leaves out its own time in interrupts
and the time that a hypervisor stole from it, so the clocks drift apart. We read a CPU's clock by running on
it for a moment. Time that a clock left out makes a sleep seem shorter, never longer.
"""

from __future__ import annotations

import os
import time
from functools import lru_cache

from . import procfs

_READING_LASTS_NS = 250_000_000


def last_ran(pid: int, tid: int) -> int | None:
    """Returns a time on the monotonic clock since which a sleeping thread has not run, if that is known."""
    folder = f"/proc/{pid}/task/{tid}"
    ran, cpu = procfs.exec_start_ns(folder), procfs.last_cpu(folder)
    if not ran or cpu is None:
        return None
    reading = _read_clock(cpu, time.monotonic_ns() // _READING_LASTS_NS)
    if reading is None:
        return None
    on_cpu, monotonic = reading
    return monotonic - (on_cpu - ran) if ran <= on_cpu else None


@lru_cache(maxsize=1024)
def _read_clock(cpu: int, _period: int) -> tuple[int, int] | None:
    """Returns the time on a CPU's clock and on the monotonic one. None for a CPU that we are kept off."""
    allowed = os.sched_getaffinity(0)
    if cpu not in allowed:
        return None
    try:
        os.sched_setaffinity(0, {cpu})
    except OSError:
        return None
    try:
        time.thread_time_ns()  # makes the kernel bring our own exec_start up to date
        on_cpu = procfs.exec_start_ns("/proc/thread-self")
        return (on_cpu, time.monotonic_ns()) if on_cpu else None
    finally:
        os.sched_setaffinity(0, allowed)
