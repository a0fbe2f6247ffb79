"""Takes a dump, for the command and for the Python API."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from .tracefile.recording import Recording
from .tracer.snapshot.dump import dump
from .tracer.sources.ebpf.kernel import register_reader


def take_dump(pids: Iterable[int], stall_s: float) -> Recording:
    """Returns snapshots of these processes and their descendants. eBPF, if allowed, adds registers."""
    kernel = register_reader()
    with kernel or ExitStack():
        return dump(pids, kernel.registers if kernel else None, stall_s)
