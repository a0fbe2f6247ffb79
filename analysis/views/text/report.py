"""The report for people: the verdict, its cause, the threads, and then the figures."""

from __future__ import annotations

import io
from collections import Counter
from typing import IO

from rich.console import Console

from ...findings import SEVERITIES, Finding
from ...model import Run
from ...report import Report
from ...words import counted, listed
from ..sections import figures, verdict, waits, watched
from ..sections.ending import write_ending
from ..sections.threads import write_threads
from .findings import STYLES, write_finding, write_findings
from .terminal_writer import TerminalWriter

TONE_STYLES = {"error": "bold red", "warning": "bold yellow", "plain": "bold", "good": "bold green"}


def print_report(report: Report, out: IO[str] | Console, *, full_stacks: bool = False) -> None:
    run, writer = report.run, TerminalWriter(out, full_stacks=full_stacks)
    opening, rest = verdict.split(report.verdict)
    writer.prose(rest, "bold", indent=0, lead=(opening, TONE_STYLES[verdict.tone(report)]))
    writer.gap()
    headline, style = _headline(report)
    writer.prose(f" in {watched.subject(run)}.", indent=0, lead=(headline, style))
    for caveat in watched.caveats(run):
        writer.prose(caveat, "yellow", indent=0)
    write_threads(writer, report, write_findings(writer, report))
    has_tables = full_stacks or not verdict.ends_stuck(report)
    if has_tables:
        waits.write_places(writer, run)
        waits.write_thread_times(writer, run)
        figures.write_gil(writer, run)
    if has_tables and (full_stacks or not waits.locks_are_negligible(run)):
        figures.write_locks(writer, run)
        figures.write_blame(writer, run)
    figures.write_throws(writer, run)
    if has_tables:
        figures.write_pauses(writer, run)
    write_ending(writer, run)
    writer.heading("What was watched")
    for sentence in watched.coverage(run):
        writer.prose(sentence)
    if not has_tables and run.event_count:
        writer.prose("The job is stuck, so the tables of the GIL and locks are left out: see --full-stacks.")
    if report.suppressed:
        ids = listed(finding.id for finding in report.suppressed)
        writer.prose(f"{counted(len(report.suppressed), 'finding')} suppressed: {ids}.")
    writer.print()


def print_finding(run: Run, finding: Finding, out: IO[str] | Console, *, full_stacks: bool = False) -> None:
    writer = TerminalWriter(out, full_stacks=full_stacks)
    write_finding(writer, run, finding)
    writer.print()


def render(report: Report, *, full_stacks: bool = False) -> str:
    """Returns the report as plain text."""
    out = io.StringIO()
    print_report(report, _plain_console(out), full_stacks=full_stacks)
    return out.getvalue()


def render_finding(run: Run, finding: Finding, *, with_summary: bool = True) -> str:
    """Returns one finding as plain text."""
    out = io.StringIO()
    writer = TerminalWriter(_plain_console(out))
    write_finding(writer, run, finding, with_summary=with_summary)
    writer.print()
    return out.getvalue().strip("\n")


def _headline(report: Report) -> tuple[str, str]:
    numbers = Counter(finding.severity for finding in report.findings)
    serious = [severity for severity in SEVERITIES[:0:-1] if numbers[severity]]
    if serious:
        return listed(counted(numbers[severity], severity) for severity in serious), STYLES[serious[0]]
    text = "No errors or warnings" if report.findings else "No findings"
    if report.suppressed:
        text += f" ({len(report.suppressed):,} suppressed)"
    return text, "bold green" if verdict.tone(report) == "good" else "bold"


def _plain_console(out: IO[str]) -> Console:
    """In Jupyter, rich would otherwise show the text in the cell, and write nothing to `out`."""
    return Console(file=out, force_terminal=False, force_jupyter=False, color_system=None)
