"""Finds where the kernel keeps the facts by which bpf/wakers.h tells an interrupt from a task."""

from __future__ import annotations

from ...binary.cpu import CPU
from .btf import Btf

_HARD_INTERRUPT_BITS = 0x00FF_0000  # of the preempt count, with those of an NMI
_MOVED_HARD_INTERRUPT_BITS = 0x7F00_0000  # where local_interrupt_disable() has taken their place


def interrupt_settings(btf: Btf) -> dict[str, int]:
    """Returns those fields of `struct settings`. A kernel without group scheduling gives none."""
    variables = btf.cpu_variables()
    try:
        if CPU.name != "x86_64":
            count = btf.offset("task_struct.thread_info.preempt_count")
        elif "pcpu_hot" in variables:  # Linux 6.2 to 6.14
            count = variables["pcpu_hot"] + btf.offset("pcpu_hot.preempt_count")
        else:
            count = variables["__preempt_count"]
        have_moved = "local_interrupt_disable_state" in variables
        return {
            "preempt_count": count,
            "hard_interrupt_bits": _MOVED_HARD_INTERRUPT_BITS if have_moved else _HARD_INTERRUPT_BITS,
            "task_group_queue": btf.offset("task_struct.se.cfs_rq"),
            "group_run_queue": btf.offset("cfs_rq.rq"),
            "cpu_run_queue": variables["runqueues"],
            "cpu_backlog_state": variables["softnet_data"] + btf.offset("softnet_data.backlog.state"),
            "cpu_backlog_node": variables["softnet_data"] + btf.offset("softnet_data.backlog.poll_list"),
        }
    except KeyError:
        return {}
