"""`gilscope report`: prints the findings and figures of traces."""

from __future__ import annotations

import argparse
import sys

from ..ui import flags, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_trace_input(parser)
    flags.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = reporting.rules(arguments)
    report = reporting.load(arguments.files, suppressions, arguments.stall)
    return reporting.show(
        report, fail_on, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks
    )
