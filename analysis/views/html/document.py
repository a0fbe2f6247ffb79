"""The HTML report: one file that needs no network. All but its timeline can be read without scripts."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from importlib.resources import files
from itertools import groupby
from pathlib import Path

from ...findings.finding import Edge, Evidence, Finding
from ...model import Run
from ...naming import thread_ids, thread_phrase, thread_title
from ...report import Report
from ...words import counted, duration, listed
from ..lanes.choice import has_timeline
from ..outfile import write_view
from ..sections import verdict, watched
from .html_writer import figure_sections, state_sections
from .markup import Markup, cycle, stack, tag
from .timeline_data import timeline_data

MAX_FINDINGS = 60
_MAX_EVIDENCE = 12


def write(report: Report, path: Path) -> None:
    write_view(path, [_document(report).encode()])


def _document(report: Report) -> str:
    run, findings = report.run, report.findings
    style, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "timeline.js")
    )
    programs = [process for process in run.processes if process.python] or run.processes
    title = f"gilscope: {listed(dict.fromkeys(process.name for process in programs), 3)}"
    opening, rest = verdict.split(report.verdict)
    answer = tag(f"p.verdict.{verdict.tone(report)}", tag("b", opening), rest)
    body = [tag("h1", title), answer, tag("p.faint", _facts(run))]
    body += [tag("p.notice", note) for note in watched.caveats(run)]
    body += [tag("h2", "Findings"), *_findings(report)]
    shown = [item for finding in findings[:MAX_FINDINGS] for item in finding.evidence[:_MAX_EVIDENCE]]
    body += state_sections(report, shown)
    if has_timeline(run):
        data, notes = timeline_data(run, findings)
        body += _timeline(notes)
        # Without "<", no name can end the script element.
        encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        scripts = [tag("script", Markup(encoded), id="data", type="application/json")]
        scripts.append(tag("script", Markup(script)))
    else:
        scripts = []
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        tag("title", title),
        tag("style", Markup(style)),
    )
    whole = tag("html", head, tag("body", *body, *figure_sections(run), *scripts), lang="en")
    return f"<!doctype html>\n{whole}\n"


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _facts(run: Run) -> str:
    began = datetime.fromtimestamp(run.wall_start // 10**9, timezone.utc)
    pythons = dict.fromkeys(f"Python {process.python}" for process in run.processes if process.python)
    facts = [
        f"{began:%Y-%m-%d %H:%M:%S} UTC",
        listed(dict.fromkeys(header.host for header in run.headers)),
        listed(pythons),
        counted(len({(p.trace, p.pid) for p in run.processes}), "process", "processes"),
        counted(len(run.threads), "thread"),
        duration(run.watched_ns) if has_timeline(run) else "",
    ]
    return " · ".join(filter(None, facts))


def _findings(report: Report) -> list[Markup]:
    run, findings = report.run, report.findings
    cause = verdict.cause(report)
    numbered = sorted(enumerate(findings[:MAX_FINDINGS], 1), key=lambda pair: pair[1] is not cause)
    parts = [
        _finding(run, number, finding, with_summary=finding is not cause) for number, finding in numbered
    ]
    if len(findings) > MAX_FINDINGS:
        parts.append(tag("p.notice", f"{len(findings) - MAX_FINDINGS:,} more are in the text report."))
    if not findings:
        parts.append(tag("p", "None."))
    if report.suppressed:
        parts.append(tag("p", f"Suppressed: {listed(finding.id for finding in report.suppressed)}."))
    return [*parts, tag("p.faint", "What was watched. ", " ".join(watched.coverage(run)))]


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
        parts.append(cycle(_named_cycle(run, finding), only_locks=len(finding.locks) >= len(finding.cycle)))
    evidence = sorted(finding.evidence[:_MAX_EVIDENCE], key=lambda each: each.side)
    parts.append(
        tag("div.sides", *(_side(run, list(side)) for _, side in groupby(evidence, lambda each: each.side)))
    )
    if len(finding.evidence) > _MAX_EVIDENCE:
        parts.append(tag("p.faint", "More stacks are in the text report."))
    parts += [tag("p", note) for note in finding.notes]
    parts.append(tag("p.advice", tag("b", "What to change: "), finding.advice))
    if finding.time is not None and finding.time >= run.start and has_timeline(run):
        thread = finding.threads[0] if finding.threads else -1
        parts.append(tag("button", "Show on the timeline", data_time=finding.time, data_thread=thread))
    return tag(
        f"details.finding.{finding.severity}", *parts, **({} if finding.severity == "info" else {"open": ""})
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
    for each in evidence:
        process = run.processes[each.process]
        ids = "" if process.is_only_python else f"({thread_ids(process, each.tid)}) "
        title = thread_title(process, each.thread, each.tid)
        parts.append(tag("h3", title, " ", tag("span.role", ids + each.role)))
        parts.append(stack(each.stack, each.marked, cut=each.cut))
    return tag("div.side", *parts)


def _timeline(notes: Sequence[str]) -> list[Markup]:
    buttons = {"in": "Zoom in", "out": "Zoom out", "all": "Show all", "longest": "Next longest wait"}
    hint = "Click a wait for its holder. Wheel or W and S to zoom; drag or A and D to pan."
    return [
        tag("h2", "Timeline", id="timeline"),
        *(tag("p.notice", note) for note in notes),
        tag(
            "div",
            *(tag("button", label, id=name) for name, label in buttons.items()),
            tag("span", id="range"),
            tag("span.faint", hint),
            id="controls",
        ),
        tag("div", id="legend"),
        tag("canvas", id="axis"),
        tag("div", tag("div", tag("canvas", id="lanes", tabindex=0), id="extent"), id="scroller"),
        tag("p.faint", id="hover"),
        tag("div", id="detail", aria_live="polite"),
    ]
