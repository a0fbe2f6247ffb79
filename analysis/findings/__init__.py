"""The detectors, one module for each kind of finding, and which finding explains which."""

from __future__ import annotations

from ..model import Run
from .finding import KINDS, SEVERITIES, Edge, Evidence, Finding, Severity
from .hangs import find_hangs
from .kinds import (
    blocked_holding_gil,
    crash,
    critical_section_suspended,
    deadlock,
    fork_with_lock_held,
    gil_convoy,
    gil_hog,
    gil_reenabled,
    lock_order_inversion,
    teardown_gil_use,
)
from .merge import merge

__all__ = ["KINDS", "SEVERITIES", "Edge", "Evidence", "Finding", "Severity", "find_all"]


def find_all(run: Run) -> list[Finding]:
    """Every finding, the worst first."""
    after_fork, at_exit, others = [], [], []
    forked = {child for mark in run.rare_events for child in mark.children}
    for hang in find_hangs(run):
        if fork_with_lock_held.explains(run, hang, forked):
            after_fork.append(hang)
        elif teardown_gil_use.explains_hang(hang):
            at_exit.append(hang)
        else:
            others.append(hang)
    crashes = crash.find_crashes(run)
    late = teardown_gil_use.explained_crashes(run, crashes)
    explained = {each.process for each in late}

    deadlocks = list(deadlock.find(run, others))
    fatal = [
        *deadlocks,
        *fork_with_lock_held.find(run, after_fork),
        *teardown_gil_use.find(run, at_exit, late),
    ]
    hung = [finding for finding in fatal if finding.severity == "error"]
    stuck_exits = [set(finding.locks) for finding in hung if finding.kind == teardown_gil_use.KIND]
    return merge(
        run,
        [
            *fatal,
            *crash.find(run, [each for each in crashes if each.process not in explained]),
            *(
                each
                for each in lock_order_inversion.find(run, deadlocks)
                if set(each.locks) not in stuck_exits
            ),
            *critical_section_suspended.find(run),
            *blocked_holding_gil.find(run, hung),
            *gil_hog.find(run, hung),
            *gil_convoy.find(run),
            *gil_reenabled.find(run),
        ],
    )
