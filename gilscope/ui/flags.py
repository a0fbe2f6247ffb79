"""The flags that several commands share."""

from __future__ import annotations

import argparse
import math
from typing import Any

from ..tracefile.levels import Level
from ..tracefile.resources import DEFAULT_STALL_S


def amount(text: str) -> float:
    """Parses a number from 0 up, for argparse."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return value


def seconds(text: str) -> float:
    """Parses a length of time above 0, for argparse."""
    if not (value := amount(text)):
        raise argparse.ArgumentTypeError("give more than 0 seconds")
    return value


def add_pids(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument(
        *("-p", "--pid"),
        dest="pids",
        metavar="PID",
        type=int,
        nargs="+",
        action="extend",
        default=[],
        required=required,
        help="a running process, with all its descendants; may be repeated",
    )


def add_probing(parser: argparse.ArgumentParser) -> None:
    from ..tracer.sources.registry import ENGINES  # commands that only read traces load no tracer

    add = parser.add_argument
    levels = "waits: blocking waits only; gil: and GIL holds; locks (default): and lock holds and orders"
    add("--level", choices=("waits", "gil", "locks"), default="locks", help=levels)
    overhead = "the slowdown to aim for, by watching in windows; 0 for no limit (default: 10 with -p, else 0)"
    add("--max-overhead", metavar="PCT", type=amount, help=overhead)
    add("--duration", metavar="SECONDS", type=seconds, help="end after this long")
    add("--engine", choices=ENGINES, default="auto", help="preload needs no root; the others load eBPF")


def probing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of the recorder's Options that `add_pids` and `add_probing` ask for."""
    return {
        "pids": arguments.pids,
        "level": Level[arguments.level.upper()],
        "max_overhead": arguments.max_overhead,
        "duration": arguments.duration,
        "engine": arguments.engine,
    }


def add_rules(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fail-on", metavar="WHAT", help="exit 1 on a severity or worse, or on a comma list of kinds")
    add_suppress(parser)


def add_suppress(parser: argparse.ArgumentParser) -> None:
    about = "finding ids, and globs on functions or libraries, to leave out"
    parser.add_argument("--suppress", metavar="FILE", help=about)


def add_stall(parser: argparse.ArgumentParser) -> None:
    about = "how long one wait or one call may last before it is a stall (default: %(default)g)"
    parser.add_argument("--stall", metavar="SECONDS", type=seconds, default=DEFAULT_STALL_S, help=about)


def add_printing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--full-stacks", action="store_true", help="fold no frames, and show every thread and table"
    )
    add_stall(parser)
    add_rules(parser)


def add_trace_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="traces, lined up by wall clock")


def add_trace_output(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help=about)
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")
