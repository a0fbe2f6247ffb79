"""Waits in a loop on the CPU. Any other thread may end one."""

from __future__ import annotations

from ....tracefile.records import Need
from ....tracefile.resources import Resource, Scope
from ...stacks.native_primitives import callers
from ...stacks.spins import is_spin
from .waiter import Waiter


def find(waiter: Waiter) -> list[Need] | None:
    """Returns the need of a running thread that spins."""
    if not is_spin(waiter.thread.samples, waiter.process.view.space):
        return None
    module = next((frame.module for frame in callers(waiter.thread.top)), None)
    name = f"a spin lock in {module.binary.name}" if module else "a spin lock"
    # Nothing shows what memory it watches, and another process or a device may write that.
    return [Need(Resource.SPIN, name, Scope.THREADS, inferred=True)]
