"""`gilscope report`: prints the findings and figures of traces."""

from __future__ import annotations

import argparse
import sys

from . import _flags, _reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _flags.add_trace_input(parser)
    _flags.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = _reporting.rules(arguments)
    report = _reporting.load(arguments.files, suppressions)
    return _reporting.show(
        report, fail_on, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks
    )
