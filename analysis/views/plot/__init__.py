"""A run as a picture: a lane for each thread, GIL utilization, waiters, and the distribution of waits."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ....base.errors import GilscopeError
from ....base.transaction import Transaction
from ...words import safe
from ..lanes.choice import choose_stretch, choose_threads, has_timeline
from ..outfile import create_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ...report import Report

SUFFIXES = (".png", ".svg", ".pdf")


def figure(
    report: Report, start: float | None = None, end: float | None = None, threads: Sequence[str] | None = None
) -> Figure:
    """`start` and `end` are seconds into the run. `threads` are names, globs or thread ids."""
    run = report.run
    if not has_timeline(run):
        raise GilscopeError(
            "There is no timeline to plot: this is a dump, or no thread was seen.",
            "Read it with `gilscope report`, or make a trace with `gilscope record`.",
        )
    stretch, chosen = choose_stretch(run, start, end), choose_threads(run, threads)
    from .compose import compose  # matplotlib takes half a second to import

    return compose(run, report.findings, chosen, *stretch)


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
    picture = io.BytesIO()
    figure(report, start, end, threads).savefig(picture, format=path.suffix[1:].lower(), dpi="figure")
    with Transaction() as files, create_view(files, path) as file:
        file.write(picture.getvalue())
