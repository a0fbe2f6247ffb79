"""The findings on the page: each with its cycle drawn, its sides next to each other, and what to change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ...findings.finding import Edge, Evidence, Finding
from ...model import Run
from ...naming import thread_ids, thread_phrase, thread_title
from ...report import Report
from ...words import duration, listed, safe
from ..lanes.choice import has_timeline
from ..sections import verdict, watched
from ..sections.evidence import role
from .markup import Markup, cycle, stack, tag

MAX_FINDINGS = 60
MAX_EVIDENCE = 12


def findings_section(report: Report) -> list[Markup]:
    run, findings = report.run, report.findings
    cause = verdict.cause(report)
    numbered = sorted(enumerate(findings[:MAX_FINDINGS], 1), key=lambda pair: pair[1] is not cause)
    parts = [
        _finding(run, number, finding, with_summary=finding is not cause) for number, finding in numbered
    ]
    if len(findings) > MAX_FINDINGS:
        parts.append(tag("p.notice", f"{len(findings) - MAX_FINDINGS:,} more findings are not on this page."))
    if not findings:
        parts.append(tag("p", "None."))
    if report.suppressed:
        parts.append(tag("p", f"Suppressed: {listed(finding.id for finding in report.suppressed)}."))
    return [
        tag("p.notice", id="hidden-findings"),
        *parts,
        tag("p.faint", "What was watched. ", " ".join(watched.coverage(run))),
    ]


def _finding(run: Run, number: int, finding: Finding, *, with_summary: bool) -> Markup:
    facts = [finding.id]
    if watched.several_processes(run):
        facts.append(f"in {listed(run.processes[process].label for process in finding.processes)}")
    if finding.cost_ns:
        facts.append(f"cost others {duration(finding.cost_ns)}")
    heading = (
        tag("span.badge", finding.severity),
        f"{number}. {finding.kind}",
        tag("span.faint", " · ".join(facts)),
    )
    parts = [tag("summary", *heading), *[tag("p", finding.summary)] * with_summary]
    if finding.cycle:
        drawing = cycle(_named_cycle(run, finding), only_locks=len(finding.locks) >= len(finding.cycle))
        parts.append(tag("div.wide", drawing))
    evidence = sorted(finding.evidence[:MAX_EVIDENCE], key=lambda each: each.side)
    parts.append(
        tag("div.sides", *(_side(run, list(side)) for _, side in groupby(evidence, lambda each: each.side)))
    )
    if len(finding.evidence) > MAX_EVIDENCE:
        parts.append(tag("p.faint", "Its other stacks are not on this page."))
    parts += [tag("p.note", note) for note in finding.notes]
    parts.append(tag("p.advice", tag("b", "What to change: "), finding.advice))
    buttons = [tag("button.copy", "Copy")]
    if finding.time is not None and finding.time >= run.start and has_timeline(run):
        buttons.insert(0, tag("button", "Show on the timeline", data_finding=number - 1))
    parts.insert(1, tag("p.buttons.scripted", *buttons))
    texts = {"data_title": f"{finding.severity} {finding.id}", "data_summary": safe(finding.summary)}
    return tag(
        f"details.finding.{finding.severity}",
        *parts,
        **texts,
        **({} if finding.severity == "info" else {"open": ""}),
    )


def _named_cycle(run: Run, finding: Finding) -> Sequence[Edge]:
    """Returns the finding's cycle. One across processes says which is which, as each has a MainThread."""
    if len({item.process for item in finding.evidence}) < 2:
        return finding.cycle
    names = {
        (item.side, item.thread): thread_phrase(run, run.threads[item.thread_id])
        for item in finding.evidence
        if item.thread_id is not None
    }
    return [replace(e, thread=names.get((side, e.thread), e.thread)) for side, e in enumerate(finding.cycle)]


def _side(run: Run, evidence: Sequence[Evidence]) -> Markup:
    parts = []
    for before, each in zip((None, *evidence), evidence, strict=False):
        process = run.processes[each.process]
        ids = "" if process.is_only_python else f"({thread_ids(process, each.tid)}) "
        title = thread_title(process, each.thread, each.tid)
        parts.append(tag("h3", title, " ", tag("span.role", ids + role(each, before))))
        parts.append(stack(each.stack, each.marked, cut=each.cut))
    return tag("div.side", *parts)
