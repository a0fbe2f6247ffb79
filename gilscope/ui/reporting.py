"""The steps that commands share to load traces, print a report and apply --fail-on."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING

from ..tracefile.resources import DEFAULT_STALL_S
from .progress import reading_progress

if TYPE_CHECKING:  # `record` imports this module before its first event, and the analysis only after
    from ..analysis.findings.selection import Selection
    from ..analysis.findings.suppress import Suppressions
    from ..analysis.report import Report


def parse_selection(text: str | None, flag: str) -> Selection | None:
    if text is None:
        return None
    from ..analysis.findings import selection

    return selection.parse(text, flag)


def rules(arguments: argparse.Namespace) -> tuple[Selection | None, Suppressions | None]:
    """Returns what --fail-on and --suppress ask for."""
    return parse_selection(arguments.fail_on, "--fail-on"), suppressions(arguments)


def suppressions(arguments: argparse.Namespace) -> Suppressions | None:
    if arguments.suppress is None:
        return None
    from ..analysis.findings import suppress

    return suppress.load(arguments.suppress)


def load(
    paths: Sequence[str | os.PathLike[str]],
    suppressions: Suppressions | None = None,
    stall_s: float = DEFAULT_STALL_S,
) -> Report:
    """Analyzes the traces at these paths, and prints a warning for any damage in them."""
    from ..analysis.report import build
    from ..analysis.words import safe
    from ..tracefile.reader import open_traces

    recordings = open_traces(paths)
    for recording in recordings:
        for warning in recording.warnings:
            print(safe(f"gilscope: warning: {recording.path}: {warning}"), file=sys.stderr)
    with reading_progress(sum(recording.event_count for recording in recordings)) as progress:
        return build(recordings, suppressions, progress, stall_s=stall_s)


def show(
    report: Report,
    fail_on: Selection | None,
    out: IO[str],
    *,
    as_json: bool = False,
    full_stacks: bool = False,
) -> bool:
    """Prints the report, and returns whether --fail-on fails it."""
    from ..analysis.views.json_report import write_json
    from ..analysis.views.text import print_report

    if as_json:
        write_json(report, out)
    else:
        print_report(report, out, full_stacks=full_stacks)
    out.flush()
    for warning in report.unmatched_rules().as_warnings():
        print(f"gilscope: warning: {warning}", file=sys.stderr)
    failures = fail_on.failures(report.run, report.findings) if fail_on else []
    for failure in failures:
        print(f"gilscope: --fail-on: {failure}", file=sys.stderr)
    return bool(failures)
