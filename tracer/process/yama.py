"""What the kernel's Yama module lets gilscope read. On Ubuntu, a user may read only descendants."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from . import capabilities

_WHOM_IT_ALLOWS = {
    1: "lets only root and its own ancestors read a process",
    2: "lets only root read a process",
    3: "lets nobody read a process, until the host is restarted",
}


def restriction() -> str:
    """Returns how Yama keeps gilscope from reading a process that it didn't start, or "" if it doesn't."""
    with suppress(OSError):  # the kernel has no Yama
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
        if scope == max(_WHOM_IT_ALLOWS) or (scope and capabilities.missing("CAP_SYS_PTRACE")):
            return f"kernel.yama.ptrace_scope is {scope} here, which {_WHOM_IT_ALLOWS[scope]}."
    return ""


def advice_on_dump() -> str:
    """Returns what to tell a user who can't attach about `dump`."""
    if limit := restriction():
        return f"`gilscope dump -p PID` needs no eBPF, but {limit}"
    return "`gilscope dump -p PID` needs no root for a process of your own."
