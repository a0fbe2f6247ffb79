"""The `gilscope` command: its flags, and the one place where errors are printed.

Nothing heavy is imported here, so that --help is instant and `record` starts soon.
"""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from . import stdio
from .base.errors import GilscopeError
from .base.folder import working_in


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return value


def _seconds(text: str) -> float:
    if not (value := _amount(text)):
        raise argparse.ArgumentTypeError("give more than 0 seconds")
    return value


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("gilscope", version("gilscope"))
        parser.exit()


def _add_pids(parser: argparse.ArgumentParser, *, required: bool) -> None:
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


def _add_probing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    levels = "waits: blocking waits only; gil: and GIL holds; locks (default): and lock holds and orders"
    add("--level", choices=("waits", "gil", "locks"), default="locks", help=levels)
    overhead = "the slowdown to aim for, by watching in windows; 0 for no limit (default: 10 with -p, else 0)"
    add("--max-overhead", metavar="PCT", type=_amount, help=overhead)
    add("--duration", metavar="SECONDS", type=_seconds, help="end after this long")
    add("--engine", choices=("auto", "libbpf", "bcc"), default="auto", help="what loads the probes")


def _add_rules(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fail-on", metavar="WHAT", help="exit 1 on a severity or worse, or on a comma list of kinds")
    add("--suppress", metavar="FILE", help="finding ids, and globs on functions or libraries, to leave out")


def _add_printing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--full-stacks", action="store_true", help="fold no frames")
    _add_rules(parser)


def _add_trace_output(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help=about)
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gilscope",
        description="Finds out why a Python process hangs, crawls, or crashes at exit.",
        epilog="Stuck now? sudo gilscope dump -p PID.  Slow? sudo gilscope record -p PID --duration 10.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND", required=True)

    def command(name: str, about: str, *, reads: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")
        if reads:
            sub.add_argument("files", metavar="FILE", nargs="+", help="traces, lined up by wall clock")
        return sub

    record = command("record", "trace processes or a command into a file, then report")
    _add_pids(record, required=False)
    _add_trace_output(record, "the trace (default: run.gilscope, or the next free run-N.gilscope)")
    _add_probing(record)
    record.add_argument("--keep-last", metavar="SECONDS", type=_seconds, help="keep only the latest events")
    record.add_argument("--stop-on", metavar="KIND", help="end at the first such finding")
    grace = "how long a command has to end before SIGKILL; 0 for no limit (default: %(default)s)"
    record.add_argument("--grace", metavar="SECONDS", type=_amount, default=30, help=grace)
    record.add_argument("--throws", action="store_true", help="also record C++ exceptions")
    _add_rules(record)
    record.add_argument("command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="a command to launch")

    dump = command("dump", "say why a job is stuck, right now, without stopping it")
    _add_pids(dump, required=True)
    _add_trace_output(dump, "also write a trace")
    _add_printing(dump)

    top = command("top", "show GIL and lock contention live")
    _add_pids(top, required=True)
    _add_probing(top)
    top.set_defaults(command=[], keep_last=None, throws=False)

    _add_printing(command("report", "print the findings and figures of traces", reads=True))

    plot = command("plot", "draw each thread's timeline", reads=True)
    plot.add_argument("-o", "--output", metavar="OUT", required=True, help="a .png, .svg or .pdf")
    plot.add_argument("--from", dest="start", metavar="S", type=_amount, help="seconds into the trace")
    plot.add_argument("--to", dest="end", metavar="S", type=_amount, help="seconds into the trace")
    plot.add_argument("--thread", dest="threads", metavar="NAME", action="append", help="may be repeated")

    export = command("export", "write traces in another tool's format", reads=True)
    export.add_argument("--format", choices=("html", "perfetto", "parquet", "folded"), required=True)
    export.add_argument("-o", "--output", metavar="OUT", required=True, help="a file; for parquet, a folder")

    demo = command("demo", "record a bundled program, then report and plot")
    demo.add_argument("-o", "--output", metavar="DIR", default="gilscope-demo", help="default: %(default)s")

    doctor = command("doctor", "say what is missing here, and the command that mends it")
    doctor.add_argument("-p", "--pid", type=int, help="also check this process")
    return parser


def _import_numpy() -> None:
    """OpenBLAS starts a spinning thread for each core as it loads. A command must not inherit our setting."""
    name = "OPENBLAS_NUM_THREADS"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        import numpy  # noqa: F401
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _import_matplotlib() -> None:
    """As it loads, it obeys a matplotlibrc in the working folder, which can make it run programs."""
    with working_in("/"):
        import matplotlib
    matplotlib.rcdefaults()


def _dispatch(arguments: argparse.Namespace) -> int:
    _import_numpy()
    if arguments.name in ("plot", "demo"):
        _import_matplotlib()
    if arguments.name == "record":
        from .commands import record

        if arguments.command[:1] == ["--"]:
            del arguments.command[0]
        return record.run(arguments)
    if arguments.name == "top":
        from .commands import record, top

        return top.run(record.options_from(arguments))
    if arguments.name == "demo":
        from .commands import demo

        return demo.run(arguments.output)
    if arguments.name == "doctor":
        from .commands import doctor

        return doctor.run(arguments.pid)
    from . import reporting

    return int(getattr(reporting, arguments.name)(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    with stdio.guarded() as messages:
        status = _run(argv)
        messages.flush()
        return 2 if messages.failed else status


def _run(argv: Sequence[str] | None) -> int:
    try:
        try:
            return _dispatch(build_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except GilscopeError as error:
        if isinstance(error, stdio.OutputError) and error.reader_left:  # as in `gilscope report | head`
            return 128 + signal.SIGPIPE
        from .analysis.words import safe

        print("gilscope:", "\n".join(map(safe, str(error).split("\n"))), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except MemoryError:
        print("gilscope: out of memory.\nGive it more, or record less with --duration.", file=sys.stderr)
        return 2
    except Exception:  # Python would exit with 1, which means a finding
        import traceback

        traceback.print_exc()
        print("gilscope: this is a bug in gilscope. Please report it, with the lines above.", file=sys.stderr)
        return 2
