"""Keeps the probes' cost to each process under --max-overhead, by opening and closing windows.

Each process has an allowance of time that grows at the permitted rate and pays for every probe hit.
A window closes when it is spent, and the next opens when it is full again.
"""

from __future__ import annotations

import ctypes
import os
import time
from dataclasses import dataclass

from ...binary.code import Code
from ...process.glibc import find_glibc
from ...process.space import AddressSpace
from .probing import Probing
from .sites.choice import Function, probe_function
from .sites.ops import Op
from .uprobes import Uprobes

# Setting a uprobe locks, for a moment, the address space of every process that maps the file. So
# windows are few and long: the allowance holds this many nanoseconds' worth.
_PERIOD = 600_000_000
_WINDOW_SHARE = 0.5  # of the limit. The rest is for the futex tracepoints, which are always on.
_WORK_FACTOR = 1.6  # a hit with the BPF program's work, over the bare trap that we can time on ourselves
_CALLS = 200


@dataclass
class _Account:
    allowance: float
    updated: int
    hits: int = 0


class Governor:
    def __init__(self, uprobes: Uprobes, percent: float) -> None:
        self._rate = percent / 100 * _WINDOW_SHARE
        self._accounts: dict[Probing, _Account] = {}
        self.hit_cost = _WORK_FACTOR * time_trap(uprobes) if percent else 0.0

    def add(self, probing: Probing) -> None:
        probing.open_window()
        if self._rate:
            self._accounts[probing] = _Account(self._rate * _PERIOD, time.monotonic_ns())

    def settle(self) -> bool:
        """True while an allowance is being spent, when this must be called every few milliseconds."""
        full = self._rate * _PERIOD
        for probing, account in list(self._accounts.items()):
            hits, now = probing.hits(), time.monotonic_ns()
            if hits is None:
                del self._accounts[probing]
                continue
            # Hits made while probes went on or came off are paid for too.
            earned = (now - account.updated) * self._rate - (hits - account.hits) * self.hit_cost
            account.allowance = min(full, account.allowance + earned)
            account.hits, account.updated = hits, now
            if account.allowance <= 0:
                probing.close_window()
            elif account.allowance == full:
                probing.open_window()
        return any(probing.is_open for probing in list(self._accounts))


def time_trap(uprobes: Uprobes) -> float:
    """Nanoseconds for one uprobe on this host, timed on ourselves."""
    with AddressSpace(os.getpid()) as space:
        space.refresh()
        binary = find_glibc(space).modules[-1].binary
    # PyDLL keeps the GIL, so that the call is all there is.
    function, mutex = ctypes.PyDLL(None).pthread_mutex_init, ctypes.create_string_buffer(64)

    def best_round() -> float:
        rounds = []
        for _ in range(5):
            start = time.thread_time_ns()
            for _ in range(_CALLS):
                function(mutex, None)
            rounds.append((time.thread_time_ns() - start) / _CALLS)
        return min(rounds)

    bare = best_round()
    code = Code(binary)
    probes = probe_function(code, Function(code.required("pthread_mutex_init"), Op.INIT))
    links = uprobes.attach({binary: probes}, os.getpid(), uprobes.token())
    probed = best_round()
    uprobes.detach(links)
    return max(probed - bare, 0.0)
