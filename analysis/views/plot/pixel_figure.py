"""A figure laid out in pixels from the top, and text on it that is only ever text."""

from __future__ import annotations

import io
from functools import cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ...words import clip, safe
from ..lanes.legend import FAINT_COLOR, GRID_COLOR, TEXT_COLOR

DPI = 120
LEFT_PX, LANE_PX, WIDTH_PX = 250, 1380, 1680
FONT = "DejaVu Sans"  # comes with matplotlib


class PixelFigure(Figure):
    """A Figure that is laid out in pixels from its top left corner."""

    def __init__(self, height: int) -> None:
        super().__init__(figsize=(WIDTH_PX / DPI, height / DPI), dpi=DPI, facecolor="white")
        self.set_layout_engine("none")  # whatever matplotlibrc says
        self.suppressComposite = True  # or SVG and PDF would join the timeline's tiles into one large image
        self._height = height

    def panel(self, top: int, height: int, left: int = LEFT_PX, width: int = LANE_PX) -> Axes:
        box = (left / WIDTH_PX, 1 - (top + height) / self._height, width / WIDTH_PX, height / self._height)
        axes = self.add_axes(box, facecolor="white")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GRID_COLOR)
        axes.tick_params(colors=FAINT_COLOR, labelsize=8, length=3)
        return axes

    def write(self, x: float, y: float, words: str, room: float, size: float = 9, **style: Any) -> Text:
        """Writes text at a pixel, cut to about `room` pixels. It is never parsed as math or TeX."""
        style = {"color": TEXT_COLOR, "va": "center", "parse_math": False, "usetex": False, **style}
        fitted = clip(drawable(words), max(3, int(room / text_width("n", size))))
        families = list(dict.fromkeys([FONT, *filter(None, map(_family, fitted))]))
        return self.text(x / WIDTH_PX, 1 - y / self._height, fitted, size=size, family=families, **style)

    def _repr_png_(self) -> bytes:
        """Returns the picture for a notebook, which shows a plain Figure only once pyplot is imported."""
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=DPI)
        return picture.getvalue()


def text_width(words: str, size: float) -> float:
    """Returns roughly how many pixels wide the words are."""
    return len(words) * size * 0.57 * DPI / 72


@cache
def _glyphs(family: str) -> frozenset[int]:
    try:
        path = findfont(FontProperties(family=[family]), fallback_to_default=False)
        return frozenset(get_font(path).get_charmap())
    except (OSError, RuntimeError, ValueError):  # removed or damaged since matplotlib listed it
        return frozenset()


@cache
def _family(character: str) -> str | None:
    """Returns the first installed font that has the character, except Last Resort, which has only boxes."""
    regular = {font.name for font in fontManager.ttflist if (font.style, font.weight) == ("normal", 400)}
    others = sorted((n for n in regular if "Last Resort" not in n), key=lambda n: ("Sans" not in n, n))
    return next((family for family in (FONT, *others) if ord(character) in _glyphs(family)), None)


def drawable(words: str) -> str:
    """Returns the words with escapes for what no font has. As boxes, two such names would look the same."""
    return "".join(c if _family(c) else ascii(c)[1:-1] for c in safe(words))


def time_axis(axes: Axes, start: int, end: int) -> None:
    """Sets up an axis of nanoseconds, with ticks in the unit that suits the last of them."""
    size, unit = next(pair for pair in ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1, "ns")) if end >= pair[0])
    axes.set_xlim(start, end)
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda time, _: f"{time / size:.9f}".rstrip("0").rstrip(".") + f" {unit}")
    )
