"""Chooses and words the findings for a test run, without what is only pytest's own doing."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from ..analysis.findings import Evidence, Finding
from ..analysis.findings.suppress import Suppressions
from ..analysis.report import Report
from ..analysis.views.text import render_finding
from ..analysis.words import safe
from ..base.transaction import Transaction
from ..ui import reporting

_RUNNER_FILE = re.compile(r"(^|/)(_pytest|pluggy)/")


def load_about_tests(path: Path, suppressions: Suppressions | None) -> Report:
    """Analyzes a trace. A stall outside every test is left out: that is xdist waiting for its workers."""
    report = reporting.load([path], suppressions)
    return replace(report, findings=[f for f in report.findings if f.job_state != "stalled" or tests_of(f)])


def tests_of(finding: Finding) -> str:
    """Returns the finding's labels in brackets, to follow its id, or "" if it has none."""
    labels = dict.fromkeys(side.label for side in finding.evidence if side.label)
    return f" ({', '.join(labels)})" if labels else ""


def as_text(report: Report, finding: Finding) -> str:
    """Returns a finding as a test's failure. pytest's short summary shows the first line."""
    shorter = replace(finding, evidence=tuple(map(_without_runner, finding.evidence)))
    return f"{safe(finding.summary)}\n\n{render_finding(report.run, shorter, with_summary=False)}"


def _without_runner(side: Evidence) -> Evidence:
    """Leaves out the frames of pytest that have called the test."""
    start = max(side.marked, default=0) + 1
    outer = (
        at for at, frame in enumerate(side.stack) if at >= start and _RUNNER_FILE.search(frame.file or "")
    )
    return side if (end := next(outer, None)) is None else replace(side, stack=side.stack[:end], cut=False)


def add_to_junit(path: Path, failures: dict[str, str], is_stale: bool) -> None:
    """Adds a suite of these failures to pytest's XML, or writes that alone if the file `is_stale`."""
    suites = (
        ElementTree.Element("testsuites")
        if is_stale or not path.exists()
        else ElementTree.parse(path).getroot()
    )
    count = str(len(failures))
    suite = ElementTree.SubElement(
        suites, "testsuite", name="gilscope", tests=count, failures=count, errors="0"
    )
    for name, text in failures.items():
        case = ElementTree.SubElement(suite, "testcase", classname="gilscope", name=name)
        ElementTree.SubElement(case, "failure", message=text.partition("\n")[0]).text = text
    with Transaction() as files:
        files.make_folder(path.parent)
        with files.create(path, overwrite=True) as file:
            file.write(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))
