"""Keeps some file descriptors free, since a read of /proc that fails looks like a process that has ended."""

from __future__ import annotations

import os
import resource
from contextlib import ExitStack

from ..tracefile.errors import HostError

FOR_NEW_PROCESS = 48  # free descriptors that it takes to trace one more process
FOR_RECORDING = 8  # and to go on recording at all


def are_free(count: int) -> bool:
    with ExitStack() as stack:
        try:
            for _ in range(count):
                stack.callback(os.close, os.eventfd(0))
        except OSError:
            return False
    return True


def shortage() -> HostError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return HostError(
        f"gilscope has too few file descriptors: its limit is {limit:,}.",
        "Raise the hard limit (ulimit -Hn). It takes about ten for each process, or sixty before Linux 6.10.",
    )
