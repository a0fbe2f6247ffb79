"""Draws the lanes. A column of pixels is filled by the shares of its time spent in each state."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from ....tracefile.levels import Level
from ...model import NOBODY, Run, RunThread, State
from ...words import duration
from ..lanes.bins import Floats
from ..lanes.choice import Marker, choose_labels, distinct_names, process_title
from ..lanes.legend import (
    BODY,
    FAINT_COLOR,
    LABEL,
    LONG_WAIT_NS,
    LOST,
    OFF_GIL,
    STATES,
    STRIP,
    TEXT_COLOR,
    UNSEEN,
    UNWATCHED,
    Look,
    activity,
)
from ..lanes.measure import Measures, cover
from .pixel_figure import LANE_PX, LEFT_PX, WIDTH_PX, PixelFigure, text_width, time_axis

HATCHES = {LOST: "xxx", UNSEEN: "///"}
_HEADING_PX = 26
_LABEL_PX = 16
_MAX_LABELS = 3000
_FLAG_ROWS = 3
FLAG_HEIGHT_PX = 22
MAX_MARKERS = 100
_TILE_PX = 700  # matplotlib needs about 100 bytes for each pixel of the image that it is drawing


class LanePainter:
    """Lays out the lanes under a heading for each process, and draws them."""

    def __init__(self, run: Run, lanes: Sequence[RunThread], measures: Measures) -> None:
        self._run, self._lanes, self._measures = run, lanes, measures
        self._lane_height = int(np.clip(640 // len(lanes), 13, 44))
        self._tops: dict[int, int] = {}  # of each thread's lane
        self._extents: dict[int, tuple[int, int]] = {}  # of each process's lanes
        self._labels = choose_labels(run, lanes, measures.start, measures.end, _MAX_LABELS)
        self._label_rows = dict(
            sorted(self._labels[["thread", "depth"]].tolist())
        )  # by thread, above its lane
        self.height = 0
        for thread in lanes:
            if thread.process not in self._extents:
                self.height += _HEADING_PX
            first = self._extents.get(thread.process, (self.height,))[0]
            self.height += _LABEL_PX * self._label_rows.get(thread.id, 0)
            self._tops[thread.id] = self.height
            self.height += self._lane_height
            self._extents[thread.process] = first, self.height
        self.looks: set[Look] = set()  # those that it has drawn

    def draw(self, figure: PixelFigure, top: int) -> Axes:
        axes = figure.panel(top, self.height)
        start, end = self._measures.start, self._measures.end
        image = np.full((self.height, LANE_PX, 3), 255, np.uint8)
        names = distinct_names(self._run)
        for number, thread in enumerate(self._lanes):
            y = self._tops[thread.id]
            lane = self._paint(thread, self._measures.shares[number], self._long_wait_pixels(thread))
            image[y : y + len(lane)] = np.round(lane * 255)
            size = 9 if self._lane_height > 16 else 7
            figure.write(
                LEFT_PX - 8, top + y + len(lane) / 2, names[thread.id], LEFT_PX - 16, size, ha="right"
            )
        for process, (y, _) in self._extents.items():
            figure.write(
                16,
                top + y - 12,
                process_title(self._run, process),
                900,
                8.5,
                color=FAINT_COLOR,
                weight="bold",
            )
        for first, last in pairwise(self._tile_borders()):
            extent = (start, end, last, first)
            axes.imshow(image[first:last], extent=extent, aspect="auto", interpolation="none", origin="upper")
        time_axis(axes, start, end)
        axes.set_yticks([])
        axes.grid(False)
        axes.spines["left"].set_visible(False)
        self._draw_labels(figure, axes, top)
        self._shade_gaps(axes)
        self._shade_pauses(figure, axes, top)
        self._label_waits(figure, axes, top)
        return axes

    def _tile_borders(self) -> list[int]:
        """Returns the rows at which the image is cut into tiles. They are between lanes, so no seam shows."""
        borders = [0]
        for y in self._tops.values():
            if y - borders[-1] >= _TILE_PX:
                borders.append(y)
        return [*borders, self.height]

    def _x(self, time: float) -> float:
        start, end = self._measures.start, self._measures.end
        return (min(max(time, start), end) - start) / (end - start) * LANE_PX

    def _long_wait_pixels(self, thread: RunThread) -> Floats:
        """Returns 1 for each state and pixel in which one of the thread's long waits lies."""
        waits = self._measures.longest_waits
        waits = waits[(waits["thread"] == thread.id) & (waits["end"] - waits["start"] >= LONG_WAIT_NS)]
        long_waits = np.zeros(self._measures.shares.shape[1:])
        for wait in waits:
            middle = (self._x(wait["start"]) + self._x(wait["end"])) / 2
            long_waits[wait["state"], min(int(middle), LANE_PX - 1)] = 1
        return long_waits

    def _paint(self, thread: RunThread, shares: Floats, long_waits: Floats) -> Floats:
        measures = self._measures
        strip = max(2, self._lane_height // 7)
        body = self._lane_height - strip - max(1, self._lane_height // 8)
        # Among 200 threads, even a busy one holds the GIL for far less than a row of pixels.
        shares = np.maximum(shares, np.maximum(long_waits * 2, (shares > 0) * 0.5) / body)
        # A thread that sleeps on a lock with the GIL held is in two states at once: they share the height.
        for part in list(BODY), list(STRIP):
            shares[part] /= np.maximum(1, shares[part].sum(axis=0))
        alive = cover([(thread.start, thread.end)], LANE_PX, measures.start, measures.end)
        seen = np.minimum(alive, measures.covered[thread.process, Level.WAITS])
        rest = np.maximum(0, seen - shares[list(BODY)].sum(axis=0))
        unwatched = np.minimum(rest, np.maximum(0, seen - measures.covered[thread.process, Level.GIL]))
        layers = [(STATES[state], shares[state]) for state in BODY]
        layers[-1:-1] = [(UNWATCHED, unwatched), (OFF_GIL, rest - unwatched)]
        below = [(STATES[state], shares[state]) for state in STRIP]
        self.looks |= {look for look, share in (*layers, *below) if share.max() > 0.01}
        return np.concatenate([_paint_layers(layers, body), _paint_layers(below, strip)])

    def _draw_labels(self, figure: PixelFigure, axes: Axes, top: int) -> None:
        boxes = []
        for start, end, thread, site, depth in self._labels.tolist():
            y = self._tops[thread] - _LABEL_PX * (self._label_rows[thread] - depth + 1)
            boxes.append(Rectangle((start, y), end - start, _LABEL_PX - 1))
            if (room := self._x(end) - self._x(start)) > 30:
                name = self._run.sites[site].text or ""
                figure.write(LEFT_PX + self._x(start) + 3, top + y + _LABEL_PX / 2, name, room - 6, 7)
        style: dict[str, Any] = {"facecolor": LABEL.color, "edgecolor": "white", "linewidth": 0.4}
        axes.add_collection(PatchCollection(boxes, **style), autolim=False)

    def _shade_gaps(self, axes: Axes) -> None:
        """Hatches the gaps. They are merged by pixel, since an overloaded recorder may store thousands."""
        start, end = self._measures.start, self._measures.end
        hit: dict[tuple[int, Look], Floats] = {}
        for gap in self._run.gaps:
            if gap.process in self._extents and gap.start <= end and gap.end >= start:
                pixels = hit.setdefault((gap.process, LOST if gap.lost else UNSEEN), np.zeros(LANE_PX + 2))
                left = min(int(self._x(gap.start)), LANE_PX - 2)
                pixels[left + 1 : min(LANE_PX, max(left + 2, round(self._x(gap.end)))) + 1] = 1
        for (process, look), pixels in hit.items():
            self.looks.add(look)
            top, bottom = self._extents[process]
            for left, right in (
                start + np.flatnonzero(np.diff(pixels)).reshape(-1, 2) * (end - start) / LANE_PX
            ):
                style: dict[str, Any] = {
                    "facecolor": (1, 1, 1, 0.6),
                    "edgecolor": look.color,
                    "hatch": HATCHES[look],
                }
                axes.add_patch(Rectangle((left, top), right - left, bottom - top, linewidth=0.6, **style))

    def _shade_pauses(self, figure: PixelFigure, axes: Axes, top: int) -> None:
        """Darkens a process's lanes during its pauses, and labels the longest for each cause."""
        start, end = self._measures.start, self._measures.end
        for process, stopped in zip(self._measures.processes, self._measures.stopped, strict=True):
            if stopped.any():
                self.looks.add(STATES[State.WORLD_STOPPED])
                shade = np.zeros((1, LANE_PX, 4))
                shade[0, :, 3] = 0.35 * np.minimum(stopped, 1)
                first, last = self._extents[process]
                inner = [y for y in self._tile_borders() if first < y < last]
                for upper, lower in pairwise([first, *inner, last]):
                    axes.imshow(shade, extent=(start, end, lower, upper), aspect="auto", interpolation="none")
        axes.set_ylim(self.height, 0)
        labelled: set[tuple[int, str]] = set()
        taken: dict[int, list[tuple[float, float]]] = {
            p: [(-LEFT_PX, text_width(process_title(self._run, p), 9.5) + 24 - LEFT_PX)]
            for p in self._extents
        }
        for pause in self._measures.longest_pauses:
            process = self._run.threads[pause["thread"]].process
            cause = activity(self._run, State.WORLD_STOPPED, NOBODY, pause["site"])
            words = f"▾ {duration(pause['end'] - pause['start'])}, {cause}"
            x, room = self._x(pause["start"]) - 4, min(text_width(words, 7.5) + 8, 640)
            x = max(x, min(taken[process][0][1] + 1, self._x(pause["end"]) - 4))  # clear of the title
            if x + room > WIDTH_PX - LEFT_PX:
                words, x = f"{words[2:]} ▾", x + 8 - room
            if (process, cause) not in labelled and all(x + room < a or x > b for a, b in taken[process]):
                labelled.add((process, cause))
                taken[process].append((x, x + room))
                y, flipped = top + self._extents[process][0] - 10, words.endswith("▾")
                figure.write(
                    LEFT_PX + x + room * flipped, y, words, room, 7.5, ha="right" if flipped else "left"
                )

    def _label_waits(self, figure: PixelFigure, axes: Axes, top: int) -> None:
        """Writes on wide waits what they are for, and points at the longest if they are too narrow to see."""
        waits = self._measures.longest_waits
        for rank, wait in enumerate(waits[:60]):
            left, right = self._x(wait["start"]), self._x(wait["end"])
            y, state = self._tops[wait["thread"]], State(wait["state"])
            length = int(wait["end"] - wait["start"])
            words = f"{activity(self._run, state, wait['lock'], wait['site'])}, {duration(length)}"
            if right - left > 64 and self._lane_height > 16:
                words = words if text_width(words, 7.5) < 1.3 * (right - left) - 20 else duration(length)
                middle = top + y + max(8, self._lane_height * 0.19)
                figure.write(
                    LEFT_PX + left + 5, middle, words, right - left - 10, 7.5, color=STATES[state].text_color
                )
            elif right - left < 4 and rank < 5 and length >= LONG_WAIT_NS:
                axes.plot(wait["start"] + length / 2, y, "v", color=TEXT_COLOR, markersize=5, clip_on=False)
                side = "right" if left > LANE_PX / 2 else "left"
                if rank == 0:
                    x = LEFT_PX + left + (-9 if side == "right" else 11)
                    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9, "pad": 1.5}
                    figure.write(x, top + y + 4, f"longest: {words}", 500, 7.5, ha=side, bbox=box)

    def flags(self, markers: Sequence[Marker]) -> list[tuple[Marker, float, int | None]]:
        """Returns the markers in view, each with its flag's left edge and row.

        A flag has no row if there is no room for it, or if one nearby has the same label.
        """
        placed: list[tuple[Marker, float, int | None]] = []
        for marker in markers:
            if len(placed) == MAX_MARKERS:
                break
            shown = any(process in self._extents for process in marker.processes)
            if shown and self._measures.start <= marker.time <= self._measures.end:
                size = text_width(marker.label, 8) + 14
                left = min(self._x(marker.time), WIDTH_PX - LEFT_PX - size)
                near = {
                    row: other.label
                    for other, x, row in placed
                    if row is not None and left - text_width(other.label, 8) - 14 < x < left + size
                }
                free = [row for row in range(_FLAG_ROWS) if row not in near]
                row = free[0] if free and marker.label not in near.values() else None
                placed.append((marker, left, row))
        return placed

    def draw_markers(self, figure: PixelFigure, axes: Axes, top: int, markers: Sequence[Marker]) -> None:
        for marker, left, row in self.flags(markers):
            spans = [self._extents[process] for process in marker.processes if process in self._extents]
            rise = 0 if row is None else -(row + 0.5) * FLAG_HEIGHT_PX
            style: dict[str, Any] = {"color": marker.color, "clip_on": False}
            axes.vlines(
                marker.time, rise, max(end for _, end in spans), linewidth=0.6, linestyle=":", **style
            )
            for first, last in spans:
                axes.vlines(marker.time, first, last, linewidth=1.2, **style)
            ys = [self._tops[t] + self._lane_height * 0.4 for t in marker.threads if t in self._tops]
            axes.scatter([marker.time] * len(ys), ys, 36, marker="D", edgecolors="white", zorder=3, **style)
            if row is not None:
                box = {"facecolor": marker.color, "edgecolor": "none", "pad": 2}
                figure.write(LEFT_PX + left + 3, top + rise, marker.label, 400, 8, color="white", bbox=box)


def _paint_layers(layers: Sequence[tuple[Look, Floats]], height: int) -> Floats:
    """Returns rows of RGB pixels: the layers from the top down, each as thick as its share, on white."""
    rows = np.arange(height)[:, None]
    image = np.ones((height, LANE_PX, 3))
    above = np.zeros(LANE_PX)
    for look, share in layers:
        below = above + share * height
        filled = np.clip(below - rows, 0, 1) - np.clip(above - rows, 0, 1)
        image += filled[..., None] * (np.array(to_rgb(look.color)) - 1)
        above = below
    return np.clip(image, 0, 1)
