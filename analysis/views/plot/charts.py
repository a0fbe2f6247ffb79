"""The charts under the lanes: GIL utilization and waiters over time, and the distribution of waits."""

from __future__ import annotations

from itertools import compress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from ....tracefile.levels import Level
from ...model import Run, State
from ...words import counted, duration
from ..lanes.bins import Floats
from ..lanes.legend import FAINT_COLOR, GRID_COLOR, LOST, STATES, WAITS
from ..lanes.measure import CHART_POINTS, WAIT_EDGES_NS, Measures
from .lane_painter import HATCHES
from .pixel_figure import LANE_PX, LEFT_PX, PixelFigure, time_axis

HEIGHT_PX = 480
_LINE_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#000000", "#56b4e9")


def draw_charts(figure: PixelFigure, top: int, run: Run, measures: Measures) -> None:
    _utilization(figure, top, run, measures)
    _waiters(figure, top + 115, measures)
    _distribution(figure, top + 285, measures)


def _over_time(figure: PixelFigure, top: int, title: str, measures: Measures) -> tuple[Axes, Floats]:
    axes = figure.panel(top, 95)
    time_axis(axes, measures.start, measures.end)
    axes.grid(axis="y", color=GRID_COLOR, linewidth=0.5)
    axes.set_axisbelow(True)
    figure.write(16, top + 8, title, 190, weight="bold")
    return axes, np.linspace(measures.start, measures.end, CHART_POINTS + 1)


def _utilization(figure: PixelFigure, top: int, run: Run, measures: Measures) -> None:
    axes, edges = _over_time(figure, top, "GIL held", measures)
    axes.set_ylim(0, 1.04)
    axes.set_yticks([0, 0.5, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(labelbottom=False)
    totals = measures.totals
    held = totals.occurred(State.HOLD_GIL)
    lines = np.minimum(1, totals.while_watched(State.HOLD_GIL, Level.GIL)[held])
    if not len(lines):
        looked = totals.covered(Level.GIL).any()
        why = "No thread held a GIL." if looked else "Not measured: this needs --level gil or --level locks."
        figure.write(LEFT_PX + LANE_PX / 2, top + 25, why, LANE_PX, color=FAINT_COLOR, ha="center")
    if len(lines) > len(_LINE_COLORS):
        known = np.ma.masked_invalid(lines)
        highest, mean = known.max(axis=0).filled(0), known.mean(axis=0).filled(np.nan)
        axes.stairs(highest, edges, fill=True, color=_LINE_COLORS[0], alpha=0.2)
        axes.stairs(mean, edges, baseline=None, color=_LINE_COLORS[0], linewidth=1.1)
        figure.write(16, top + 26, f"in {len(lines):,} processes", 185, 7.5, color=FAINT_COLOR)
        figure.write(16, top + 41, "line: mean; shade: highest", 195, 7.5, color=FAINT_COLOR)
        return
    for number, (process, shares) in enumerate(zip(compress(totals.processes, held), lines, strict=True)):
        color = _LINE_COLORS[number]
        axes.stairs(shares, edges, baseline=None, color=color, linewidth=1.1)
        if len(lines) == 1:
            axes.stairs(np.nan_to_num(shares), edges, fill=True, color=color, alpha=0.2)
        else:
            figure.write(16, top + 26 + 14 * number, run.processes[process].label, 185, 7, color=color)


def _waiters(figure: PixelFigure, top: int, measures: Measures) -> None:
    axes, edges = _over_time(figure, top, "Threads waiting", measures)
    figure.write(16, top + 26, "for the GIL or a lock", 185, 7.5, color=FAINT_COLOR)
    if (processes := len(measures.totals.processes)) > 1:
        figure.write(16, top + 40, f"in {processes:,} processes", 185, 7.5, color=FAINT_COLOR)
    below = np.zeros(len(edges) - 1)
    for state in WAITS:
        above = below + np.nansum(measures.totals.while_watched(state, Level.WAITS), axis=0)
        axes.stairs(above, edges, baseline=below, fill=True, color=STATES[state].color)
        below = above
    height = max(1, below.max()) * 1.04
    # Waits may be missing where events were lost, so that time must not look quiet.
    if (lost := measures.totals.lost().any(axis=0)).any():
        tops = np.where(lost, height, np.nan)
        axes.stairs(tops, edges, fill=True, facecolor="none", edgecolor=LOST.color, hatch=HATCHES[LOST], lw=0)
    axes.set_ylim(0, height)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))


def _distribution(figure: PixelFigure, top: int, measures: Measures) -> None:
    """Draws waits by number and by total time, since a few long ones may cost more than a million short."""
    figure.write(16, top - 14, "Waits by length", 190, weight="bold")
    used = np.flatnonzero(sum(measures.wait_counts.values(), np.zeros(len(WAIT_EDGES_NS) - 1)))
    if not len(used):
        figure.write(LEFT_PX, top - 14, "No thread was seen to wait.", LANE_PX, color=FAINT_COLOR)
        return
    seen = [state for state in WAITS if measures.wait_counts[state].any()]
    for row, state in enumerate(seen):
        words = counted(
            int(measures.wait_counts[state].sum()), "GIL wait" if state == State.WAIT_GIL else "lock wait"
        )
        figure.write(16, top + 8 + 36 * row, words, 170, 8, color=FAINT_COLOR)
        figure.write(
            16,
            top + 23 + 36 * row,
            f"{duration(measures.wait_totals[state].sum())} in all",
            170,
            8,
            color=FAINT_COLOR,
        )
    decades = range(used[0] // 6, used[-1] // 6 + 2)
    width = LANE_PX // 2 - 45
    for left, title, values in (
        (LEFT_PX, "how many", measures.wait_counts),
        (LEFT_PX + LANE_PX - width, "how long they took together", measures.wait_totals),
    ):
        axes = figure.panel(top, 150, left, width)
        figure.write(left, top - 14, title, width, 8.5, color=FAINT_COLOR)
        for half, state in enumerate(seen):
            ratio = (WAIT_EDGES_NS[1] / WAIT_EDGES_NS[0]) ** (0.9 / len(seen))
            lefts = WAIT_EDGES_NS[used] * ratio**half
            axes.bar(lefts, values[state][used], lefts * (ratio - 1), align="edge", color=STATES[state].color)
        axes.set_xscale("log")
        axes.set_xlim(10.0 ** decades[0], 10.0 ** decades[-1])
        axes.set_xticks([10.0**d for d in decades], [_round_duration(10.0**d) for d in decades])
        if values is measures.wait_counts:
            axes.set_yscale("log")
            axes.set_ylim(0.5, max(10, 1.5 * max(counts.max() for counts in values.values())))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{count:,.0f}"))
        else:
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda ns, _: _round_duration(ns)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_minor_locator(NullLocator())


def _round_duration(ns: float) -> str:
    """Returns a tick's label. It never uses minutes, since ticks are round only in seconds."""
    for size, unit in ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns")):
        if ns >= size:
            return f"{ns / size:,.7g} {unit}"
    return "0"
