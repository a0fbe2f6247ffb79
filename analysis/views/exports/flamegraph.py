"""Two flame graphs in one SVG picture: where threads waited, and what the holders of locks did meanwhile."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import wrap
from xml.etree import ElementTree

from ....base.errors import GilscopeError
from ... import stacks
from ...model import Cause, Run, State
from ...naming import lock_phrase
from ...report import Report
from ...words import duration, percent, safe
from ..lanes.choice import caveats, has_timeline
from ..lanes.legend import FAINT_COLOR, TEXT_COLOR, WAITS, activity
from ..outfile import write_view
from .folded import wait_totals

_WIDTH_PX, _MARGIN_PX, _ROW_PX, _LETTER_PX = 1200, 12, 18, 6.7
_NARROWEST_PX = 0.5
_MAX_FRAMES = 60  # the innermost
_WHAT, _OWN, _LIBRARY, _NATIVE = "#dde2e9", "#f6b65b", "#fbe0b5", "#cde7f7"
_KEY = (
    "Width is time. Callers are on top. Orange is your code, pale orange other Python, and blue native code."
)

Caption = tuple[str, str]  # a box's text and its colour


@dataclass
class _Box:
    total_ns: int = 0
    children: dict[Caption, _Box] = field(default_factory=lambda: defaultdict(_Box))

    def add(self, captions: Sequence[Caption], ns: int) -> None:
        box = self
        box.total_ns += ns
        for caption in captions:
            box = box.children[caption]
            box.total_ns += ns


def write(report: Report, path: Path) -> None:
    run = report.run
    if not has_timeline(run):
        raise GilscopeError(
            "There is no time to draw: this is a dump, or no thread was seen.",
            "Read it with `gilscope report`, or make a trace with `gilscope record`.",
        )
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace"})
    ElementTree.SubElement(svg, "rect", width="100%", height="100%", fill="white")
    y = _write_lines(svg, 8, report.verdict.summary, bold=True)
    y = _write_lines(svg, y, " ".join([_KEY, *caveats(run)]))
    for title, root in (
        ("Where threads waited inside their work", _waiting(run)),
        ("What the holders of locks did meanwhile", _holding(run)),
    ):
        total = f"{duration(root.total_ns)} in all" if root.total_ns else "no such wait was seen"
        y = _write_lines(svg, y + _ROW_PX, f"{title}: {total}", bold=True) + 4
        y = _draw(svg, root, y)
    svg.attrib |= {"width": str(_WIDTH_PX), "height": str(y + 12), "font-size": "11"}
    write_view(path, [ElementTree.tostring(svg, encoding="utf-8", xml_declaration=True)])


def _waiting(run: Run) -> _Box:
    root, totals = _Box(), Counter[tuple[int, str, int]]()
    for (state, lock, thread, site), ns in wait_totals(run, (*WAITS, State.WAIT_OTHER)).items():
        totals[run.threads[thread].process, activity(run, State(state), lock, site), site] += ns
    for place in run.waits:
        if place.tasks and not place.for_work:
            totals[place.process, f"a task waits for {place.on} (sampled)", place.site] += place.total_ns
    for each in run.locks:
        totals[each.process, "short waits for the GIL, summed", 0] += each.summed_ns
    for (process, what, site), ns in totals.items():
        root.add([*_captions(run, process, site), (what, _WHAT)], ns)
    return root


def _holding(run: Run) -> _Box:
    root = _Box()
    for row in run.blame:
        lock = run.locks[row.lock]
        words = {
            Cause.HELD: "holds {}",
            Cause.HANDOFF: "nobody holds {}",
            Cause.UNKNOWN: "the holder of {} was not seen",
        }
        what = words[row.cause].format(lock_phrase(lock)) + " (estimated)" * row.estimated
        root.add([*_captions(run, lock.process, row.site), (what, _WHAT)], row.wait_ns)
    return root


def _captions(run: Run, process: int, site: int) -> Iterator[Caption]:
    if not run.processes[process].is_only_python:
        yield run.processes[process].label, _WHAT
    frames = [frame for frame in run.sites[site].frames if not stacks.is_plumbing(frame)]
    if len(frames) > _MAX_FRAMES or run.sites[site].cut:
        yield "… outer frames", _WHAT
    for frame in reversed(frames[:_MAX_FRAMES]):
        if frame.python:
            yield stacks.label(frame), _OWN if stacks.is_users(frame) else _LIBRARY
        else:
            yield stacks.function(frame), _NATIVE


def _write_lines(svg: ElementTree.Element, y: int, text: str, *, bold: bool = False) -> int:
    """Writes wrapped text below `y`, and returns where it ends."""
    style = {"font-weight": "bold", "fill": TEXT_COLOR} if bold else {"fill": FAINT_COLOR}
    for line in wrap(safe(text), int((_WIDTH_PX - 2 * _MARGIN_PX) / _LETTER_PX)):
        y += _ROW_PX
        ElementTree.SubElement(svg, "text", style, x=str(_MARGIN_PX), y=str(y - 4)).text = line
    return y


def _draw(svg: ElementTree.Element, root: _Box, top: int) -> int:
    """Draws each box below its caller, with the widest on the left, and returns where the deepest ends."""
    scale, bottom = (_WIDTH_PX - 2 * _MARGIN_PX) / max(root.total_ns, 1), top
    pending = [(root, float(_MARGIN_PX), top)]
    while pending:
        parent, x, y = pending.pop()
        for (name, colour), box in sorted(parent.children.items(), key=lambda item: -item[1].total_ns):
            if (width := box.total_ns * scale) < _NARROWEST_PX:
                break
            group, name = ElementTree.SubElement(svg, "g"), safe(name)
            share = percent(box.total_ns / root.total_ns)
            ElementTree.SubElement(group, "title").text = f"{name}\n{duration(box.total_ns)}, {share}"
            size = {"x": f"{x:.1f}", "y": str(y), "width": f"{width:.1f}", "height": str(_ROW_PX)}
            ElementTree.SubElement(group, "rect", size, fill=colour, stroke="white")
            if (room := int((width - 6) / _LETTER_PX)) > 3:
                text = ElementTree.SubElement(group, "text", x=f"{x + 3:.1f}", y=str(y + 13), fill=TEXT_COLOR)
                text.text = name if len(name) <= room else f"{name[: room - 1]}…"
            pending.append((box, x, y + _ROW_PX))
            x, bottom = x + width, max(bottom, y + _ROW_PX)
    return bottom
