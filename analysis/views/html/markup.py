"""HTML in which a name is always text: `tag` escapes every string that it didn't make itself."""

from __future__ import annotations

import html
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ....tracefile.records import Frame
from ... import stacks
from ...findings.finding import Edge
from ...words import clip, safe


class Markup(str):
    """HTML that is safe as it is."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """Returns an element, with its children escaped unless they are Markup.

    `name` may carry classes, as in "p.faint". An underscore in an attribute's name is a hyphen.
    """
    element, *classes = name.split(".")
    named = {"class": " ".join(classes), **attributes} if classes else attributes
    opening = "".join(f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in named.items())
    inside = "".join(child if isinstance(child, Markup) else html.escape(safe(child)) for child in children)
    return Markup(f"<{element}{opening}>{inside}</{element}>")


def table(
    head: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[int], **attributes: object
) -> Markup:
    """Returns a table that scrolls sideways on a narrow screen. The columns not in `left` have numbers."""

    def row(cell: str, cells: Sequence[str]) -> Markup:
        return tag("tr", *(tag(cell if i in left else f"{cell}.number", c) for i, c in enumerate(cells)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("div.wide", tag("table", tag("thead", row("th", head)), body, **attributes))


class StackLine(NamedTuple):
    """One line of a stack. `style` holds its CSS classes."""

    style: str
    function: str
    location: str


def stack_lines(frames: Sequence[Frame], limit: int, marked: Collection[int] = ()) -> list[StackLine]:
    """Returns the lines of a folded stack in call order, like a Python traceback."""
    pointed = [frames[index] for index in marked if index < len(frames)]
    return [
        StackLine("folded", "", f"… {safe(str(line))}")
        if isinstance(line, stacks.Folded)
        else _line(line, any(line is frame for frame in pointed), full=False)
        for line in reversed(stacks.fold(frames, limit, marked))
    ]


def _line(frame: Frame, marked: bool, *, full: bool) -> StackLine:
    style = ("python" if frame.python else "native") + (" marked" if marked else "")
    names = stacks.function(frame, full=full), stacks.location(frame, full=full)
    return StackLine(style, *(clip(safe(name), 300) for name in names))


def stack(frames: Sequence[Frame], marked: Collection[int] = (), *, cut: bool = False) -> Markup:
    """Returns a folded stack, with all its frames one click away."""
    if not frames:
        return tag("p.faint", "No stack was taken.")
    lines = stack_lines(frames, 12, marked)
    parts = [_list([StackLine("folded", "", "… outer frames are missing"), *lines] if cut else lines)]
    if len(lines) < len(frames):
        whole = _list([_line(frame, False, full=True) for frame in reversed(frames[:300])])
        parts.append(tag("details", tag("summary.faint", f"All {len(frames)} frames"), whole))
    return tag("div", *parts)


def _list(lines: Sequence[StackLine]) -> Markup:
    items = (tag(f"li.{style}", tag("b", name), " ", tag("span", where)) for style, name, where in lines)
    return tag("ol.stack", *items)


def cycle(edges: Sequence[Edge], *, only_locks: bool) -> Markup:
    """Draws threads and locks in turn around an ellipse. Each thread asks for a lock that the next holds.

    Without `only_locks`, some are things that nobody holds, such as room in a pipe.
    """
    verbs = ("asks for", "held by") if only_locks else ("waits for", "depends on")
    nodes = [node for edge in edges for node in (("thread", edge.thread), ("lock", edge.wanted))]
    across, down = 300 + 25 * len(edges), 90 if len(edges) < 3 else 42 * len(edges)
    angles = [math.pi + 2 * math.pi * index / len(nodes) for index in range(len(nodes))]
    centres = [(round(across * math.cos(angle)), round(down * math.sin(angle))) for angle in angles]
    labels = [clip(safe(name), 60 if len(edges) == 2 else 36) for _, name in nodes]
    halves = [(len(label) * 4 + 16, 16) for label in labels]
    parts = []
    for index, ((role, name), (x, y)) in enumerate(zip(nodes, centres, strict=True)):
        after = (index + 1) % len(nodes)
        # With one thread and one lock, both arrows would lie on one line.
        shift = (12 if index else -12) if len(nodes) == 2 else 0
        ends = (x, y), centres[after], halves[index], halves[after]
        parts += _arrow(role == "thread", verbs[role == "lock"], *ends, shift)
        half = halves[index][0]
        radius = 16 if role == "thread" else 2
        parts.append(tag(f"rect.{role}", x=x - half, y=y - 16, width=2 * half, height=32, rx=radius))
        parts.append(tag("text", tag("title", name), labels[index], x=x, y=y))
    width, height = (
        2 * (across + max(half for half, _ in halves) + 5),
        2 * max(abs(y) for _, y in centres) + 50,
    )
    return tag(
        "svg.cycle", *parts, viewBox=f"{-width / 2} {-height / 2} {width} {height}", width=width, role="img"
    )


_Pair = tuple[int, int]


def _arrow(
    asks: bool, verb: str, start: _Pair, end: _Pair, start_half: _Pair, end_half: _Pair, shift: int
) -> list[Markup]:
    """Draws an arrow from the border of one box to that of the next."""
    dx, dy = end[0] - start[0], end[1] - start[1]

    def inside(half: _Pair) -> float:
        return min((half[0] + 5) / (abs(dx) or 1e-9), (half[1] + 5) / (abs(dy) or 1e-9))

    (x1, y1), (x2, y2) = (
        (round(start[0] + dx * share), round(start[1] + dy * share + shift))
        for share in (inside(start_half), 1 - inside(end_half))
    )
    turn = f"translate({x2} {y2}) rotate({math.degrees(math.atan2(dy, dx)):.0f})"
    style = "asks" if asks else "held"
    return [
        tag(f"line.{style}", x1=x1, y1=y1, x2=x2, y2=y2),
        tag(f"path.{style}", d="M2 0L-11 5V-5Z", transform=turn),
        tag("text.verb", verb, x=(x1 + x2) / 2, y=(y1 + y2) / 2),
    ]
