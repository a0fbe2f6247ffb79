"""The colours and words that the plot and the HTML timeline share.

The colours are from Okabe and Ito's and from Tol's sets, and differ in lightness as well as in hue.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...tracefile.records import Site
from .. import stacks
from ..model import Run, State

INK, FAINT, RULE = "#1d2430", "#5d6878", "#dde2e9"
SEVERITY_COLORS = {"error": "#b3261e", "warning": "#96590a", "info": "#4a6581"}


@dataclass(frozen=True, slots=True)
class Look:
    label: str
    color: str
    ink: str = INK  # for text on that colour


STATES = {
    State.HOLD_GIL: Look("holds the GIL", "#0072b2", "#ffffff"),
    State.WAIT_GIL: Look("waits for the GIL", "#e69f00"),
    State.WAIT_LOCK: Look("waits for a lock", "#882255", "#ffffff"),
    State.HOLD_LOCK: Look("holds a lock", "#44aa99"),
    State.WORLD_STOPPED: Look("stops the world", "#000000", "#ffffff"),
    State.IDLE: Look("idle", "#d4d4d4"),
}
OFF_GIL = Look("runs or sleeps without the GIL", "#cde7f7")
UNWATCHED = Look("not waiting; holds not watched", "#f6f0d8")
LOST = Look("events lost", "#b3261e")
UNSEEN = Look("not fully watched", FAINT)

WAITS = (State.WAIT_GIL, State.WAIT_LOCK)
# A lane's body, from the top down. Lock holds and pauses go with any of these, so they get a strip below.
BODY = (State.WAIT_LOCK, State.WAIT_GIL, State.IDLE, State.HOLD_GIL)
STRIP = (State.WORLD_STOPPED, State.HOLD_LOCK)
LONG_WAIT = 10_000_000  # a wait this long is never drawn fainter than a pixel

_STOPPING = re.compile(r"(?i)stop_?the_?world")


def activity(run: Run, state: State, lock: int, site: int) -> str:
    """What an interval is, after its thread's name: "waits for cache_mutex"."""
    if state == State.WORLD_STOPPED:
        return f"stops the world: {_pause_cause(run.sites[site])}"
    if state in (State.WAIT_LOCK, State.HOLD_LOCK):
        return f"{'holds' if state == State.HOLD_LOCK else 'waits for'} {run.locks[lock].name}"
    return STATES[state].label


def _pause_cause(site: Site) -> str:
    """The function that asked for the pause, and the Python code that led to it."""
    asker = next((f for f in site.frames if f.function and not _STOPPING.search(f.function)), None)
    caller = stacks.python_caller(site.frames)
    if asker is None:
        return "cause unknown"
    if caller is None or caller is asker:
        return stacks.label(asker)
    return f"{stacks.function(asker)}, from {stacks.label(caller)}"
