"""Folded stacks for flame graphs, in nanoseconds: under `wait` where threads waited, under `blame` why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ... import stacks
from ...model import Cause, Run, State
from ...report import Report
from ...words import safe
from ..lanes.legend import WAITS
from ..outfile import write_view


def write(report: Report, path: Path) -> None:
    write_view(path, _folded(report.run))


def _folded(run: Run) -> Iterator[bytes]:
    lines: Counter[str] = Counter()
    for (_, lock, thread, site), ns in wait_totals(run, WAITS).items():
        lines[_line(run, "wait", lock, run.threads[thread].name, site)] += ns
    for row in run.blame:
        nobody = "[hand-off]" if row.cause is Cause.HANDOFF else "[holder not seen]"
        holder = run.holder_name(row) or nobody
        lines[_line(run, "blame", row.lock, holder, row.site)] += row.wait_ns
    yield "".join(f"{line} {ns}\n" for line, ns in sorted(lines.items()) if ns).encode()


def wait_totals(run: Run, states: Sequence[State]) -> Counter[tuple[int, int, int, int]]:
    """Returns the time spent in these states, by state, lock, thread and site."""
    totals: Counter[tuple[int, int, int, int]] = Counter()
    for batch in run.intervals():
        waits = batch[np.isin(batch["state"], states)]
        keys, which = np.unique(waits[["state", "lock", "thread", "site"]], return_inverse=True)
        sums = np.zeros(len(keys), np.int64)
        np.add.at(sums, which, waits["end"] - np.maximum(waits["start"], run.start))
        totals.update(dict(zip(keys.tolist(), sums.tolist(), strict=True)))
    return totals


def _line(run: Run, root: str, lock: int, thread: str, site: int) -> str:
    frames = run.sites[site].frames
    own = [frame for frame in frames if not stacks.is_plumbing(frame)] or frames
    process = [run.processes[run.locks[lock].process].label] if len(run.processes) > 1 else []
    names = [stacks.label(frame) if frame.python else stacks.function(frame) for frame in reversed(own)]
    # The format has no escape for its separator.
    return ";".join(
        safe(name).replace(";", ",") for name in (root, *process, run.locks[lock].name, thread, *names)
    )
