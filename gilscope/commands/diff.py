"""`gilscope diff`: compares a trace from before a change with one from after it."""

from __future__ import annotations

import argparse
import json
import sys

from ..analysis.comparison import compare
from ..analysis.views.json_report import comparison_json
from ..analysis.views.text.comparison import print_comparison
from ..ui import flags, reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help="a trace from before the change")
    parser.add_argument("after", metavar="AFTER", help="a trace from after it")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_stall(parser)


def run(arguments: argparse.Namespace) -> int:
    before, after = (
        reporting.load([path], None, arguments.stall) for path in (arguments.before, arguments.after)
    )
    comparison = compare(before, after)
    if arguments.json:
        print(json.dumps(comparison_json(comparison), indent=1))
    else:
        print_comparison(comparison, sys.stdout)
    return 0
