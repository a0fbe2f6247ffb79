"""`gilscope demo`: records a bundled program, prints its report and writes its plot."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from ..analysis.report import build
from ..analysis.views import plot
from ..analysis.views.text import print_report
from ..analysis.words import safe
from ..base.errors import GilscopeError
from ..base.imports import import_matplotlib
from ..base.output import make_folder
from ..session import Session
from ..tracefile.reader import open_trace
from ..tracer.options import Options
from ..tracer.sources.registry import choose_source

_PROGRAM = Path(__file__).with_name("demo_program.py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", default="gilscope-demo", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    """Runs the demo, and replaces the demo.gilscope and demo.png of an earlier run."""
    folder = arguments.output
    import_matplotlib()
    with_gil = ["-X", "gil=1"] * ("t" in sys.abiflags)  # The program's deadlock needs one.
    # Only the standard library: no module beside the program, and no .pth file to fill the plot with imports.
    options = Options(command=[sys.executable, "-IS", *with_gil, str(_PROGRAM)])
    choose_source(options)  # which may refuse, before a folder is left behind
    make_folder(folder)
    trace, picture = Path(folder, "demo.gilscope"), Path(folder, "demo.png")

    print(f"Recording {safe(str(_PROGRAM))}: busy threads, and a deadlock that doesn't happen.\n", flush=True)
    outcome = Session(options, trace, overwrite=True).run()
    if outcome.shortfall:
        raise outcome.shortfall
    if outcome.exit_code != 0:
        raise GilscopeError(
            f"The demo's program ended with status {outcome.exit_code}.",
            "It needs a Python with the sqlite3 module, which the user who called sudo can run.",
        )

    report = build([open_trace(trace)])
    print_report(report, sys.stdout)
    plot.save(report, picture)
    page = shlex.join(
        ["gilscope", "export", str(trace), "--format", "html", "-o", str(Path(folder, "demo.html"))]
    )
    print(f"\nThe plot is {safe(str(picture))}. For a timeline to zoom: {safe(page)}")
    return 0
