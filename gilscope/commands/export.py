"""`gilscope export`: writes traces in another tool's format."""

from __future__ import annotations

import argparse

from ..analysis.views.exports import FORMATS, export
from ..ui import flags, reporting
from ..ui.progress import interval_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_trace_input(parser)
    parser.add_argument("--format", choices=FORMATS, required=True)
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a file; for parquet, a folder")


def run(arguments: argparse.Namespace) -> int:
    report = reporting.load(arguments.files)
    with interval_progress(report.run, "Exporting"):
        export(report, arguments.format, arguments.output)
    return 0
