"""Samples the registers of running threads, to find those that spin and to copy their stacks.

The kernel saves a thread's registers at each tick of its timer, and counts its CPU time then too. So a
sample is new once the thread's CPU time has grown.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ..binary.cpu import CPU
from ..process.view import ProcessView
from ..stacks import spins

_PAUSE_S = 0.003
_TIMEOUT_NS = 150_000_000
_MIN_CPU_NS = 500_000  # between two samples


@dataclass
class Samples:
    """What was seen of one running thread."""

    cpu_time: int  # at the latest sample
    registers: list[dict[int, int]] = field(default_factory=list)
    # A copy of its stack, made between two samples with the same sp, and the first of those samples.
    stack: tuple[dict[int, int], bytes] | None = None
    latest_copy: bytes = b""


def sample(
    view: ProcessView, threads: Mapping[int, Samples], copy_stack: Callable[[int], bytes]
) -> Iterator[None]:
    """Fills in the Samples of these threads, which go by tid. Yields after each round."""
    pending, deadline = dict(threads), time.monotonic_ns() + _TIMEOUT_NS
    while pending and time.monotonic_ns() < deadline:
        schedules = {tid: view.schedule(tid) for tid in pending}
        given = view.registers()
        for tid, seen in list(pending.items()):
            if (schedule := schedules[tid]) is None or tid not in given or view.is_asleep(tid):
                del pending[tid]
            elif not seen.registers or schedule.running_ns - seen.cpu_time >= _MIN_CPU_NS:
                seen.cpu_time = schedule.running_ns
                if not _add(seen, CPU.from_pt_regs(given[tid]), view, copy_stack):
                    del pending[tid]
        yield
        time.sleep(_PAUSE_S if pending else 0)


def _add(
    seen: Samples, registers: dict[int, int], view: ProcessView, copy_stack: Callable[[int], bytes]
) -> bool:
    """Adds a sample. Returns whether another is wanted."""
    before = seen.registers[-1] if seen.registers else None
    seen.registers.append(registers)
    may_spin = any(spins.may_spin(each, view.space) for each in seen.registers)
    if before and before[CPU.sp] == registers[CPU.sp]:
        if spins.may_spin(before, view.space):
            seen.stack = before | {CPU.pc: spins.loop_start(before[CPU.pc], view.space)}, seen.latest_copy
        else:
            seen.stack = seen.stack or (before, seen.latest_copy)
    if wanted := len(seen.registers) < (spins.SAMPLES if may_spin else 2):
        seen.latest_copy = copy_stack(registers[CPU.sp])
    return wanted
