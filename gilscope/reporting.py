"""The commands that read a trace or make a dump: report, plot, export and dump."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:  # `record` imports this module before its first event, and the analysis only after
    from .analysis.findings.gate import Gate
    from .analysis.findings.suppress import Suppressions
    from .analysis.report import Report

_LONG_WORK = 2_000_000  # events


def parse_gate(text: str | None, flag: str) -> Gate | None:
    if text is None:
        return None
    from .analysis.findings import gate

    return gate.parse(text, flag)


def rules(arguments: argparse.Namespace) -> tuple[Gate | None, Suppressions | None]:
    suppressions = None
    if arguments.suppress is not None:
        from .analysis.findings import suppress

        suppressions = suppress.load(arguments.suppress)
    return parse_gate(arguments.fail_on, "--fail-on"), suppressions


def load(paths: Sequence[str | os.PathLike[str]], suppressions: Suppressions | None = None) -> Report:
    from .analysis.report import build
    from .analysis.words import safe
    from .tracefile.reader import open_traces

    recordings = open_traces(paths)
    for recording in recordings:
        for warning in recording.warnings:
            print(safe(f"gilscope: warning: {recording.path}: {warning}"), file=sys.stderr)
    with _progress_bar(sum(recording.event_count for recording in recordings)) as progress:
        return build(recordings, suppressions, progress)


@contextmanager
def _progress_bar(events: int) -> Iterator[Callable[[int, int], None] | None]:
    if events < _LONG_WORK or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(f"Reading {events:,} events", total=events)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def show(
    report: Report, gate: Gate | None, out: IO[str], *, as_json: bool = False, full_stacks: bool = False
) -> bool:
    """True if the gate fails."""
    from .analysis.views.text import print_report, write_json

    if as_json:
        write_json(report, out)
    else:
        print_report(report, out, full_stacks=full_stacks)
    failures = gate.failures(report.run, report.findings) if gate else []
    for failure in failures:
        print(f"gilscope: --fail-on: {failure}", file=sys.stderr)
    return bool(failures)


def report(arguments: argparse.Namespace) -> int:
    gate, suppressions = rules(arguments)
    loaded = load(arguments.files, suppressions)
    return show(loaded, gate, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks)


def dump(arguments: argparse.Namespace) -> int:
    from . import session
    from .analysis.report import build
    from .tracefile.writer import save

    gate, suppressions = rules(arguments)
    recording = session.dump(arguments.pids)
    built = build([recording], suppressions)
    failed = show(built, gate, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks)
    if arguments.output:
        save(recording, arguments.output, overwrite=arguments.force)
    return failed


def plot(arguments: argparse.Namespace) -> int:
    from .analysis.views.plot import save
    from .terminal import interval_progress

    loaded = load(arguments.files)
    with interval_progress(loaded.run, "Drawing"):
        save(loaded, arguments.output, arguments.start, arguments.end, arguments.threads)
    return 0


def export(arguments: argparse.Namespace) -> int:
    from .analysis.views.exports import export
    from .terminal import interval_progress

    loaded = load(arguments.files)
    with interval_progress(loaded.run, "Exporting"):
        export(loaded, arguments.format, arguments.output)
    return 0
