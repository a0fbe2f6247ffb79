"""Chooses what the page's script draws: the longest intervals exactly, and the rest as averages."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from ....tracefile.levels import Level
from ....tracefile.recording import Table
from ....tracefile.records import Frame
from ...findings.finding import Finding
from ...findings.waiting import DELIBERATE
from ...model import INTERVAL, NOBODY, SAMPLE, Run, State
from ...stacks import own_frame
from ...timeline.rows import tuples
from ...words import clip, safe
from ..lanes import legend
from ..lanes.bins import Floats, LongestIntervals
from ..lanes.choice import choose_labels, choose_lanes, distinct_names, markers, process_title, summed_notes
from ..lanes.measure import LaneBins, Stretches, watched
from .findings import MAX_FINDINGS
from .focus import Focus
from .markup import StackLine, stack_lines
from .tables import lock_name
from .wait_parts import WaitParts

MAX_INTERVALS = 60_000  # of waits, and as many again of the rest
MAX_STACKS = 3_000
MAX_LOCK_NAMES = 10_000
_MAX_SAMPLES = 40_000
_MAX_LABELS = 20_000
_MAX_AVERAGES = 200_000  # over all lanes
_MAX_STRETCHES = 2_000  # of each process and type


def timeline_data(run: Run, findings: Sequence[Finding]) -> tuple[dict[str, Any], list[str]]:
    """Returns the timeline's data, and sentences on what it leaves out."""
    lanes = choose_lanes(run.threads, findings)
    shape = (min(2000, _MAX_AVERAGES // len(lanes)), *run.watched)
    everything, exact = LaneBins(run, lanes, *shape), LaneBins(run, lanes, *shape)
    waits, others = LongestIntervals(MAX_INTERVALS), LongestIntervals(MAX_INTERVALS)
    focus = Focus(findings[:MAX_FINDINGS])
    for batch in run.intervals():
        own = everything.add(batch)
        is_wait = np.isin(own["state"], (*legend.WAITS, State.WAIT_OTHER))
        waits.add(own[is_wait])
        others.add(own[~is_wait])
        focus.add(own)
    kept = np.concatenate([waits.intervals(), others.intervals()])
    is_whole = len(kept) == waits.seen + others.seen and len(lanes) == len(run.threads)
    kept = _with_more(kept, focus.intervals())
    for_locks = kept[np.isin(kept["state"], legend.WAITS) & (kept["lock"] != NOBODY)]
    parts = WaitParts(run, for_locks)
    for batch in [kept] if is_whole else run.intervals():
        parts.add(batch)
    kept = exact.add(_with_more(kept, parts.explaining.intervals()))
    simplified = len(kept) < waits.seen + others.seen
    averages = _averages(everything.shares(), exact.shares())
    samples = _samples(
        run, np.concatenate([focus.intervals(), waits.intervals(), kept[kept["state"] == State.HOLD_GIL]])
    )
    # `kept` and `samples` start with those of the longest waits, so theirs are the last stacks to go.
    mixed = zip_longest(kept["site"].tolist(), samples["site"].tolist(), fillvalue=0)
    wanted = list(dict.fromkeys(chain(focus.intervals()["site"].tolist(), *mixed)))
    sites = wanted[:MAX_STACKS]
    samples = np.sort(samples, order="time")
    parts_of = dict(zip(for_locks.tolist(), tuples(*parts.held_and_free()), strict=True))
    labels = choose_labels(run, lanes, *run.watched, _MAX_LABELS)
    label_numbers = {site: number for number, site in enumerate(dict.fromkeys(labels["site"].tolist()))}
    lines: dict[StackLine, int] = {}
    stacks = {
        site: [lines.setdefault(line, len(lines)) for line in _lines(run.sites[site].frames)]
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
        "looks": {
            name: asdict(getattr(legend, name))
            for name in ("OFF_GIL", "UNWATCHED", "LABEL", "LOST", "UNSEEN")
        },
        "processes": {process: _process(run, process, windows) for process in processes},
        "threads": {
            t: _name(names[t]) for t in {*kept["holder"].tolist(), *(t.id for t in lanes)} - {NOBODY}
        },
        "lanes": [
            {"id": thread.id, "process": thread.process, "start": thread.start, "end": thread.end}
            | _columns(kept[kept["thread"] == thread.id], parts_of)
            | _sample_columns(samples[samples["thread"] == thread.id])
            | {"labels": _label_rows(labels[labels["thread"] == thread.id], label_numbers)}
            | {"averages": base64.b64encode(averages[number].tobytes()).decode() if simplified else ""}
            for number, thread in enumerate(lanes)
        ],
        "locks": {lock: _name(lock_name(run, run.locks[lock])) for lock in locks[:MAX_LOCK_NAMES]},
        "activities": {
            site: _name(legend.activity(run, State(code), NOBODY, site)) for code, site in by_site if site
        },
        "deliberate": [
            site for _, site in by_site if (need := run.sites[site].need) and need.resource in DELIBERATE
        ],
        "labels": [_name(run.sites[site].text or "") for site in label_numbers],
        "findings": (foci := focus.of_findings()),
        "stacks": stacks,
        "lines": list(lines),
        "markers": [asdict(marker) for marker in markers(run, _flagged(findings, foci))[:500]],
    }
    notes = summed_notes(run)
    if simplified:
        notes.append(
            f"Simplified: the {len(kept):,} longest of {waits.seen + others.seen:,} intervals are exact."
            " The others are drawn as averages and can't be clicked."
        )
    if len(lanes) < len(run.threads):
        notes.append(f"Simplified: only the {len(lanes)} busiest of {len(run.threads):,} threads are drawn.")
    if len(sites) < len(wanted):
        notes.append(f"Simplified: {len(sites):,} of {len(wanted):,} stacks are kept, for the longest waits.")
    if len(labels) < len(run.labels):
        notes.append(f"Simplified: {len(labels):,} of {len(run.labels):,} labels are drawn.")
    if len(locks) > MAX_LOCK_NAMES:
        notes.append(f"Simplified: {MAX_LOCK_NAMES:,} of {len(locks):,} locks are named on the timeline.")
    return data, notes


def _name(name: str) -> str:
    return clip(safe(name), 120)


def _lines(frames: Sequence[Frame]) -> list[StackLine]:
    own = own_frame(frames)
    return stack_lines(frames, 14, [frames.index(own)] if own else [])


def _with_more(kept: Table, more: Table) -> Table:
    """Returns the kept intervals, and after them those of `more` that they lack."""
    known = set(kept[np.isin(kept["start"], more["start"])].tolist())
    new = [row for row in dict.fromkeys(more.tolist()) if row not in known]
    return np.concatenate([kept, np.array(new, INTERVAL)])


def _samples(run: Run, intervals: Table) -> Table:
    """Returns the samples from during these intervals. Those of the first come first, and go last."""
    # Each piece of time is ranked by the first of the intervals that covers it.
    edges = np.unique(np.append(intervals["start"], intervals["end"] + 1))
    ranks = np.full(len(edges) + 1, len(intervals))
    pieces = tuples(*(np.searchsorted(edges, intervals[edge], "right") for edge in ("start", "end")))
    for rank, (first, last) in reversed(list(enumerate(pieces))):
        ranks[first : last + 1] = rank
    kept: Table = np.empty(0, SAMPLE)
    for batch in run.samples():
        kept = np.concatenate([kept, batch])
        rank_of = ranks[np.searchsorted(edges, kept["time"], "right")]
        kept = kept[np.argsort(rank_of, kind="stable")[: min(_MAX_SAMPLES, (rank_of < len(intervals)).sum())]]
    return kept


def _flagged(findings: Sequence[Finding], foci: Sequence[dict[str, Any] | None]) -> list[Finding]:
    """Returns the findings with the times at which their intervals show that they began."""
    return [
        replace(each, time=focus["time"]) if focus else each for each, focus in zip_longest(findings, foci)
    ]


def _sample_columns(samples: Table) -> dict[str, Any]:
    return {
        "sampleTimes": np.diff(samples["time"], prepend=0).tolist(),
        "sampleSites": samples["site"].tolist(),
    }


def _label_rows(spans: Table, numbers: dict[int, int]) -> list[list[tuple[int, int, int]]]:
    """Returns the start, the end and the name's number of a thread's labels, in one list for each depth."""
    return [
        [(start, end, numbers[site]) for start, end, _, site, _ in spans[spans["depth"] == depth].tolist()]
        for depth in np.unique(spans["depth"])
    ]


def _columns(intervals: Table, parts_of: dict[tuple[int, ...], tuple[int, ...]]) -> dict[str, Any]:
    rows = enumerate(intervals.tolist())
    return {
        "parts": {index: parts for index, row in rows if any(parts := parts_of.get(row, ()))},
        "starts": np.diff(intervals["start"], prepend=0).tolist(),
        "lengths": (intervals["end"] - intervals["start"]).tolist(),
        **{f"{name}s": intervals[name].tolist() for name in ("state", "lock", "site", "holder")},
    }


def _averages(everything: Floats, exact: Floats) -> np.typing.NDArray[np.uint8]:
    """Returns the dropped intervals, in 255ths of the time that the exact ones leave free in each bin."""
    free = 1 - exact
    free[:, list(legend.BODY)] = 1 - exact[:, list(legend.BODY)].sum(axis=1, keepdims=True)
    return np.round(255 * np.clip((everything - exact) / np.maximum(free, 1e-6), 0, 1)).astype(np.uint8)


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
