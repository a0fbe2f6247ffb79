"""Measures gilscope beside its peers, and prints Markdown. Run it as benchmarks/run, on an idle machine."""

import argparse
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import figures, overhead, scale, startup
from benchmarks.harness import WORKLOADS, hardware

PARTS = {"overhead": overhead, "startup": startup, "figures": figures, "scale": scale}

parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
parser.add_argument(
    "--part",
    choices=PARTS,
    help="the slowdown of work or of a start, gilscope's own costs, or how they grow (default: all)",
)
parser.add_argument("--rows", nargs="+", choices=overhead.ROWS, help="implies --part overhead")
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="implies --part overhead")
parser.add_argument("--cases", nargs="+", choices=scale.CASES, help="implies --part scale")
parser.add_argument("--timeout", type=float, default=120, help="seconds for each command of --part scale")
parser.add_argument("--pairs", type=int, default=9, help="runs behind each median (default: 9)")
parser.add_argument("--scale", type=float, default=1, help="multiplies each workload's work")
parser.add_argument("--soak", type=float, default=20, help="seconds for each long recording (default: 20)")
parser.add_argument("--millions", type=int, nargs="*", default=[10], help="events in the long reports")
parser.add_argument("--python", help="runs every workload (default: pyenv's 3.11, and PyTorch 2.13 on it)")
options = parser.parse_args()
only = options.part or (
    "overhead" if options.rows or options.workloads else "scale" if options.cases else None
)

print(f"On {hardware()}.\n")
with tempfile.TemporaryDirectory(prefix="gilscope-benchmark-") as scratch:
    try:
        sound = [part.run(options, Path(scratch)) for name, part in PARTS.items() if only in (None, name)]
    except pytest.skip.Exception as missing:
        sys.exit(f"{missing}, or pass --python")
sys.exit(0 if all(sound) else 1)
