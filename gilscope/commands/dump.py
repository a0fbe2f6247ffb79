"""`gilscope dump`: says what a job's threads are doing now, without stopping it."""

from __future__ import annotations

import argparse
import sys

from ..analysis.report import build
from ..base.errors import GilscopeError
from ..dumping import take_dump
from ..tracefile.recording import Recording
from ..tracefile.writer import save
from ..ui import flags, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_pids(parser, required=False)
    add = parser.add_argument
    add("--core", metavar="FILE", help="a core file, in place of a running process")
    add("--executable", metavar="FILE", help="the core's program, if it is no longer at its path")
    add("--root", metavar="DIR", help="a folder with the files of the system that the core is from")
    flags.add_trace_output(parser, "also write a trace")
    flags.add_printing(parser)


def run(arguments: argparse.Namespace) -> int:
    fail_on, suppressions = reporting.rules(arguments)
    recording = _read(arguments)
    report = build([recording], suppressions, stall_s=arguments.stall)
    failed = reporting.show(
        report, fail_on, sys.stdout, as_json=arguments.json, full_stacks=arguments.full_stacks
    )
    if arguments.output:
        save(recording, arguments.output, overwrite=arguments.force)
    return failed


def _read(arguments: argparse.Namespace) -> Recording:
    if bool(arguments.pids) == bool(arguments.core):
        raise GilscopeError(
            "Name either processes or a core file to dump.",
            "For example: gilscope dump -p 1234, or: gilscope dump --core core.1234",
        )
    if arguments.core:
        from ..tracer.snapshot.core_dump import dump_core  # pyelftools takes a while to import

        return dump_core(arguments.core, arguments.executable, arguments.root or "/")
    if arguments.executable or arguments.root:
        raise GilscopeError("--executable and --root are only for --core.", "Leave them out with -p.")
    return take_dump(arguments.pids, arguments.stall)
