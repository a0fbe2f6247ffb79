"""What every view needs to open with the verdict: its tone, its first words, and the finding behind it."""

from __future__ import annotations

import re
from typing import Literal

from ...findings import Finding
from ...findings.verdict import Verdict
from ...report import Report
from .watched import caveats

STUCK = ("hung", "stalled")
LASTING_NS = 1_000_000_000  # a shorter wait may be only the time between a dump's snapshots
_OPENING = re.compile(r".{0,58}?[.:](?= |$)")  # it fits the first line of the narrowest terminal


def tone(report: Report) -> Literal["error", "warning", "plain", "good"]:
    """Returns how to color the verdict. It is good only if nothing is wrong and nothing was missed."""
    state = report.verdict.state
    if state in ("hung", "crashed"):
        return "error"
    if state in ("stalled", "limited"):
        return "warning"
    return "good" if state == "healthy" and not _has_doubts(report) else "plain"


def _has_doubts(report: Report) -> bool:
    """Returns whether a job that seems healthy has a finding, a caveat, a death or a lasting wait."""
    return (
        any(finding.severity != "info" for finding in report.findings)
        or any(caveats(report.run))
        or any(process.python and (process.own_exit or 0) < 0 for process in report.run.processes)
        or any(n.runs_python and not n.idle and n.age_ns >= LASTING_NS for n in report.threads_to_list())
    )


def split(verdict: Verdict) -> tuple[str, str]:
    """Returns the verdict's first words, such as "The job is hung.", and the rest of it."""
    opening = match[0] if (match := _OPENING.match(verdict.summary)) else ""
    return opening, verdict.summary[len(opening) :]


def cause(report: Report) -> Finding | None:
    """Returns the finding whose summary the verdict quotes. A view shows it first, without that summary."""
    serious = (finding for finding in report.findings if finding.severity != "info")
    return next((finding for finding in serious if finding.summary in report.verdict.summary), None)


def ends_stuck(report: Report) -> bool:
    """Returns whether the job is hung, or has stalled and had not run to its end since."""
    state = report.verdict.state
    return state == "hung" or (state == "stalled" and bool(report.threads_to_list()))
