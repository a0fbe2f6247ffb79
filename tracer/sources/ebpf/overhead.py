"""Keeps the probes' cost to each process under --max-overhead, by opening and closing windows.

A process's sleeps, which are always watched, are paid for first. What they leave of the limit fills an
allowance of time, which pays for every uprobe hit. A window closes when that is spent, and the next opens
when it is full.
"""

from __future__ import annotations

import ctypes
import math
import os
import time
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...binary.disassembly import Disassembly
from ...process.glibc import find_glibc
from ...process.live_space import LiveAddressSpace
from .. import abi
from ..ops import Op
from .sites.choice import ProbedFunction, probe_function
from .uprobes import Uprobes

# Setting a uprobe locks, for a moment, the address space of every process that maps the file. So
# windows are few and long: an allowance takes this long to fill.
_REFILL_NS = 600_000_000
_WINDOW_SHARE = 0.5  # of what sleeps leave. The rest is for setting the uprobes, and for the recorder's work.
_LEAST_LEFT = 0.1  # of the limit, so that even a process which sleeps too often gets a window now and then
_SHORT_WAITS_SHARE = 0.1  # of the limit, for recording short waits for the GIL. The probes sum the rest.
_WORK_FACTOR = 1.6  # a hit with the BPF program's work, over the bare trap that we can time on ourselves
_TIMED_CALLS = 200


class Usage(NamedTuple):
    """What a process has done so far that the probes make slower."""

    hits: int = 0  # of uprobes
    sleeps: int = 0  # in as many hits as they cost


@dataclass
class _Account:
    allowance_ns: float
    updated: int
    usage: Usage


class Windowed(Protocol):
    """Describes what the limiter needs from the probes of one process."""

    @property
    def is_open(self) -> bool: ...

    def usage(self) -> Usage | None:
        """Returns None once the process's program has ended."""

    def open_window(self) -> None: ...

    def close_window(self) -> None: ...


class OverheadLimiter:
    def __init__(self, percent: float, hit_cost_ns: float) -> None:
        """Makes a limiter. With a `percent` of 0, each process has one window that never closes."""
        self._limit = percent / 100
        self._full_ns = self._limit * _WINDOW_SHARE * _REFILL_NS
        self._hit_cost_ns = hit_cost_ns
        self._accounts: dict[Windowed, _Account] = {}

    @property
    def waits_per_period(self) -> int:
        """How many short waits for the GIL a process may have recorded in each period, or 0 for all."""
        affordable_ns = self._limit * _SHORT_WAITS_SHARE * abi.CONSTANTS["SUMMING_PERIOD_NS"]
        return math.ceil(affordable_ns / max(abi.CONSTANTS["HITS_PER_SLEEP"] * self._hit_cost_ns, 1))

    def add(self, probes: Windowed) -> None:
        probes.open_window()
        if self._limit:
            self._accounts[probes] = _Account(self._full_ns, time.monotonic_ns(), Usage())

    def settle(self, now: int) -> bool:
        """Charges each process for what it has done, and returns whether any window is open."""
        for probes, account in list(self._accounts.items()):
            usage = probes.usage()
            if usage is None:
                del self._accounts[probes]
                continue
            allowed_ns = (now - account.updated) * self._limit
            sleeps_ns = (usage.sleeps - account.usage.sleeps) * self._hit_cost_ns
            earned_ns = max(allowed_ns - sleeps_ns, allowed_ns * _LEAST_LEFT) * _WINDOW_SHARE
            # Hits made while probes went on or came off are paid for too.
            spent_ns = (usage.hits - account.usage.hits) * self._hit_cost_ns
            account.allowance_ns = min(self._full_ns, account.allowance_ns + earned_ns - spent_ns)
            account.usage, account.updated = usage, now
            if account.allowance_ns <= 0:
                probes.close_window()
            elif account.allowance_ns == self._full_ns:
                probes.open_window()
        return any(probes.is_open for probes in list(self._accounts))


def hit_cost_ns(uprobes: Uprobes) -> float:
    """Returns what one uprobe costs a process on this host, with the BPF program's work."""
    return _WORK_FACTOR * time_trap(uprobes)


def time_trap(uprobes: Uprobes) -> float:
    """Returns the nanoseconds that a bare uprobe takes on this host, timed on ourselves."""
    with LiveAddressSpace(os.getpid()) as space:
        space.refresh()
        binary = find_glibc(space).modules[-1].binary
    # PyDLL keeps the GIL, so that the call is all there is.
    function, mutex = ctypes.PyDLL(None).pthread_mutex_init, ctypes.create_string_buffer(64)

    def best_round() -> float:
        rounds = []
        for _ in range(5):
            start = time.thread_time_ns()
            for _ in range(_TIMED_CALLS):
                function(mutex, None)
            rounds.append((time.thread_time_ns() - start) / _TIMED_CALLS)
        return min(rounds)

    bare = best_round()
    code = Disassembly(binary)
    probes = probe_function(code, ProbedFunction(code.required("pthread_mutex_init"), Op.INIT))
    links = uprobes.attach({binary: probes}, os.getpid(), uprobes.token())
    probed = best_round()
    uprobes.detach(links)
    return max(probed - bare, 0.0)
