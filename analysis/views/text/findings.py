"""Findings as text: what happened, each side's stacks, what to change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from ...findings import Evidence, Finding
from ...model import Run
from ...words import clip, counted, duration
from .page import Page
from .watched import several

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "dim"}
IN_FULL = 8  # warnings beyond this many take one line each
IN_A_LINE = 20
INFO_LINES = 5
SIDES = 4
FRAMES = 30  # shared among a finding's stacks


def write_findings(page: Page, run: Run, findings: Sequence[Finding]) -> None:
    errors, warnings, infos = ([f for f in findings if f.severity == severity] for severity in STYLES)
    room = len(warnings) if page.full_stacks else IN_FULL
    for finding in (*errors, *warnings[:room]):
        write_finding(page, run, finding)
    page.gap()
    _briefly(page, warnings[room:], IN_A_LINE)
    if page.full_stacks:
        for finding in infos:
            write_finding(page, run, finding)
    else:
        _briefly(page, infos, INFO_LINES)


def _briefly(page: Page, findings: Sequence[Finding], limit: int) -> None:
    """One line each while they are few, else a count of each kind."""
    if len(findings) <= limit:
        for finding in findings:
            head = f"{finding.severity} {finding.id}"
            room = page.width - len(head) - 2
            summary = finding.summary if len(finding.summary) <= room else f"{finding.summary[: room - 1]}…"
            page.line((head, STYLES[finding.severity]), "  ", summary)
        return
    for (severity, kind), number in Counter((f.severity, f.kind) for f in findings).items():
        page.line((f"{severity} {kind}", STYLES[severity]), f"  {number:,} more: see --full-stacks or --json")


def write_finding(page: Page, run: Run, finding: Finding) -> None:
    facts = [f"id {finding.id}"]
    if several(run) and finding.processes:
        shown = finding.evidence[0].process if finding.evidence else finding.processes[0]
        facts.append(f"in {clip(run.processes[shown].label, 50)}")
    if finding.time is not None and finding.time > 0 and any(header.level for header in run.headers):
        facts.append(f"at {duration(finding.time)}")
    if finding.count > 1:
        facts.append(f"seen {counted(finding.count, 'time')}")
    page.gap()
    title = f"{finding.severity.upper()} {finding.kind}"
    page.line((title, STYLES[finding.severity]), "  ", (", ".join(facts), "dim"))
    page.prose(finding.summary, "bold")
    sides = [list(side) for _, side in groupby(finding.evidence, lambda item: item.side)]
    shown_sides = sides if page.full_stacks else sides[:SIDES]
    limit = min(max(FRAMES // max(sum(map(len, shown_sides)), 1), 7), 14)
    for side in shown_sides:
        page.gap()
        for before, item in zip((None, *side), side, strict=False):
            _write_evidence(page, item, before, limit)
    if len(sides) > len(shown_sides):
        page.prose(f"… and {counted(len(sides) - SIDES, 'more side')}: see --full-stacks", "dim")
    page.gap()
    for note in finding.notes:
        page.prose(note)
    page.prose(finding.advice, lead=("What to change: ", "bold green"))


def _write_evidence(page: Page, item: Evidence, before: Evidence | None, limit: int) -> None:
    if before and before.thread_id == item.thread_id:
        page.line(f"and {item.role}:", indent=2)
    else:
        page.line((item.thread, "bold"), (f" (tid {item.tid})", "dim"), f" {item.role}:", indent=2)
    page.stack(item.stack, item.marked, cut=item.cut, limit=limit)
