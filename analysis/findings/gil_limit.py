"""Decides whether the GIL is what limits a process."""

from __future__ import annotations

from typing import Literal

from ...tracefile.events import Type
from ..model import Run, RunProcess

# Shares of the watched time. The GIL limits a process if it is held and waited for at least this much.
LIMITING_HELD_SHARE = 0.8
LIMITING_WAITED_SHARE = 0.3
HARMLESS_WAITED_SHARE = 0.05  # below this, it does not limit it at all


def limited_by_gil(process: RunProcess) -> Literal["yes", "partly", "no"] | None:
    """Returns whether the GIL limits the process, or None if waits for it were not measured."""
    held, waited = process.gil_utilization, process.gil_contention
    if waited is None:
        return None
    # A thread waits only while another holds it, so without holds the waits alone can tell.
    if waited >= LIMITING_WAITED_SHARE and (waited if held is None else held) >= LIMITING_HELD_SHARE:
        return "yes"
    return "no" if waited < HARMLESS_WAITED_SHARE else "partly"


def runs_without_gil(run: Run, process: RunProcess) -> bool:
    """Returns whether the process is free-threaded, and nothing shows that its GIL was turned on."""
    enabled = any(
        event.type == Type.GIL_ENABLED and run.threads[event.thread].process == process.id
        for event in run.rare_events
    )
    return process.free_threaded and not enabled and (process.gil_contention or 0) < 0.01
