"""Keeps some file descriptors free, since a read of /proc that fails looks like a process that has ended."""

from __future__ import annotations

import os
import resource
from contextlib import ExitStack

from ...base.errors import HostError

# How many free descriptors it takes to load the probes, to trace one more process, and to go on at all.
FOR_LOADING, FOR_NEW_PROCESS, FOR_RECORDING = 56, 32, 4


def are_free(count: int) -> bool:
    """Whether gilscope could open so many more files."""
    with ExitStack() as stack:
        try:
            for _ in range(count):
                stack.callback(os.close, os.eventfd(0))
        except OSError:
            return False
    return True


def shortage() -> HostError:
    """Returns the error for having too few file descriptors."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return HostError(
        f"There are too few file descriptors: the limit is {limit:,}.",
        "Raise the hard limit (ulimit -Hn). It takes about 7 for each process, or 60 before Linux 6.10.",
    )
