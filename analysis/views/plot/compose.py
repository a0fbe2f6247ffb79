"""The whole figure, from the top: title, verdict, findings, legend, lanes and charts."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import shorten, wrap

from matplotlib.patches import Patch

from ...findings.finding import Finding
from ...model import RunThread
from ...report import Report
from ...words import counted, duration, listed
from ..lanes.choice import MAX_PLOTTED_PROCESSES, caveats, choose_lanes, markers
from ..lanes.legend import (
    FAINT_COLOR,
    LOST,
    OFF_GIL,
    SEVERITY_COLORS,
    STATES,
    TEXT_COLOR,
    UNSEEN,
    UNWATCHED,
    Look,
)
from ..lanes.measure import Measures
from ..sections import verdict
from . import charts
from .lane_painter import FLAG_HEIGHT_PX, HATCHES, LanePainter
from .pixel_figure import LANE_PX, LEFT_PX, WIDTH_PX, PixelFigure, drawable, text_width

_MAX_LISTED = 6
_LINE_PX = 21
_VERDICT_COLUMNS = 160
_TONE_COLORS = SEVERITY_COLORS | {"plain": TEXT_COLOR, "good": "#1b6e3c"}


def compose(report: Report, threads: Sequence[RunThread], start: int, end: int) -> PixelFigure:
    run, findings = report.run, report.findings
    lanes = choose_lanes(threads, findings, MAX_PLOTTED_PROCESSES)
    measures = Measures(run, threads, lanes, LANE_PX, start, end)
    painter = LanePainter(run, lanes, measures)
    all_markers = markers(run, findings)
    answer = wrap(drawable(report.verdict.summary), _VERDICT_COLUMNS, max_lines=3, placeholder=" …")
    below = _LINE_PX * len(answer) + 6
    lines = _finding_lines(findings, verdict.cause(report))
    legend_top = 76 + below + _LINE_PX * len(lines)
    flag_rows = max((row + 1 for _, _, row in painter.flags(all_markers) if row is not None), default=0)
    top = legend_top + 34 + FLAG_HEIGHT_PX * flag_rows
    figure = PixelFigure(top + painter.height + 44 + charts.HEIGHT_PX)

    programs = listed(dict.fromkeys(run.processes[process].name for process in measures.processes), 3)
    figure.write(16, 24, programs, WIDTH_PX - 200, 13, weight="bold")
    color = _TONE_COLORS[verdict.tone(report)]
    for number, words in enumerate(answer):
        figure.write(16, 52 + _LINE_PX * number, words, 2 * WIDTH_PX, 9.5, color=color, weight="bold")
    facts = [f"{counted(len(threads), 'thread')} over {duration(end - start)}.", *caveats(run)]
    if len(lanes) < len(threads):
        shown, processes = len(measures.processes), len(measures.totals.processes)
        which = f"the {len(lanes)} busiest"
        if shown < processes:
            which = f"{len(lanes)}, from the {shown} of {processes:,} processes with the busiest threads,"
        facts.append(f"Only {which} are shown: choose others with --thread.")
        facts.append("The charts count them all.")
    subtitle = " ".join(facts)
    size = min(9, 9 * (WIDTH_PX - 48) / text_width(subtitle, 9))  # smaller, so that no caveat is cut
    figure.write(16, 52 + below, subtitle, WIDTH_PX - 32, size, color=FAINT_COLOR)
    for number, (words, color) in enumerate(lines):
        figure.write(16, 78 + below + _LINE_PX * number, words, 2 * WIDTH_PX, 8.5, color=color)
    axes = painter.draw(figure, top)
    painter.draw_markers(figure, axes, top, all_markers)
    _legend(figure, legend_top, painter.looks)
    charts.draw_charts(figure, top + painter.height + 44, run, measures)
    return figure


def _finding_lines(findings: Sequence[Finding], cause: Finding | None) -> list[tuple[str, str]]:
    lines = [
        (
            shorten(f"{number} {f.kind}: {'see above' if f is cause else f.summary}", 205, placeholder=" …"),
            SEVERITY_COLORS[f.severity],
        )
        for number, f in enumerate(findings, 1)
        if f.severity != "info"
    ]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED - 1 :] = [
            (f"and {len(lines) - _MAX_LISTED + 1} more: see gilscope report", FAINT_COLOR)
        ]
    return lines


def _legend(figure: PixelFigure, top: int, drawn: set[Look]) -> None:
    looks = [look for look in (*STATES.values(), OFF_GIL, UNWATCHED, LOST, UNSEEN) if look in drawn]
    patches = [
        Patch(facecolor="white", edgecolor=look.color, hatch=HATCHES[look], label=look.label)
        if look in HATCHES
        else Patch(facecolor=look.color, edgecolor="#b9c1cc", linewidth=0.4, label=look.label)
        for look in looks
    ]
    if patches:
        figure.legend(
            handles=patches,
            loc="upper left",
            bbox_to_anchor=(
                (LEFT_PX if len(looks) < 8 else 16) / WIDTH_PX,
                1 - (top + 6) / figure.bbox.height,
            ),
            ncols=len(patches),
            frameon=False,
            fontsize=8.5 if len(looks) < 9 else 7.5,
            labelcolor=TEXT_COLOR,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.4,
            handletextpad=0.5,
            columnspacing=1.4,
        )
