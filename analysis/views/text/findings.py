"""Findings as text: what happened, each side's stacks, what to change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from ...findings import Evidence, Finding
from ...model import Run
from ...naming import thread_ids, thread_title
from ...report import Report
from ...words import clip, counted, duration
from ..sections import verdict
from ..sections.evidence import role
from ..sections.watched import several_processes
from .terminal_writer import TerminalWriter

STYLES = {"error": "bold red", "warning": "bold yellow", "info": "dim"}
MAX_FULL_WARNINGS = 8  # warnings beyond this many take one line each
MAX_WARNING_LINES = 20
MAX_INFO_LINES = 5
MAX_SIDES = 4
MAX_FRAMES = 30  # shared among a finding's stacks


def write_findings(writer: TerminalWriter, report: Report) -> list[Evidence]:
    """Writes the findings, beginning with the one that the verdict tells of. Returns the evidence shown."""
    run, cause = report.run, verdict.cause(report)
    others = [finding for finding in report.findings if finding is not cause]
    errors, warnings, infos = ([f for f in others if f.severity == severity] for severity in STYLES)
    room = len(warnings) if writer.full_stacks else MAX_FULL_WARNINGS - bool(cause)
    shown = write_finding(writer, run, cause, with_summary=False) if cause else []
    for finding in (*errors, *warnings[:room]):
        shown += write_finding(writer, run, finding)
    writer.gap()
    _write_briefly(writer, warnings[room:], MAX_WARNING_LINES)
    if writer.full_stacks:
        for finding in infos:
            write_finding(writer, run, finding)
    else:
        _write_briefly(writer, infos, MAX_INFO_LINES)
    return shown


def _write_briefly(writer: TerminalWriter, findings: Sequence[Finding], limit: int) -> None:
    """Writes one line for each finding while they are few, and else a count of each kind."""
    if len(findings) <= limit:
        for finding in findings:
            head = f"{finding.severity} {finding.id}"
            room = writer.width - len(head) - 2
            summary = finding.summary if len(finding.summary) <= room else f"{finding.summary[: room - 1]}…"
            writer.line((head, STYLES[finding.severity]), "  ", summary)
        return
    for (severity, kind), number in Counter((f.severity, f.kind) for f in findings).items():
        writer.line(
            (f"{severity} {kind}", STYLES[severity]), f"  {number:,} more: see --full-stacks or --json"
        )


def write_finding(
    writer: TerminalWriter, run: Run, finding: Finding, *, with_summary: bool = True
) -> list[Evidence]:
    """Writes one finding, and returns the evidence that there was room for."""
    facts = [f"id {finding.id}"]
    if several_processes(run) and finding.processes:
        where = dict.fromkeys([item.process for item in finding.evidence] or finding.processes[:1])
        facts.append(
            f"in {clip(run.processes[min(where)].label, 50)}"
            if len(where) == 1
            else f"across {len(where)} processes"
        )
    if finding.time is not None and finding.time > 0 and any(header.level for header in run.headers):
        facts.append(f"at {duration(finding.time)}")
    if finding.count > 1:
        facts.append(f"seen {counted(finding.count, 'time')}")
    writer.gap()
    title = f"{finding.severity.upper()} {finding.kind}"
    writer.line((title, STYLES[finding.severity]), "  ", (", ".join(facts), "dim"))
    if with_summary:
        writer.prose(finding.summary, "bold")
    sides = [list(side) for _, side in groupby(finding.evidence, lambda item: item.side)]
    shown_sides = sides if writer.full_stacks else sides[:MAX_SIDES]
    limit = min(max(MAX_FRAMES // max(sum(map(len, shown_sides)), 1), 7), 14)
    for side in shown_sides:
        writer.gap()
        for before, item in zip((None, *side), side, strict=False):
            _write_evidence(writer, run, item, before, limit)
    if len(sides) > len(shown_sides):
        writer.prose(f"… and {counted(len(sides) - MAX_SIDES, 'more side')}: see --full-stacks", "dim")
    writer.gap()
    for note in finding.notes:
        writer.prose(note)
    writer.prose(finding.advice, lead=("What to change: ", "bold green"))
    return [item for side in shown_sides for item in side]


def _write_evidence(
    writer: TerminalWriter, run: Run, item: Evidence, before: Evidence | None, limit: int
) -> None:
    if before and before.thread_id == item.thread_id:
        writer.prose(f"and {role(item, before)}:")
    else:
        process = run.processes[item.process]
        title = thread_title(process, item.thread, item.tid)
        writer.prose(f" ({thread_ids(process, item.tid)}) {role(item)}:", lead=(title, "bold"))
    writer.stack(item.stack, item.marked, cut=item.cut, limit=limit)
