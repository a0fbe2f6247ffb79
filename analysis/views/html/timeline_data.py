"""Chooses what timeline.js draws: the longest intervals exactly, and the rest as averages."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ....tracefile.levels import Level
from ....tracefile.recording import Table
from ...findings.finding import Finding
from ...model import NOBODY, Basis, Run, State
from ...words import clip, safe
from ..lanes import legend
from ..lanes.bins import Floats, LongestIntervals
from ..lanes.choice import choose_lanes, distinct_names, markers, process_title
from ..lanes.measure import LaneBins, Stretches, watched
from .markup import StackLine, stack_lines

MAX_INTERVALS = 60_000  # of waits, and as many again of the rest
MAX_STACKS = 3_000
MAX_LOCK_NAMES = 10_000
_MAX_AVERAGES = 200_000  # over all lanes
_MAX_STRETCHES = 2_000  # of each process and type


def timeline_data(run: Run, findings: Sequence[Finding]) -> tuple[dict[str, Any], list[str]]:
    """Returns the timeline's data, and sentences on what it leaves out."""
    lanes = choose_lanes(run.threads, findings)
    shape = (min(2000, _MAX_AVERAGES // len(lanes)), *run.watched)
    everything, exact = LaneBins(run, lanes, *shape), LaneBins(run, lanes, *shape)
    waits, others = LongestIntervals(MAX_INTERVALS), LongestIntervals(MAX_INTERVALS)
    for batch in run.intervals():
        own = everything.add(batch)
        is_wait = np.isin(own["state"], legend.WAITS)
        waits.add(own[is_wait])
        others.add(own[~is_wait])
    kept = exact.add(np.concatenate([waits.intervals(), others.intervals()]))
    simplified = len(kept) < waits.seen + others.seen
    averages = _averages(everything.shares(), exact.shares())
    usual = _usual_stacks(run, kept)
    # `kept` starts with the longest waits, so theirs are the last stacks to go.
    wanted = list(dict.fromkeys([*(site for site, _ in usual.values()), *kept["site"].tolist()]))
    sites = wanted[:MAX_STACKS]
    lines: dict[StackLine, int] = {}
    stacks = {
        site: [lines.setdefault(line, len(lines)) for line in stack_lines(run.sites[site].frames, 20)]
        for site in sites
    }
    locks = [lock for lock in dict.fromkeys(kept["lock"].tolist()) if lock != NOBODY]
    kept = kept[np.argsort(kept["start"], kind="stable")]
    names = distinct_names(run)
    processes = dict.fromkeys(thread.process for thread in lanes)
    windows = {level: watched(run, level) for level in (Level.WAITS, Level.GIL)}
    by_site = set(
        kept[np.isin(kept["state"], (State.WORLD_STOPPED, State.WAIT_OTHER))][["state", "site"]].tolist()
    )
    data = {
        "origin": run.watched[0],
        "end": run.watched[1],
        "longWaitNs": legend.LONG_WAIT_NS,
        "codes": {state.name: state.value for state in State},
        "body": [state.value for state in legend.BODY],
        "strip": [state.value for state in legend.STRIP],
        "states": {state.value: asdict(look) for state, look in legend.STATES.items()},
        "looks": {name: asdict(getattr(legend, name)) for name in ("OFF_GIL", "UNWATCHED", "LOST", "UNSEEN")},
        "processes": {process: _process(run, process, windows) for process in processes},
        "threads": {
            t: _name(names[t]) for t in {*kept["holder"].tolist(), *(t.id for t in lanes)} - {NOBODY}
        },
        "lanes": [
            {"id": thread.id, "process": thread.process, "start": thread.start, "end": thread.end}
            | _columns(kept[kept["thread"] == thread.id])
            | {"averages": base64.b64encode(averages[number].tobytes()).decode() if simplified else ""}
            for number, thread in enumerate(lanes)
        ],
        "locks": {lock: _name(run.locks[lock].name) for lock in locks[:MAX_LOCK_NAMES]},
        "activities": {
            site: _name(legend.activity(run, State(code), NOBODY, site)) for code, site in by_site if site
        },
        "usualStacks": {",".join(map(str, key)): found for key, found in usual.items()},
        "stacks": stacks,
        "lines": list(lines),
        "markers": [asdict(marker) for marker in markers(run, findings)[:500]],
    }
    notes = []
    if simplified:
        notes.append(
            f"Simplified: the {len(kept):,} longest of {waits.seen + others.seen:,} intervals are exact."
            " The others are drawn as averages and can't be clicked. A Perfetto export has them."
        )
    if len(lanes) < len(run.threads):
        notes.append(f"Simplified: only the {len(lanes)} busiest of {len(run.threads):,} threads are drawn.")
    if len(sites) < len(wanted):
        notes.append(f"Simplified: {len(sites):,} of {len(wanted):,} stacks are kept, for the longest waits.")
    if len(locks) > MAX_LOCK_NAMES:
        notes.append(f"Simplified: {MAX_LOCK_NAMES:,} of {len(locks):,} locks are named on the timeline.")
    return data, notes


def _name(name: str) -> str:
    return clip(safe(name), 120)


def _columns(intervals: Table) -> dict[str, Any]:
    return {
        "starts": np.diff(intervals["start"], prepend=0).tolist(),
        "lengths": (intervals["end"] - intervals["start"]).tolist(),
        **{f"{name}s": intervals[name].tolist() for name in ("state", "lock", "site", "holder")},
    }


def _averages(everything: Floats, exact: Floats) -> np.typing.NDArray[np.uint8]:
    """Returns the dropped intervals, in 255ths of the time that the exact ones leave free in each bin."""
    free = 1 - exact
    free[:, list(legend.BODY)] = 1 - exact[:, list(legend.BODY)].sum(axis=1, keepdims=True)
    return np.round(255 * np.clip((everything - exact) / np.maximum(free, 1e-6), 0, 1)).astype(np.uint8)


def _usual_stacks(run: Run, kept: Table) -> dict[tuple[int, int, int], tuple[int, bool]]:
    """Returns each (lock, waiter, holder)'s most blamed stack, and whether it was seen during a hold."""
    shown = set(zip(kept["lock"].tolist(), kept["thread"].tolist(), strict=True))
    usual: dict[tuple[int, int, int], tuple[int, bool]] = {}
    for row in run.blame:
        if row.holder is not None and row.site and (row.lock, row.waiter) in shown and len(usual) < 20_000:
            usual.setdefault((row.lock, row.waiter, row.holder), (row.site, row.basis is Basis.DURING))
    return usual


def _process(run: Run, process: int, windows: dict[Level, Stretches]) -> dict[str, Any]:
    gaps: dict[bool, list[tuple[int, int]]] = defaultdict(list)
    for gap in sorted(run.gaps, key=lambda gap: gap.start):
        if gap.process == process:
            gaps[gap.lost > 0].append((gap.start, gap.end))
    return {
        "title": _name(process_title(run, process)),
        "waits": _thinned(windows[Level.WAITS][process], widen=False),
        "holds": _thinned(windows[Level.GIL][process], widen=False),
        "LOST": _thinned(gaps[True], widen=True),
        "UNSEEN": _thinned(gaps[False], widen=True),
    }


def _thinned(stretches: list[tuple[int, int]], *, widen: bool) -> list[tuple[int, int]]:
    """Returns at most _MAX_STRETCHES stretches, so that less seems watched and never more.

    Gaps are joined, with `widen`, and watched stretches are left out.
    """
    step = -(-len(stretches) // _MAX_STRETCHES) or 1
    if not widen:
        return stretches[::step]
    groups = (stretches[index : index + step] for index in range(0, len(stretches), step))
    return [(group[0][0], max(end for _, end in group)) for group in groups]
