"""Which of Linux's capabilities gilscope itself has."""

from __future__ import annotations

import re
from pathlib import Path

_CAPABILITIES = {
    "CAP_KILL": 5,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}


def missing(*names: str) -> str:
    """Returns those of these capabilities that we lack, in words. It is empty if we have them all."""
    found = re.search(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M)
    held = int(found[1], 16) if found else 0
    return " and ".join(name for name in names if not held >> _CAPABILITIES[name] & 1)
