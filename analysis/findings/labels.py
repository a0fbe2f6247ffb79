"""Gives each piece of a finding's evidence the `gilscope.label` that was active for it."""

from __future__ import annotations

from dataclasses import replace

from ..model import Run
from .finding import Finding


def with_labels(run: Run, finding: Finding) -> Finding:
    if not len(run.labels):
        return finding
    labelled = (
        item if item.thread_id is None else replace(item, label=label_at(run, item.thread_id, item.time))
        for item in finding.evidence
    )
    return replace(finding, evidence=tuple(labelled))


def label_at(run: Run, thread: int, time: int | None) -> str | None:
    """Returns the innermost label that was active for a thread at that time.

    A thread without one gets that of its process's main thread, or else of a parent process's.
    """
    if time is None or not len(run.labels):
        return None
    active = run.labels[(run.labels["start"] <= time) & (time <= run.labels["end"])]
    by_thread = {own: site for _, own, site in sorted(active[["depth", "thread", "site"]].tolist())}
    by_process = {
        run.threads[id].process: site
        for id, site in by_thread.items()
        if run.threads[id].tid == run.process_of(id).pid
    }
    site, process = by_thread.get(thread), run.process_of(thread)
    for _ in run.processes:  # a damaged trace may have a cycle of parents
        site = site or by_process.get(process.id)
        if site or process.parent is None:
            break
        process = run.processes[process.parent]
    return run.sites[site].text if site else None
