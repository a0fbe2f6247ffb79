"""The HTML report: one file that needs no network. All but its timeline can be read without a script."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib.resources import files
from pathlib import Path

from ...model import Run
from ...report import Report
from ...words import counted, duration, listed
from ..lanes.choice import has_timeline
from ..outfile import write_view
from ..sections import verdict, watched
from .findings import MAX_EVIDENCE, MAX_FINDINGS, findings_section
from .html_writer import figure_sections, state_sections
from .markup import Markup, table, tag
from .timeline_data import timeline_data
from .wait_graph import wait_graph

_SCRIPTS: tuple[str, ...] = ("base", "tables", "copy")
_TIMELINE_SCRIPTS = (
    "data",
    "view",
    "pixels",
    "draw",
    "legend",
    "parts",
    "detail",
    "waits",
    "address",
    "input",
)
_SEARCH = (
    '<div class="scripted" id="bar"><input id="search" type="search" aria-label="Search" autocomplete="off" '
    'placeholder="Search findings, threads, locks and functions (press /)"></div>'
)


def write(report: Report, path: Path) -> None:
    write_view(path, [_document(report).encode()])


def _document(report: Report) -> str:
    run, findings = report.run, report.findings
    programs = [process for process in run.processes if process.python] or run.processes
    title = f"gilscope: {listed(dict.fromkeys(process.name for process in programs), 3)}"
    opening, rest = verdict.split(report.verdict)
    body = [tag(f"p.verdict.{verdict.tone(report)}", tag("b", opening), rest)]
    body += [tag("header", tag("h1", title), tag("span.faint", _facts(run))), Markup(_SEARCH)]
    body += [tag("p.notice", note) for note in watched.caveats(run)]
    body += [*wait_graph(report), tag("h2", "Findings"), *findings_section(report)]
    shown = [item for finding in findings[:MAX_FINDINGS] for item in finding.evidence[:MAX_EVIDENCE]]
    body += state_sections(report, shown)
    names, scripts = _SCRIPTS, []
    if has_timeline(run):
        data, notes = timeline_data(run, findings)
        body.append(tag("section.scripted", *_timeline(notes)))
        # Without "<", no name can end the script element.
        encoded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
        names, scripts = (
            names + _TIMELINE_SCRIPTS,
            [tag("script", Markup(encoded), id="data", type="application/json")],
        )
    style, script = _read("style.css"), "\n".join(_read(f"script/{name}.js") for name in names)
    scripts.append(tag("script", Markup(script)))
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


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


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


def _timeline(notes: Sequence[str]) -> list[Markup]:
    buttons = {"in": "Zoom in", "out": "Zoom out", "all": "Show all", "longest": "Next longest wait"}
    keys = "Ctrl+wheel, W, S: zoom · drag, A, D: pan · N, P: through the list of waits · J, K: along a thread"
    controls = *(tag("button", label, id=name) for name, label in buttons.items()), tag("span", id="range")
    explorer = (
        tag("div", *controls, tag("span.faint", keys), id="controls"),
        tag("div", id="legend"),
        tag("canvas", id="axis"),
        tag("div", tag("div", tag("canvas", id="lanes"), id="extent"), id="scroller"),
        tag("p.faint", id="hover"),
        tag("div", id="detail", aria_live="polite"),
    )
    choices = {"": "anything but sleeps and joins", "all": "anything"}
    head = "length", "from", "thread", "for", "where", "holder at its start"
    return [
        tag("h2", "Timeline", id="timeline"),
        *(tag("p.notice", note) for note in notes),
        tag("div", *explorer, id="explorer"),
        tag("h2", "Each wait", id="wait-heading"),
        tag(
            "label",
            "For ",
            tag("select", *(tag("option", text, value=key) for key, text in choices.items()), id="lock"),
        ),
        table(head, [], (2, 3, 4, 5), id="wait-list"),
        tag("p.more", tag("button", "Show more", id="more-waits"), tag("span.faint", id="wait-count")),
    ]
