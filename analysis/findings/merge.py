"""One bug is one finding: those with one id are merged, across threads, processes and traces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ..model import Run
from ..words import counted, listed
from .finding import Finding


def merge(run: Run, findings: Iterable[Finding]) -> list[Finding]:
    """Merges the findings of one kind, and returns them with the costliest first."""
    groups: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.id].append(finding)
    merged = [_merged(run, group) for group in groups.values()]
    return sorted(merged, key=lambda f: (-(f.cost_ns or 0), _is_long_or_without_gil(f), f.time or 0, f.id))


def _is_long_or_without_gil(finding: Finding) -> bool:
    """A cycle of the GIL and one other lock is the likeliest to close, so it goes first."""
    if not finding.cycle:
        return finding.kind == "lock-order-inversion"
    return len(finding.cycle) > 2 or "GIL" not in finding.locks


def _merged(run: Run, group: list[Finding]) -> Finding:
    shown = max(group, key=lambda finding: (finding.rank, finding.cost_ns or 0))
    # A process where the same code did no harm is not one that it occurred in.
    alike = [finding for finding in group if finding.rank == shown.rank]
    processes = tuple(sorted({process for finding in alike for process in finding.processes}))
    costs = [finding.cost_ns for finding in alike if finding.cost_ns is not None]
    is_one_event = shown.job_state in ("hung", "stalled") or bool(shown.cycle)
    spread = (
        "" if is_one_event and len(shown.processes) == len(processes) > 1 else _where_seen(run, processes)
    )
    return replace(
        shown,
        processes=processes,
        merged_ids=tuple(sorted({id for finding in group for id in finding.merged_ids})),
        unrated=next((f.unrated for f in group if f.unrated), "") * (shown.severity != "error"),
        also_kinds=tuple(sorted({kind for finding in group for kind in finding.also_kinds})),
        count=sum(finding.count for finding in alike),
        cost_ns=sum(costs) if costs else None,
        notes=(*shown.notes, spread) if spread else shown.notes,
    )


def _where_seen(run: Run, processes: tuple[int, ...]) -> str:
    """Returns a sentence on which ranks or processes a finding occurred in, or nothing if there is one."""
    ranks = {process.rank for process in run.processes if process.rank is not None}
    hit = {rank for process in processes if (rank := run.processes[process].rank) is not None}
    if hit and len(ranks) > 1:
        if hit == ranks:
            return f"Seen on all {len(ranks)} ranks."
        if len(hit) <= len(ranks - hit):
            return f"Seen only on {_ranks(hit)}, of {len(ranks)} ranks."
        return f"Seen on every rank but {_ranks(ranks - hit)}."
    if len(processes) > 1:
        labels = listed(run.processes[process].label for process in processes)
        return f"Seen in {counted(len(processes), 'process', 'processes')}: {labels}."
    return ""


def _ranks(ranks: set[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {listed(map(str, sorted(ranks)), 8)}"
