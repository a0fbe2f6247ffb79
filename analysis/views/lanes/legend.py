"""The colours and words that the plot and the HTML timeline share.

The colours are from Okabe and Ito's and from Tol's sets, and differ in lightness as well as in hue.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...model import Run, State
from ..pauses import cause

TEXT_COLOR, FAINT_COLOR, GRID_COLOR = "#1d2430", "#5d6878", "#dde2e9"
SEVERITY_COLORS = {"error": "#b3261e", "warning": "#96590a", "info": "#4a6581"}


@dataclass(frozen=True, slots=True)
class Look:
    """How one state is drawn, and what the legend calls it."""

    label: str
    color: str
    text_color: str = TEXT_COLOR  # for text on that colour


STATES = {
    State.HOLD_GIL: Look("holds the GIL", "#0072b2", "#ffffff"),
    State.WAIT_GIL: Look("waits for the GIL", "#e69f00"),
    State.WAIT_LOCK: Look("waits for a lock", "#882255", "#ffffff"),
    State.HOLD_LOCK: Look("holds a lock", "#44aa99"),
    State.WORLD_STOPPED: Look("stops the world", "#000000", "#ffffff"),
    State.GILSTATE: Look("inside PyGILState_Ensure", "#cc79a7"),
    State.WAIT_OTHER: Look("waits inside its work", "#d55e00", "#ffffff"),
    State.READY: Look("has no CPU", "#ddcc22"),
    State.IDLE: Look("idle", "#d4d4d4"),
}
OFF_GIL = Look("is without the GIL", "#cde7f7")
UNWATCHED = Look("not waiting; holds not watched", "#f6f0d8")
LABEL = Look("a label of the program's own", "#e4defa")
LOST = Look("events lost", "#b3261e")
UNSEEN = Look("not fully watched", FAINT_COLOR)

WAITS = (State.WAIT_GIL, State.WAIT_LOCK)
# A lane's body, from the top down. The other states go with any of these, so they get a strip below.
BODY = (State.WAIT_LOCK, State.WAIT_GIL, State.WAIT_OTHER, State.IDLE, State.HOLD_GIL)
STRIP = (State.WORLD_STOPPED, State.READY, State.GILSTATE, State.HOLD_LOCK)
LONG_WAIT_NS = 10_000_000  # a wait this long is never drawn fainter than a pixel


def activity(run: Run, state: State, lock: int, site: int) -> str:
    """Returns what a thread did in an interval, to follow its name: "waits for cache_mutex"."""
    if state == State.WORLD_STOPPED:
        return f"stops the world: {cause(run.sites[site])}"
    if state in (State.WAIT_LOCK, State.HOLD_LOCK):
        return f"{'holds' if state == State.HOLD_LOCK else 'waits for'} {run.locks[lock].name}"
    need = run.sites[site].need if state == State.WAIT_OTHER else None
    return f"waits for {need.name}" if need else STATES[state].label
