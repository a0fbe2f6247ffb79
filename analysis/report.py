"""Makes a Report, which is all that a view needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..base.errors import GilscopeError
from ..tracefile.recording import Recording
from .findings import Finding, find_all
from .findings.standstill import Standstill, find_standstill
from .findings.suppress import Suppressions
from .model import Run
from .run import analyze


@dataclass(frozen=True, slots=True)
class Report:
    """A Run with its findings, of which those that the user suppressed are kept apart."""

    run: Run
    findings: list[Finding]  # the worst first
    suppressed: list[Finding]

    def standstill(self) -> Standstill:
        """Returns the processes that ended hung or standing still."""
        return find_standstill(self.run, (*self.findings, *self.suppressed))


def build(
    recordings: Sequence[Recording],
    suppressions: Suppressions | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Analyzes recordings and finds their bugs. That takes milliseconds where there are no events."""
    try:
        return from_run(analyze(recordings, progress), suppressions)
    except MemoryError:
        raise GilscopeError(
            "There is not enough memory to analyze this trace.",
            "Read it on a machine with more, or record less with --duration or --keep-last.",
        ) from None


def from_run(run: Run, suppressions: Suppressions | None = None) -> Report:
    """Returns the report of a Run that has already been analyzed."""
    report = Report(run, [], [])
    for finding in find_all(run):
        is_suppressed = suppressions is not None and suppressions.matches(finding)
        (report.suppressed if is_suppressed else report.findings).append(finding)
    return report
