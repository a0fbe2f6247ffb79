"""Checks that this machine can load the probes. Features are tried, not read from a version.

Each check raises HostError, with a remedy.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from ....base.errors import HostError
from ...process import capabilities, procfs
from . import syscalls
from .btf import VMLINUX

UPROBE_PMU = Path("/sys/bus/event_source/devices/uprobe/type")
_ATTACH_COOKIE_HELPER = 174  # the newest helper that the probes call, along with bpf_task_pt_regs


def check_privileges() -> None:
    missing = capabilities.missing("CAP_BPF", "CAP_PERFMON")
    if not missing or not capabilities.missing("CAP_SYS_ADMIN"):
        return
    if os.geteuid() == 0:
        remedy = "Give the container CAP_SYS_ADMIN and CAP_SYS_PTRACE, or run it with --privileged."
    else:
        program = Path(sys.executable).with_name("gilscope")
        remedy = f"Run it with sudo: sudo {program if program.exists() else 'gilscope'} ..."
    raise HostError(f"gilscope lacks the privilege to load eBPF programs: {missing}.", remedy)


def check_kernel() -> None:
    try:
        os.close(syscalls.load_empty_program(syscalls.KPROBE_PROGRAM, helper=_ATTACH_COOKIE_HELPER))
    except PermissionError:
        raise HostError(
            "The kernel refuses to load eBPF programs, in spite of our capabilities.",
            "Run gilscope on the host: a user namespace, a seccomp profile or lockdown forbids it here.",
        ) from None
    except OSError:
        raise HostError(
            "This kernel lacks eBPF features that gilscope needs (attach cookies, tracing programs).",
            "Use Linux 5.15 or later with CONFIG_BPF_EVENTS. `gilscope dump` works without eBPF.",
        ) from None
    if not VMLINUX.exists():
        raise HostError(
            f"This kernel doesn't describe itself: there is no {VMLINUX}.",
            "Mount sysfs, or use a kernel with CONFIG_DEBUG_INFO_BTF.",
        )
    if not UPROBE_PMU.exists():
        raise HostError("This kernel has no uprobes.", "Use a kernel with CONFIG_UPROBE_EVENTS.")


def check_host() -> None:
    procfs.check_own_namespace()
    check_privileges()
    check_kernel()


def clock_offset_ns() -> int:
    """Returns how far our monotonic clock is ahead of the kernel's, which differs in a time namespace."""
    offsets = Path("/proc/self/timens_offsets")
    if not offsets.exists():  # the kernel has no such namespaces
        return 0
    _, seconds, nanoseconds, *_ = offsets.read_text().split()  # the monotonic clock is first
    return int(seconds) * 10**9 + int(nanoseconds)
