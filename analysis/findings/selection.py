"""Decides which findings --fail-on and --stop-on match, and whether a run passes. In doubt, it fails."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...base.errors import GilscopeError
from ..model import Run
from ..words import clip, counted, safe
from .finding import SEVERITIES, Finding
from .registry import KINDS
from .unread import unread


@dataclass(frozen=True, slots=True)
class Selection:
    """The kinds and the severity that the user gave to --fail-on or --stop-on."""

    kinds: frozenset[str] = frozenset()
    rank: int = len(SEVERITIES)  # a finding of this Finding.rank or more matches, whatever its kind

    def matches(self, finding: Finding) -> bool:
        # Healthy programs have info findings of most kinds, so a kind alone doesn't match those.
        is_of_kind = not self.kinds.isdisjoint((finding.kind, *finding.also_kinds))
        return finding.rank >= self.rank or (is_of_kind and finding.severity != "info")

    def ends_job(self, finding: Finding, stall_s: float) -> bool:
        """Whether --stop-on may end a job for a finding. Of a doubtful hang, only the wait is certain."""
        if finding.doubtful_for_ns is None:
            return self.matches(finding)
        as_stall = replace(finding, kind="stall", severity="warning", also_kinds=())
        return finding.doubtful_for_ns >= stall_s * 1e9 and self.matches(as_stall)

    def failures(self, run: Run, findings: Sequence[Finding]) -> list[str]:
        """Returns the reasons for an exit status of 1, as safe text. There are none if the run passes."""
        reasons = [f"{finding.severity} {finding.id}" for finding in findings if self.matches(finding)]
        reasons += [
            f"{finding.id} may be an error: {finding.unrated}"
            for finding in findings
            if finding.unrated
            and not self.matches(finding)
            and self.matches(replace(finding, severity="error"))
        ]
        if run.lost_events:
            reasons.append(f"{counted(run.lost_events, 'event')} lost, so a finding may be missing")
        if not run.complete:
            reasons.append("the trace is incomplete, so a finding may be missing")
        reasons += [f"{clause}, so a hang may have been missed" for clause in unread(run)]
        reasons += [f"{safe(p.label)} was not probed: {safe(p.problem)}" for p in run.processes if p.problem]
        reasons += [
            f"holds of Python's locks were missed in {safe(p.label)}, so a finding may be missing"
            for p in run.processes
            if p.missed_holds
        ]
        if not any(process.python or process.problem for process in run.processes):
            reasons.append("no Python interpreter was seen")
        return reasons


def parse(text: str, flag: str = "--fail-on") -> Selection:
    """Reads a comma list of kinds and severities. A severity means that or worse."""
    words = [word.strip().lower() for word in text.split(",")]
    for word in words:
        if word not in (*KINDS, *SEVERITIES):
            close = difflib.get_close_matches(word, (*KINDS, *SEVERITIES), 1)
            raise GilscopeError(
                f"{flag} doesn't know '{clip(safe(word), 40)}'."
                + (f" Did you mean {close[0]}?" if close else ""),
                f"Give a severity ({', '.join(SEVERITIES)}), or a comma list of kinds: {', '.join(KINDS)}.",
            )
    ranks = [rank for rank, severity in enumerate(SEVERITIES) if severity in words]
    return Selection(frozenset(words).intersection(KINDS), min(ranks, default=len(SEVERITIES)))
