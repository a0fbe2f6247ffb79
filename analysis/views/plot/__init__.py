"""Draws a run as a picture, with matplotlib. ../lanes/ defines the terms.

compose.py        Lays out the whole picture.
lane_painter.py   Draws a lane for each thread, and the markers. A marker's label is its *flag*.
charts.py         Draws GIL utilization, waiters and the distribution of waits.
pixel_figure.py   A matplotlib Figure that is laid out in pixels.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ....base.errors import GilscopeError
from ...words import safe
from ..lanes.choice import choose_stretch, choose_threads, has_timeline
from ..outfile import write_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ...report import Report

SUFFIXES = (".png", ".svg", ".pdf")


def figure(
    report: Report, start: float | None = None, end: float | None = None, threads: Sequence[str] | None = None
) -> Figure:
    """Draws the report. `start` and `end` are seconds into the run; `threads` are names, globs or tids."""
    run = report.run
    if not has_timeline(run):
        raise GilscopeError(
            "There is no timeline to plot: this is a dump, or no thread was seen.",
            "Read it with `gilscope report`, or make a trace with `gilscope record`.",
        )
    stretch, chosen = choose_stretch(run, start, end), choose_threads(run, threads)
    from .compose import compose  # matplotlib takes half a second to import

    return compose(report, chosen, *stretch)


def save(
    report: Report,
    path: str | Path,
    start: float | None = None,
    end: float | None = None,
    threads: Sequence[str] | None = None,
) -> None:
    """Writes `figure` in the format that the path's suffix names. A failure leaves the path as it was."""
    path = Path(path)
    if path.suffix.lower() not in SUFFIXES:
        raise GilscopeError(
            f"Can't tell a picture's format from the name {safe(str(path))}.", "End it in .png, .svg or .pdf."
        )
    write_view(path, [picture(report, path.suffix[1:].lower(), start, end, threads)])


def picture(
    report: Report,
    format: str = "png",
    start: float | None = None,
    end: float | None = None,
    threads: Sequence[str] | None = None,
) -> bytes:
    """Returns `figure` as the bytes of a file."""
    file = io.BytesIO()
    figure(report, start, end, threads).savefig(file, format=format, dpi="figure")
    return file.getvalue()
