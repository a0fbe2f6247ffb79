"""Defines what the engines load, and what they return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .....base.errors import HostError
from ....binary.cpu import CPU
from ...abi import BPF_FOLDER
from ...sizes import SIZES
from .. import syscalls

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

MAPS = ("settings", "losses", "summed_threads", "execs", *SIZES)
EXECS_BYTES = 1 << 16  # as in bpf/processes.h

OBJECT = BPF_FOLDER / f"gilscope-{CPU.name}.bpf.o"
_REBUILD = "Install gilscope again. In a clone, compile the probes again with: python bpf/build.py"


@dataclass(frozen=True)
class LoadedProbes:
    """The file descriptors of the loaded maps and programs, by name."""

    engine: str
    maps: dict[str, int]
    programs: dict[str, int]
    close: Callable[[], None]


def unreadable() -> HostError:
    return HostError(f"The compiled probes, {OBJECT}, can't be opened.", _REBUILD)


def stale(missing: Sequence[str]) -> HostError:
    return HostError(
        f"The compiled probes, {OBJECT}, are out of date: they lack {', '.join(missing)}.", _REBUILD
    )


def refused(reason: str, log: Sequence[str]) -> HostError:
    """Returns the error for a failed load, with the end of the verifier's log."""
    return HostError(
        "\n  ".join([f"The kernel refused the probes: {reason}.", *log[-20:]]),
        "Run `gilscope doctor` to see what this machine lacks.",
    )
