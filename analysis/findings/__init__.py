"""The detectors, one module for each kind of finding, and which finding explains which."""

from __future__ import annotations

from ..model import Run
from . import blocked, convoy, crash, deadlock, fork, hog, inversion, reenabled, suspended, teardown
from .finding import KINDS, SEVERITIES, Edge, Evidence, Finding, Severity
from .hangs import find_hangs
from .merge import merge

__all__ = ["KINDS", "SEVERITIES", "Edge", "Evidence", "Finding", "Severity", "find_all"]


def find_all(run: Run) -> list[Finding]:
    """Every finding, the worst first."""
    after_fork, at_exit, others = [], [], []
    forked = {child for mark in run.rare_events for child in mark.children}
    for hang in find_hangs(run):
        if fork.explains(run, hang, forked):
            after_fork.append(hang)
        elif teardown.explains_hang(hang):
            at_exit.append(hang)
        else:
            others.append(hang)
    crashes = crash.find_crashes(run)
    late = teardown.explained_crashes(run, crashes)
    explained = {each.process for each in late}

    deadlocks = list(deadlock.find(run, others))
    fatal = [*deadlocks, *fork.find(run, after_fork), *teardown.find(run, at_exit, late)]
    hung = [finding for finding in fatal if finding.severity == "error"]
    stuck_exits = [set(finding.locks) for finding in hung if finding.kind == teardown.KIND]
    return merge(
        run,
        [
            *fatal,
            *crash.find(run, [each for each in crashes if each.process not in explained]),
            *(each for each in inversion.find(run, deadlocks) if set(each.locks) not in stuck_exits),
            *suspended.find(run),
            *blocked.find(run, hung),
            *hog.find(run, hung),
            *convoy.find(run),
            *reenabled.find(run),
        ],
    )
