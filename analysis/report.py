"""Makes a Report, which is all that a view needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..base.errors import GilscopeError
from ..tracefile.recording import Recording
from ..tracefile.resources import DEFAULT_STALL_S
from .findings import Finding, find_all
from .findings.standstill import threads_to_list
from .findings.suppress import Suppressions
from .findings.verdict import Verdict, judge
from .findings.waits.graph import Node
from .findings.waits.moments import Moments
from .model import Run
from .run import analyze


@dataclass(frozen=True)
class Report:
    """A Run with its findings, of which those that the user suppressed are kept apart."""

    run: Run
    findings: list[Finding]  # the worst first
    suppressed: list[Finding]
    moments: Moments
    suppressions: Suppressions = field(default_factory=Suppressions)

    @cached_property
    def verdict(self) -> Verdict:
        everything = sorted([*self.findings, *self.suppressed], key=lambda finding: -finding.rank)
        return judge(self.run, everything, self.moments)

    def unmatched_rules(self) -> Suppressions:
        return self.suppressions.unmatched(self.suppressed)

    def threads_to_list(self) -> list[Node]:
        return threads_to_list(self.run, (*self.findings, *self.suppressed), self.moments)


def build(
    recordings: Sequence[Recording],
    suppressions: Suppressions | None = None,
    progress: Callable[[int, int], None] | None = None,
    *,
    stall_s: float = DEFAULT_STALL_S,
) -> Report:
    """Analyzes recordings and finds their bugs. That takes milliseconds where there are no events."""
    try:
        return from_run(analyze(recordings, progress), suppressions, stall_s=stall_s)
    except MemoryError:
        raise GilscopeError(
            "There is not enough memory to analyze this trace.",
            "Read it on a machine with more, or record less with --duration or --keep-last.",
        ) from None


def from_run(
    run: Run, suppressions: Suppressions | None = None, *, stall_s: float = DEFAULT_STALL_S
) -> Report:
    """Returns the report of a Run that has already been analyzed."""
    report = Report(run, [], [], Moments(run), suppressions or Suppressions())
    for finding in find_all(run, stall_s=stall_s, moments=report.moments):
        (report.suppressed if report.suppressions.matches(finding) else report.findings).append(finding)
    return report
