"""`gilscope plot`: draws each thread's timeline into a picture."""

from __future__ import annotations

import argparse

from ..analysis.views.plot import save
from ..base.imports import import_matplotlib
from ..ui import flags, reporting
from ..ui.progress import interval_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_trace_input(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT", required=True, help="a .png, .svg or .pdf")
    add("--from", dest="start", metavar="S", type=flags.amount, help="seconds into the trace")
    add("--to", dest="end", metavar="S", type=flags.amount, help="seconds into the trace")
    add("--thread", dest="threads", metavar="NAME", action="append", help="may be repeated")


def run(arguments: argparse.Namespace) -> int:
    import_matplotlib()
    report = reporting.load(arguments.files)
    with interval_progress(report.run, "Drawing"):
        save(report, arguments.output, arguments.start, arguments.end, arguments.threads)
    return 0
