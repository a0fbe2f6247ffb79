"""The list of every kind of finding, and the loop that runs their detectors."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter
from importlib import import_module

from ...tracefile.resources import DEFAULT_STALL_S
from ..model import Run
from . import kinds
from .crashes import find_crashes
from .detector import Context, Detector
from .finding import Finding
from .labels import with_labels
from .merge import merge
from .waits.hangs import find_hangs
from .waits.moments import Moments

# These are modules of kinds/. Among findings of one severity, a report shows the kinds in this order.
_MODULES = (
    "deadlock",
    "process_died",
    "fork_lost_threads",
    "lock_order_inversion",
    "teardown_gil_use",
    "crash",
    "fork_with_lock_held",
    "exit_blocked",
    "stall",
    "event_loop_blocked",
    "pool_starved",
    "critical_section_suspended",
    "blocked_holding_gil",
    "gil_hog",
    "gil_convoy",
    "cpu_starved",
    "gil_reenabled",
)

DETECTORS: tuple[Detector, ...] = tuple(
    import_module(f".{name}", kinds.__name__).DETECTOR for name in _MODULES
)
KINDS = tuple(detector.kind for detector in DETECTORS)


def find_all(
    run: Run,
    detectors: Sequence[Detector] = DETECTORS,
    *,
    stall_s: float = DEFAULT_STALL_S,
    moments: Moments | None = None,
) -> list[Finding]:
    """Returns every finding, the worst first. A detector runs after all those that can explain it."""
    explainers = {one: [other for other in detectors if other.can_explain(one)] for one in detectors}
    moments = moments or Moments(run)
    context = Context(
        moments=moments,
        stall_ns=int(stall_s * 1e9),
        hangs=find_hangs(run, moments),
        crashes=find_crashes(run),
    )
    found: dict[Detector, list[Finding]] = {}
    for detector in TopologicalSorter(explainers).static_order():
        earlier = (finding for explainer in explainers[detector] for finding in found[explainer])
        context.explanations = [
            finding for finding in earlier if finding.severity == "error" or is_hang(finding)
        ]
        found[detector] = list(detector.find(run, context))
    merged = [with_labels(run, finding) for each in detectors for finding in merge(run, found[each])]
    return sorted(merged, key=lambda finding: -finding.rank)


def is_hang(finding: Finding) -> bool:
    """Returns whether the finding means that its processes are hung."""
    return finding.job_state == "hung"
