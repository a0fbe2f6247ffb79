"""What every view needs to open with the verdict: its tone, its first words, and the finding behind it."""

from __future__ import annotations

import re
from typing import Literal

from ...findings import Finding
from ...findings.verdict import Verdict
from ...report import Report
from .watched import caveats

STUCK = ("hung", "stalled")
_OPENING = re.compile(r".{0,58}?[.:](?= |$)")  # it fits the first line of the narrowest terminal


def tone(report: Report) -> Literal["error", "warning", "plain", "good"]:
    """Returns how to color the verdict. It is good only if nothing is wrong and nothing was missed."""
    state = report.verdict.state
    if state in ("hung", "crashed"):
        return "error"
    if state in ("stalled", "limited"):
        return "warning"
    has_doubts = any(finding.severity != "info" for finding in report.findings) or any(caveats(report.run))
    return "good" if state == "healthy" and not has_doubts else "plain"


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
