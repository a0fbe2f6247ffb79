"""Defines what both engines load, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from .. import syscalls
from ..sizes import SIZES

# The job's tracepoints keep the map of processes true, which is all that it takes to signal and end a job.
JOB_TRACEPOINTS = ("sched_process_exit", "sched_process_exec", "sched_process_fork", "signal_generate")
EVENT_TRACEPOINTS = ("signal_deliver", "sched_waking", "sched_switch")
TRACEPOINTS = (*JOB_TRACEPOINTS, *EVENT_TRACEPOINTS)
PROGRAMS = {
    "on_uprobe": syscalls.KPROBE_PROGRAM,
    "on_timer": syscalls.PERF_EVENT_PROGRAM,
    "locate_recorder": syscalls.RAW_TRACEPOINT_PROGRAM,
    "bpf_iter__task": syscalls.TRACING_PROGRAM,  # BCC knows an iterator by this name
    **{f"on_{name}": syscalls.RAW_TRACEPOINT_PROGRAM for name in TRACEPOINTS},
}

MAPS = ("settings", "losses", *SIZES)


@dataclass(frozen=True)
class LoadedProbes:
    """The file descriptors of the loaded maps and programs, by name."""

    engine: str
    maps: dict[str, int]
    programs: dict[str, int]
    close: Callable[[], None]
