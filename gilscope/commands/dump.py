"""`gilscope dump`: says what a job's threads are doing now, without stopping it."""

from __future__ import annotations

import argparse
import sys

from ..analysis.report import build
from ..dumping import take_dump
from ..tracefile.writer import save
from ..ui import flags, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_pids(parser, required=True)
    flags.add_trace_output(parser, "also write a trace")
    flags.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = reporting.rules(arguments)
    recording = take_dump(arguments.pids, arguments.stall)
    report = build([recording], suppressions, stall_s=arguments.stall)
    failed = reporting.show(
        report, fail_on, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks
    )
    if arguments.output:
        save(recording, arguments.output, overwrite=arguments.force)
    return failed
